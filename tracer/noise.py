"""Repeatable Gaussian noise for trial inputs."""

from __future__ import annotations

from functools import lru_cache

import numpy as np


@lru_cache(4)
def _stock(size: int) -> np.ndarray:
    stock = np.random.default_rng(0).standard_normal(size, np.float32)
    stock.flags.writeable = False
    return stock


def noise(count: int, seed: int = 0) -> np.ndarray:
    """Cut from one stock, since drawing a large map takes longer than convolving it."""
    stock = _stock(1 << 20 if count < 1 << 18 else max(1 << 23, 2 << count.bit_length()))
    return stock[seed * 1_000_003 % (len(stock) - count) :][:count]
