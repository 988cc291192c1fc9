"""Turn a composed mapping into a dataclass, or say which key is wrong."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeVar, get_args, get_type_hints

from btdsec.tracer.errors import InputError

T = TypeVar("T")
KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list such as [1,2]"}


def build(schema: type[T], values: Any, prefix: str = "") -> T:
    """Fields may be bool, int, float, str, list, dict or dataclasses, or unions of those with None."""
    if not isinstance(values, Mapping):
        raise InputError(f"{prefix.rstrip('.')} is a group of keys, not a value. Write {prefix}KEY=VALUE.")
    hints = get_type_hints(schema)
    refuse_unknown(values, hints, prefix)
    return schema(**{key: _typed(value, hints[key], prefix + key) for key, value in values.items()})


def refuse_unknown(keys: Iterable[object], known: Collection[str], prefix: str) -> None:
    for key in map(str, keys):
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            advice = f"Did you mean {prefix}{close[0]}?" if close else f"The keys here are {', '.join(known)}."
            raise InputError(f"There is no key {prefix}{key}. {advice}")


def number(value: object, key: str) -> float:
    """A finite number, which may be written as a fraction such as 8/255."""
    try:
        top, _, bottom = str(value).partition("/")
        result = float(Fraction(float(top)) / Fraction(float(bottom or 1)))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{key}={value} is not a number. Write it like 0.03 or 8/255.") from None
    return result


def one_of(value: object, choices: Collection[object], key: str) -> None:
    if value not in choices:
        names = ", ".join(str(choice) for choice in choices if choice is not None)
        raise InputError(f"{key}={value} is not possible. Choose one of {names}.")


def within(value: float | None, key: str, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{key}={value} is out of range. Give a value {bounds}.")


def _typed(value: Any, hint: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value, f"{key}.")
    allowed = get_args(hint) or (hint,)
    if Any in allowed or type(value) in allowed:
        return value
    if float in allowed and type(value) in (int, str):
        return number(value, key)
    if str in allowed and type(value) is int:  # a name such as 123
        return str(value)
    wanted = " or ".join(KINDS[kind] for kind in allowed if kind in KINDS) or "a group of keys"
    raise InputError(f"{key}={value} is not possible. Give {wanted}.")
