"""The `data` keys."""

from __future__ import annotations

from dataclasses import dataclass

from btdsec.conf.schema import number, one_of, within
from btdsec.tracer.errors import InputError

# The keys that only one kind of data has.
KEYS = {
    "features": ("range", "budget", "frozen", "integer", "feature_axis"),
    "pictures": ("fit", "resize", "layout", "bgr"),
}


@dataclass(frozen=True)
class DataSettings:
    path: str | None = None
    labels: str | None = None
    ignore_labels: bool = False
    class_names: list | dict | str | None = None
    limit: int | None = 128
    fit: str | None = None
    resize: int | None = None
    layout: str | None = None
    bgr: bool | None = None
    scale: float | None = None
    mean: list | float | None = None
    std: list | float | None = None
    kind: str | None = None
    range: list | dict | None = None
    budget: list | dict | float | None = None
    frozen: list | None = None
    integer: list | None = None
    feature_axis: int | None = None

    def __post_init__(self) -> None:
        within(self.limit, "data.limit", 1)
        within(self.resize, "data.resize", 1, 16384)
        one_of(self.fit, (None, "crop", "stretch"), "data.fit")
        one_of(self.layout, (None, "nchw", "nhwc"), "data.layout")
        one_of(self.scale, (None, 1, 255), "data.scale")
        one_of(self.kind, (None, *KEYS), "data.kind")
        for kind, keys in KEYS.items():
            given = [key for key in keys if getattr(self, key) is not None]
            if given and self.stated_kind != kind:
                raise InputError(f"data.{given[0]} is for {kind}, and other keys say {self.stated_kind}. Drop some.")
        if self.resize and self.fit == "stretch":
            raise InputError("data.resize sets the size before cropping, but data.fit=stretch does not crop. Drop one.")
        if min(self.per_channel("std") or (1,)) <= 0:
            raise InputError(f"data.std={self.std} is not possible. Give deviations above 0.")
        if self.scale == 1 and self.looks_like_bytes:
            raise InputError("data.mean or data.std suits pixels from 0 to 255, but data.scale=1. Set data.scale=255.")

    @property
    def stated_kind(self) -> str | None:
        """`kind`, or else the one that a given key belongs to."""
        implied = (kind for kind, keys in KEYS.items() if any(getattr(self, key) is not None for key in keys))
        return self.kind or next(implied, None)

    def per_channel(self, key: str) -> tuple[float, ...] | None:
        """`mean` or `std`, however it was written."""
        value = getattr(self, key)
        if value is None:
            return None
        return tuple(number(item, f"data.{key}") for item in (value if isinstance(value, list) else [value]))

    def check_channels(self, channels: int, what: str = "channel") -> None:
        for key in ("mean", "std"):
            if len(self.per_channel(key) or (0,)) not in (1, channels):
                raise InputError(f"data.{key} does not fit the network's {channels} {what}(s). Give one for each.")

    @property
    def looks_like_bytes(self) -> bool:
        return max((0, *(self.per_channel("mean") or ()), *(self.per_channel("std") or ()))) > 2
