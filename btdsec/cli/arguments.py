"""From the words that a user types to Hydra's overrides."""

from __future__ import annotations

import argparse
import difflib
import os
import re
from dataclasses import dataclass
from typing import NoReturn

from btdsec.tasks.keys import PATHS, TASKS, quoted
from btdsec.tracer.errors import InputError

GROUPS = ("attack", "demo", "experiment", "network")
OVERRIDE = re.compile(r"(?P<prefix>\+{0,2})(?P<key>[A-Za-z_][\w.@/-]*)=(?P<value>.*)", re.DOTALL | re.ASCII)

USAGE = """\
btdsec assess    FILE data.path=IMAGES                  decompile, attack, and report findings
       btdsec inspect   FILE                                   what is this? Writes nothing
       btdsec decompile FILE output_dir=DIR                    recover the network, and verify it
       btdsec explain   FILE kernel=3                          one kernel at every stage
       btdsec attack    FILE attack=pgd data.path=IMAGES       attack it, and measure on the binary
       btdsec replay    DIR FILE                               a run's examples, on another binary
       btdsec recompile FILE recompile.cpu=aarch64             the same network for another CPU
       btdsec diff      A B                                    the same network? Exits with 3 if not
       btdsec patch     DIR patch.weights=FILE                 write edited weights into a copy of the binary
       btdsec harden    FILE data.path=IMAGES attack.eps=8/255 fine-tune, patch, and attack again
       btdsec export    DIR output_dir=DIR2                    a run, without weights and local paths
       btdsec experiment=deepinversion_resnet18                build a demo target, and attack it"""

KEYS = """\
keys, written key=value (--cfg shows them all):
  attack        fgsm, pgd, autoattack, cw, deepfool, patch, square, hopskipjump,
                deepinversion, distill, compare
  attack.eps    the budget, in pixel units from 0 to 1, such as 8/255
  network       classifier, embedding, detector, segmenter, regressor; network.threshold, .output, .decoder
  goal          dodge, impersonate; hide, fabricate; mislabel, erase; shift, raise, lower
  fail_on       low, medium, high, critical: assess exits with 3 at a finding so severe
  assess.*      seconds, budgets
  harden.*      trainer, steps, batch_size, rate, attack_steps, beta, holdout, max_drop, inputs, queries
  experiment    deepinversion_resnet18, pgd_resnet18, pgd_int8, transfer_resnet18, distill_digits, harden_digits
  data.*        path, labels, class_names, limit, mean, std, scale, layout, bgr, fit, resize
  target.*      entry, input_shape, graph, weights, args, setup, call, member: only where the file does not tell
  against.*     the same, for the second file of diff
  output_dir, overwrite, seed, device

assess, attack, harden and recompile also take the folder of an earlier decompile as FILE.
Use btdsec only on binaries that you own or may assess."""


@dataclass(frozen=True)
class Command:
    overrides: tuple[str, ...]
    multirun: bool
    show_config: bool


def parse(argv: list[str]) -> Command:
    parser = _parser()
    options = parser.parse_intermixed_args(argv or ["--help"])
    words, overrides = list(options.words), []
    if options.cfg and "job" in words:  # as Hydra's own option is written
        words.remove("job")
    if words and words[0] in TASKS:
        task = words.pop(0)
        overrides.append(f"task={task}")
        for key in TASKS[task]:
            if (file := next(filter(_is_file, words), None)) is not None:
                words.remove(file)
                overrides.append(f"{key}={quoted(_absolute(file))}")
    overrides += [_override(word, options.multirun) for word in words]
    if options.config_dir:
        overrides.append(_search_path(options.config_dir))
    return Command(tuple(overrides), options.multirun, options.cfg is not None)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written key=value; see btdsec --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "btdsec",
        usage=USAGE,
        description="Recover a neural network from its compiled binary, and measure attacks on that binary.",
        epilog=KEYS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values: attack.eps=2/255,4/255")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder with your own attack/ or experiment/")
    parser.add_argument("--cfg", action="store_const", const=True, help="print the composed settings, and stop")
    parser.add_argument("--debug", action="store_true", help="show the traceback of a failure")
    return parser


def _is_file(word: str) -> bool:
    """A name with `=` in it is a file if it exists."""
    return os.path.lexists(word) or not (OVERRIDE.fullmatch(word) or re.fullmatch(r"~[\w.]+", word))


def _override(word: str, multirun: bool) -> str:
    match = OVERRIDE.fullmatch(word)
    if match is None:
        if word.startswith("~"):
            return word
        close = difflib.get_close_matches(word, TASKS, 1)
        advice = f"Did you mean {close[0]}?" if close else "Quote a value that holds spaces, or see btdsec --help."
        raise InputError(f"{word!r} is neither a task nor key=value. {advice}")
    prefix, key, value = match.groups()
    if key in GROUPS:
        return f"~{key}" if value == "null" else f"{key}={value}"
    if key in ("hydra.run.dir", "hydra.sweep.dir"):
        raise InputError(f"btdsec does not use {key}. Set output_dir instead.")
    if key.startswith("hydra") or "/" in key or "@" in key:
        return word
    if key in PATHS or (key == "data.class_names" and not value.startswith("[")):
        sweeps = multirun and key != "output_dir" and not os.path.lexists(value)
        value = ",".join(_path_value(key, part) for part in (value.split(",") if sweeps else [value]))
    # Hydra would answer a misspelt key by advising a "+". With "++", every key meets the one check in settings.
    return f"{prefix or '++'}{key}={value}"


def _path_value(key: str, value: str) -> str:
    if not value:
        raise InputError(f"{key} is empty. Give it a path, or leave it out.")
    if value == "null":
        return value
    if len(value) > 2 and value[0] == value[-1] and value[0] in "'\"" and not os.path.lexists(value):
        value = value[1:-1]  # quoted for Hydra by the user
    return quoted(_absolute(value))


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _search_path(folder: str) -> str:
    if not os.path.isdir(_absolute(folder)):
        raise InputError(f"--config-dir: {folder} is not a folder. Give the one that holds your attack/ folder.")
    return f"hydra.searchpath=[{quoted('file://' + _absolute(folder))}]"
