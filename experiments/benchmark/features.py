"""Every other way to call a network, against its bare calls, on an odd shape."""

import argparse
import functools

import jax

import diffuse_jax as dj
from experiments.benchmark.gradients import KEY, unet
from experiments.benchmark.timing import race

SHAPE, SIZE, CALLS = (40, 72, 3), 3, 13


def run(args: argparse.Namespace) -> None:
    x, bare = jax.random.normal(KEY, (SIZE, *SHAPE)), jax.jit(dj.Model.eps)
    for network in ({"channels": [48, 96, 96]}, {"name": "dit", "patch": 4, "width": 192}):
        model = unet(SHAPE, **network).prepared()
        solve = functools.partial(dj.solve, x=x, nfe=CALLS, cond=1)
        runs = {
            "bare calls": lambda model=model: [bare(model, x, 0.5, 1) for _ in range(CALLS)],
            "ipndm": functools.partial(solve, model),
            "guidance, two calls": functools.partial(
                solve, dj.guidance.classifier_free(model, 2.0)
            ),
            "diffrax, Euler": functools.partial(
                solve, model, sampler="ode:solver=euler:adaptive=false"
            ),
            "inversion": functools.partial(dj.invert, model, x, "bdia", CALLS, cond=1),
        }
        race(f"{network} on {SIZE} × {SHAPE}, for each call", runs, args.rounds, CALLS)
