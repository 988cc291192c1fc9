"""Names the packages; all else is in pyproject.toml.

Three top-level folders are subpackages of btdsec. A checkout links them into btdsec/, but a zip download or git on
Windows turns those links into text files, so the build does not follow them.
"""

from setuptools import find_packages, setup

LINKED = ("attacks", "conf", "tracer")
HOMES = {"btdsec": "btdsec"} | {f"btdsec.{name}": name for name in LINKED}

packages = {*HOMES, *(f"{package}.{name}" for package, home in HOMES.items() for name in find_packages(home))}
setup(packages=sorted(packages), package_dir=HOMES)
