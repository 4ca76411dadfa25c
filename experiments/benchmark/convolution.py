"""Our 3×3 convolution against XLA's own, on shapes that it was not tuned to."""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp

from diffuse_jax.nn.conv import methods, prepare
from diffuse_jax.nn.conv.primitive import conv3x3
from experiments.benchmark.timing import race

SHAPES = [
    (3, 28, 28, 32), (16, 28, 28, 48), (3, 40, 72, 48), (1, 64, 64, 48), (16, 64, 64, 32),
    (3, 64, 64, 192), (3, 7, 7, 48), (3, 5, 9, 192), (1, 10, 18, 192), (16, 5, 5, 64),
]  # fmt: skip
REPEATS = 8


def repeated(convolve: Any, x: jax.Array, *kernel: jax.Array) -> jax.Array:
    for _ in range(REPEATS):
        x = convolve(x, *kernel) + 1
    return x


def xla(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return methods.native(x, kernel, wanted="y", geometry=methods.SAME)


def run(args: argparse.Namespace) -> None:
    ours, theirs = (jax.jit(functools.partial(repeated, f)) for f in (conv3x3, xla))
    for shape in SHAPES:
        x, kernel = jnp.ones(shape), jnp.full((3, 3, shape[3], shape[3]), 1e-4)
        runs = {
            "XLA": functools.partial(theirs, x, kernel),
            "ours": functools.partial(ours, x, kernel),
            "ours, prepared": functools.partial(ours, x, *prepare(kernel)),
        }
        race(f"A convolution of {shape}", runs, 5 * args.rounds, REPEATS)
