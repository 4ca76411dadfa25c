"""The one loop that runs every plan."""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffuse_jax.models import Model
from diffuse_jax.numerics import draw_normal, is_traced
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.solution import Progress, Solution

# Plans are padded to these sizes, so that all samplers and step counts share one program.
_CALLS, _REGISTERS = 256, 8


class _Calls(NamedTuple):
    """A plan's arrays, with one row for each network call."""

    matrix: Any
    draws: Any
    time: Any


def run_plan(
    model: Model,
    plan: Plan,
    x: jax.Array,
    keys: jax.Array | None,
    cond: Any,
    trajectory: bool = False,
    progress: Progress | None = None,
) -> Solution:
    """Run `plan` from `x`, with one key per example if it draws noise."""
    model, keys = prepare(model), keys if plan.stochastic else None
    if not trajectory and not is_traced((model, plan, x, keys, cond)):
        result = _run_padded(model, plan, x, keys, cond, progress)
        if result is not None:
            return Solution(result, plan.times, None, None, plan.nfe)
    calls = _Calls(plan.matrices, np.array(plan.draws, np.int32), plan.call_times)
    kept = np.array(plan.states, np.int32) if trajectory else None
    result, states, x0 = _run_whole(model, calls, x, keys, cond, kept)
    if progress is not None:
        progress(plan.nfe)
    if kept is None:
        return Solution(result, plan.times, None, None, plan.nfe)
    xp = jnp if is_traced(plan) else np
    times = xp.append(plan.call_times[kept], plan.times[-1])
    return Solution(result, times, states, x0, plan.nfe)


def prepare(model: Model) -> Model:
    """`model.prepared()`, compiled."""
    return _prepare(model) if hasattr(model.apply, "prepare") else model


_prepare = jax.jit(Model.prepared)


def _advance(
    matrix: jax.Array, draws: jax.Array, registers: jax.Array, prediction: Any, keys: Any
) -> jax.Array:
    """matrix · [registers, x̂_0, ε̂, noises], elementwise: accelerators round a matrix product."""
    noises = [draw_normal(keys, draw, registers.shape[2:], registers.dtype) for draw in draws]
    weights = jnp.expand_dims(matrix.T.astype(registers.dtype), range(2, registers.ndim + 1))
    columns = [*registers, *prediction, *noises]
    return sum(w * column for w, column in zip(weights, columns, strict=True))  # type: ignore[return-value]


@jax.jit
def _begin(matrix: jax.Array, draws: jax.Array, x: jax.Array, keys: Any) -> jax.Array:
    registers = jnp.zeros((len(matrix), *x.shape), x.dtype).at[0].set(x)
    return _advance(matrix, draws, registers, (0.0, 0.0), keys)


def _call(model: Model, call: _Calls, registers: jax.Array, keys: Any, cond: Any) -> Any:
    prediction = model.predict(registers[0], call.time, cond)
    return _advance(call.matrix, call.draws, registers, prediction, keys), prediction.x0


@jax.jit
def _run_whole(model: Model, plan: _Calls, x: jax.Array, keys: Any, cond: Any, kept: Any) -> Any:
    """One scan. Its gradient stores the registers of each call and recomputes the network."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(registers: jax.Array, call: _Calls) -> tuple[jax.Array, Any]:
        following, x0 = _call(model, call, registers, keys, cond)
        return following, None if kept is None else (registers[0], x0)

    start = _begin(plan.matrix[0], plan.draws[0], x, keys)
    end, seen = jax.lax.scan(step, start, _Calls(plan.matrix[1:], plan.draws[1:], plan.time))
    if kept is None:
        return end[0], None, None
    return end[0], jnp.concatenate([seen[0][kept], end[:1]]), seen[1][kept]


@jax.jit
def _run_chunk(
    model: Model, calls: _Calls, count: jax.Array, registers: jax.Array, keys: Any, cond: Any
) -> tuple[jax.Array, jax.Array]:
    """The first `count` calls. A traced count is what lets one program serve every length."""

    def step(k: jax.Array, registers: jax.Array) -> jax.Array:
        return _call(model, _Calls(*(rows[k] for rows in calls)), registers, keys, cond)[0]

    registers = jax.lax.fori_loop(0, count, step, registers)
    return registers, registers[0]


def _run_padded(
    model: Model, plan: Plan, x: jax.Array, keys: Any, cond: Any, progress: Progress | None
) -> jax.Array | None:
    """Drive the plan from the host in chunks, or give None on finding a surrounding transform.

    A callback would keep the program out of JAX's persistent cache, so progress is told between
    chunks, which grow until one takes a noticeable time.
    """
    size, extra = plan.registers, -plan.registers % _REGISTERS
    matrices = np.zeros((plan.nfe + 1, size + extra, plan.matrices.shape[2] + extra), x.dtype)
    matrices[:, :size, :size], matrices[:, :size, size + extra :] = np.split(
        np.asarray(plan.matrices), [size], axis=2
    )
    draws = np.array(plan.draws, np.int32)
    calls = _Calls(matrices[1:], draws[1:], np.asarray(plan.call_times, x.dtype))

    registers = _begin(matrices[0], draws[0], x, keys)
    if is_traced(registers) or plan.nfe == 0:
        return None
    done, chunk = 0, _CALLS if progress is None else 1
    while done < plan.nfe:
        count, started = min(chunk, plan.nfe - done), time.perf_counter()
        rows = np.minimum(done + np.arange(_CALLS), plan.nfe - 1)
        window = _Calls(*(array[rows] for array in calls))
        registers, x = _run_chunk(model, window, count, registers, keys, cond)
        if is_traced(x):  # `apply` closes over a tracer.
            return None
        done += count
        if progress is not None:
            x.block_until_ready()
            progress(count)
            if time.perf_counter() - started < 0.1:
                chunk = min(2 * chunk, _CALLS)
    return x
