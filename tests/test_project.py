"""The wheel, and the scripts in experiments/."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from experiments import soak

ROOT = Path(__file__).parent.parent
PACKAGES = ("attacks", "btdsec", "conf", "tracer")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_wheel_works_outside_the_checkout(zipped, lenet, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "LICENSE", "README.md"):
        shutil.copy(ROOT / name, source)
    links = [source / "btdsec" / name for name in ("attacks", "conf", "tracer")]
    expected = {
        Path("btdsec", *file.relative_to(source).parts[package == "btdsec" :])
        for package in PACKAGES
        for file in (source / package).rglob("*")
        if file.is_file() and file not in links
    }
    if zipped:  # a zip download holds each link's text in its place
        for link in links:
            link.unlink()
            link.write_text(f"../{link.name}")
        subprocess.run([sys.executable, "-B", "-m", "btdsec", "inspect", lenet[1]], cwd=source, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([*pip, "--target", site, source], check=True)
    shutil.rmtree(source)
    assert {file.relative_to(site) for file in (site / "btdsec").rglob("*") if file.is_file()} == expected
    assert not any((site / package).exists() for package in ("attacks", "conf", "tracer"))

    program = f"import btdsec.cli, sys; assert btdsec.__file__.startswith({str(site)!r}); sys.exit(btdsec.cli.main())"
    command = [sys.executable, "-c", program, "decompile", lenet[1], "output_dir=out"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (tmp_path / "out" / "model.onnx").is_file()


def test_the_soak_counts_passes_and_groups_failures(capsys):
    arguments = ["--blocks", "convolution", "--levels", "fused", "--cpus", "sse"]
    assert soak.main([*arguments, "--count", "1"]) == 0
    assert "1 of 1 right on the first try" in capsys.readouterr().out
    assert soak.main([*arguments, "--count", "2", "--limit", "0.01"]) == 1
    assert "2 x not done after N s" in capsys.readouterr().out
