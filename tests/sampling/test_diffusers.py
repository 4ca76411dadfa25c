"""Against arrays from `python -m experiments.scheduler_reference`."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import diffuse_jax as dj
from tests.oracles import CHAIN, ROOT

REFERENCE = dict(np.load(ROOT / "tests/sampling/diffusers_schedulers.npz"))
CASES = [key for key in REFERENCE if " " in key and not key.startswith("indices")]


def eps(params, x, t, cond):
    level = CHAIN.level(t).like(x)
    wave = jnp.sin(2 * x + CHAIN.label(level.t) / 100)
    return level.sigma * x + 0.3 * level.alpha * level.sigma * wave


MODEL = dj.Model(CHAIN, eps, None, (6,))


@pytest.mark.parametrize("case", CASES)
def test_samplers_match_diffusers(case):
    name, grid, steps = case.split()
    plan = dj.plan(CHAIN, name, int(steps), grid=grid)
    if plan.stochastic:  # The loop itself takes diffusers' noise.
        x = dj.samplers.get(name).run(
            lambda x, level: MODEL.predict(x, level.t),
            iter(REFERENCE["noise"]).__next__,
            REFERENCE["x"],
            CHAIN.host_levels(plan.times),
        )
    else:
        x = dj.solve(MODEL, REFERENCE["x"], plan)
    np.testing.assert_allclose(x, REFERENCE[case], atol=1e-5, rtol=0)


def test_the_function_tells_the_samplers_apart():
    for a, b in itertools.combinations([c for c in CASES if c.endswith("leading 10")], 2):
        assert abs(REFERENCE[a] - REFERENCE[b]).max() > 1e-3
