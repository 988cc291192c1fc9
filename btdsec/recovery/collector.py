"""Keeps Python's collector off a summary: millions of small objects that stay alive, and that it would search again."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# More than most networks make in one process. So no cycle of short-lived objects may hold large arrays.
YOUNG_OBJECTS = 3_000_000
ALL_OBJECTS = 10_000_000  # after so many, those that outlived a collection are searched again


@contextmanager
def rare_collections(young: int = YOUNG_OBJECTS) -> Iterator[None]:
    usual, was_frozen = gc.get_threshold(), gc.get_freeze_count()
    gc.set_threshold(young, ALL_OBJECTS // young, usual[2])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        if not was_frozen:
            gc.unfreeze()


@contextmanager
def loading_collections() -> Iterator[None]:
    """Less rare ones, and one at the end. Each emulator that a loader tries is a cycle, with a copy of the weights."""
    with rare_collections(100_000):
        yield
        gc.collect(0)


@contextmanager
def only_job() -> Iterator[None]:
    """`rare_collections` for a process that ends soon after. What is left counts as old, and goes unsearched."""
    with rare_collections():
        gc.freeze()
        try:
            yield
        finally:
            gc.freeze()


@contextmanager
def lasting() -> Iterator[None]:
    """What is made inside is never searched, until `rare_collections` ends."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
