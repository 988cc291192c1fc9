"""The files in a folder or in a zip of one. A zip is read where it lies, and never unpacked."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path

from btdsec.attacks.notes import Notes, some
from btdsec.tracer.errors import InputError, LimitError

File = Path | zipfile.Path
MAX_FILES = 2_000_000
MAX_MEMBER_BYTES = 2**29
HIDDEN = (".", "__MACOSX", "@eaDir")
# The parts of a data set, the fittest for a measurement first.
SPLITS = ("test", "testing", "val", "valid", "validation", "dev", "eval", "train", "training")


def is_folder(path: Path) -> bool:
    """An .npz is a zip too, of arrays."""
    if path.is_dir() or not zipfile.is_zipfile(path):
        return path.is_dir()
    try:
        with zipfile.ZipFile(path) as archive:
            return not all(name.endswith(".npy") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as cause:
        raise InputError(f"{path} is a damaged zip ({cause}). Make it again.") from cause


def list_files(path: Path) -> tuple[File, list[str]]:
    """The root, and each file's path below it."""
    if path.is_dir():
        return path, _walk(path)
    archive = zipfile.ZipFile(path)
    members = [member for member in archive.infolist() if not member.is_dir()]
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{path} is encrypted. Unpack it, and give the folder.")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(f"{path} uses an unusual compression. Unpack it, and give the folder.")
    if len(members) > MAX_FILES or any(member.file_size > MAX_MEMBER_BYTES for member in members):
        raise LimitError(f"A zip may hold {MAX_FILES:,} files of {MAX_MEMBER_BYTES >> 20} MiB each. Unpack {path}.")
    names = {member.filename for member in members}
    shown = (name for name in names if not any(part.startswith(HIDDEN) for part in name.split("/")))
    return zipfile.Path(archive), sorted(name for name in shown if not name.startswith("/"))


def top_of(images: list[str], classes: list[str], wrapped: bool, notes: Notes) -> str:
    """The prefix below which the images or their classes' folders lie: past any wrapping folder, and in one split.

    `wrapped` says that a lone folder of images is no class, as in a zip of a flat folder.
    """
    prefix = ""
    while True:
        below = [name.removeprefix(prefix) for name in images if name.startswith(prefix)]
        tops = sorted({name.partition("/")[0] for name in below if "/" in name})
        loose = sum("/" not in name for name in below)
        splits = [top for split in SPLITS for top in tops if top.lower() == split and top not in classes]
        if splits and (len(splits) > 1 or splits == tops) and 2 * loose < len(below):
            # A test set often comes with no labels.
            labelled = [s for s in splits if any(n.startswith(f"{s}/") and n.count("/") > 1 for n in below)]
            prefix += f"{(labelled or splits)[0]}/"
            notes.assume(
                "split", prefix, f"{some(splits)} are parts of a data set, not classes; data.path can name one"
            )
        elif len(tops) == 1 and not loose and _wraps(tops[0], below, classes, wrapped):
            prefix += f"{tops[0]}/"
        else:
            return prefix


def _wraps(folder: str, files: list[str], classes: list[str], wrapped: bool) -> bool:
    if folder.isdigit() or folder in classes:
        return False
    return wrapped or folder.lower() == "images" or all(name.count("/") > 1 for name in files)


def _walk(root: Path) -> list[str]:
    """Relative paths. Data sets are often put together from links, so those are followed, but never in a circle."""
    files, seen = list[str](), set[str]()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(HIDDEN))
        paths = (Path(folder, name) for name in names if not name.startswith(HIDDEN))
        files += [path.relative_to(root).as_posix() for path in paths if path.is_file()]
        if len(files) > MAX_FILES:
            raise LimitError(f"{root} holds over {MAX_FILES:,} files, the limit. Give one of its subfolders.")
    return sorted(files)
