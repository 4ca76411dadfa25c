"""A sampler's loop on real arrays, with no plan."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffuse_jax.errors import UsageError
from diffuse_jax.models import Model, Prediction
from diffuse_jax.numerics import draw_normal, is_traced
from diffuse_jax.processes import Level
from diffuse_jax.processes.base import require_linear
from diffuse_jax.sampling.plan import trajectory_calls
from diffuse_jax.sampling.sampler import Sampler
from diffuse_jax.sampling.solution import Solution

_predict = jax.jit(Model.predict_with_variance, static_argnums=4)


def run_directly(
    model: Model,
    sampler: Sampler,
    times: Any,
    x: Any,
    keys: jax.Array | None,
    cond: Any,
    trajectory: bool = False,
) -> Solution:
    process = require_linear(model.process, f"The sampler {sampler}")
    levels = [process.level(t) for t in times] if is_traced(times) else process.host_levels(times)
    draws = itertools.count(1)
    call_times, seen, dtype = [], [], jax.tree.leaves(x)[0].dtype
    share: Any = None

    def predict(state: jax.Array, level: Level) -> Prediction:
        nonlocal share
        state = state.astype(dtype)
        prediction, share = _predict(model, state, level.t, cond)
        call_times.append(level.t)
        if trajectory:
            seen.append((state, prediction.x0))
        return prediction

    def noise(gain: Any = None) -> Any:
        if keys is None:
            return _NoKey(sampler)
        if gain is not None and share is None:
            raise UsageError(f"The sampler {sampler} needs a network with a learned variance.")
        draw = draw_normal(keys, next(draws), model.shape, dtype)
        return draw if gain is None else draw * gain ** (share / 2)

    end = jax.tree.map(lambda x: x.astype(dtype), sampler.run(predict, noise, x, levels))
    if not trajectory:
        return Solution(end, times, None, None, len(call_times))
    kept = trajectory_calls(call_times, times)
    states, x0 = zip(*(seen[k] for k in kept), strict=True)
    visited = np.array([*(call_times[k] for k in kept), times[-1]])
    return Solution(
        end, visited, jnp.stack([*states, jax.tree.leaves(end)[0]]), jnp.stack(x0), len(call_times)
    )


def key_needed(sampler: object) -> UsageError:
    return UsageError(f"The sampler {sampler} draws noise. Pass key=jax.random.key(seed).")


class _NoKey:
    """Noise that may be drawn but not used, so that a sampler at η = 0 needs no key."""

    __array_ufunc__ = None

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __mul__(self, scale: Any) -> float:
        if scale != 0:
            raise key_needed(self.sampler)
        return 0.0

    def __add__(self, other: Any) -> Any:
        raise key_needed(self.sampler)

    __rmul__, __radd__ = __mul__, __add__
