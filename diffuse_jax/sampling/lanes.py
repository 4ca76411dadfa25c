"""On the CPU, a batch runs in small parts, two at a time.

XLA spreads each operation over the cores, which then wait for each other after every one. The
other part's operations fill those gaps. Small parts also stay in the cache, and take little memory.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from diffuse_jax.models import Model

MIN_BATCH, MIN_WEIGHTS, IMAGES_PER_CORE = 8, 1_000_000, 4


def count(model: Model, x: jax.Array) -> int:
    """An even number of equal parts for a large image network on one CPU device, or else 1."""
    suits = len(model.shape) == 3 and len(x) >= MIN_BATCH and len(x) % 2 == 0
    cores = os.cpu_count() or 1
    # A new thread would not see the caller's `jax.enable_x64`.
    if not suits or jax.enable_x64.value or cores < 2:
        return 1
    if [device.platform for device in x.devices()] != ["cpu"]:
        return 1
    weights = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(model))
    if weights < MIN_WEIGHTS:
        return 1
    sizes = [size for size in range(MIN_BATCH // 2, len(x)) if len(x) % (2 * size) == 0]
    return len(x) // min(sizes, key=lambda size: abs(size - IMAGES_PER_CORE * cores))


def split(tree: Any, lanes: int) -> list[Any]:
    if lanes == 1:
        return [tree]
    leaves, structure = jax.tree.flatten(tree)
    pieces = (jax.numpy.split(leaf, lanes) for leaf in leaves)
    return [structure.unflatten(part) for part in zip(*pieces, strict=True)]


def run(function: Callable[..., jax.Array], *arguments: list[Any]) -> list[jax.Array]:
    """`map`, in two threads: the calls of one thread would run in turn."""
    if len(arguments[0]) == 1:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda *args: function(*args).block_until_ready(), *arguments))
