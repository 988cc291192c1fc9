"""Copies of a binary and its companions, in which numbers are changed and nothing moves."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.binary import Binary
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.containers import rewritten
from btdsec.tracer.formats.containers.archives import with_zip_checksums
from btdsec.tracer.reader import map_file, outermost


class Copies:
    def __init__(self, binary: Binary) -> None:
        self._target, program = binary.target, binary.program
        named = [Path(file["path"]) for file in (self._target, *self._target["companions"].values())]
        siblings = program.linkage.siblings if program.linkage else ()
        self.originals = list(dict.fromkeys([*named, *map(outermost, siblings)]))
        self._contents: dict[Path, np.ndarray] = {}

    def contents(self, file: Path) -> np.ndarray:
        """The writable bytes of a file, or of a part of a container."""
        if file not in self._contents:
            self._contents[file] = map_file(file).copy()
        return self._contents[file]

    def save(self, folder: Path) -> tuple[Path, dict[str, Any]]:
        """Write the files side by side. Returns the binary's path, and the keywords with which it is loaded."""
        files = rewritten({file: data.tobytes() for file, data in self._contents.items()})
        files = {file: with_zip_checksums(file, data) for file, data in files.items()}
        paths = list(dict.fromkeys([*self.originals, *(file.absolute() for file in files)]))
        if len({path.name for path in paths}) < len(paths):
            raise UnsupportedError("The binary and a companion have the same name. Rename one, and decompile again.")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        changed = {file.absolute(): data for file, data in files.items()}
        for path in paths:
            if path in changed:
                (folder / path.name).write_bytes(changed[path])
            else:
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)
            (folder / path.name).chmod(path.stat().st_mode & 0o777 | 0o200)
        settings = dict(self._target["settings"])
        settings |= {key: folder / Path(settings[key]).name for key in ("graph", "weights") if key in settings}
        return folder / paths[0].name, settings
