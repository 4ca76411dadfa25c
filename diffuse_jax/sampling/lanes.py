"""On the CPU, two halves of a batch run side by side.

XLA spreads each operation over the cores, which then wait for each other after every one. The
other half's operations fill those gaps.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from diffuse_jax.models import Model

MIN_BATCH, MIN_WEIGHTS = 8, 1_000_000


def count(model: Model, x: jax.Array) -> int:
    """2 for a large image network on one CPU device, and otherwise 1."""
    suits = len(model.shape) == 3 and len(x) >= MIN_BATCH and len(x) % 2 == 0
    # A new thread would not see the caller's `jax.enable_x64`.
    if not suits or jax.enable_x64.value or (os.cpu_count() or 1) < 2:
        return 1
    if [device.platform for device in x.devices()] != ["cpu"]:
        return 1
    weights = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(model))
    return 2 if weights >= MIN_WEIGHTS else 1


def split(tree: Any, lanes: int) -> list[Any]:
    if lanes == 1:
        return [tree]
    return [jax.tree.map(lambda a, i=i: jax.numpy.split(a, lanes)[i], tree) for i in range(lanes)]


def run(function: Callable[..., jax.Array], *arguments: list[Any]) -> list[jax.Array]:
    """`map`, with a thread for each lane: the calls of one thread would run in turn."""
    if len(arguments[0]) == 1:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(lambda *args: function(*args).block_until_ready(), *arguments))
