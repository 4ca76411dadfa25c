"""`dj.solve` and `dj.sample`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffuse_jax.errors import UsageError, check_count
from diffuse_jax.models import Model, Units
from diffuse_jax.numerics import draw_normal, example_keys, is_traced
from diffuse_jax.processes import LinearProcess, grids
from diffuse_jax.sampling.direct import key_needed, run_directly
from diffuse_jax.sampling.integrators import Integrator
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.sampler import Sampler, get
from diffuse_jax.sampling.scan import prepare, run_plan
from diffuse_jax.sampling.schedule import DEFAULT_SAMPLER, schedule
from diffuse_jax.sampling.solution import Progress, Solution

_keys = jax.jit(example_keys, static_argnums=1)
_draw = jax.jit(draw_normal, static_argnums=(2, 3))


def solve(
    model: Model,
    x: Any,
    sampler: Any = DEFAULT_SAMPLER,
    steps: int | None = None,
    *,
    nfe: int | None = None,
    times: Any = None,
    grid: str | None = None,
    key: jax.Array | None = None,
    cond: Any = None,
    full: bool = False,
    trajectory: bool = True,
    batch_size: int | None = None,
    progress: Progress | None = None,
) -> Any:
    """Carry the batch `x` from the first time to the last, by default from `t_max` to 0.

    Args:
        sampler: A name such as "f-pndm" or "ddim:eta=0.5", a `Sampler`, a loop or a `Plan`.
        steps: The number of intervals. Give at most one of `steps`, `nfe` and `times`.
        nfe: A budget of network calls, which is never exceeded.
        times: Decreasing times in [t_min, t_max]. The last may be 0.
        grid: The spacing for `steps` or `nfe`.
        key: For samplers that draw noise. Example i's noise depends on the key and i alone.
        cond: A pytree of scalars, or of arrays with one row per example.
        full: Return a `Solution`, with the trajectory unless `trajectory` is false.
        batch_size: The most examples that the network sees at once.
        progress: Called as work finishes, with the number of network calls since the last time.
    """
    x = model.check_batch(x)
    keep = full and trajectory
    method, times = schedule(model.process, sampler, steps, nfe, times, grid, keep)

    def run(model: Model, rows: np.ndarray, cond: Any) -> Solution:
        keys = None if key is None else _keys(check_key(key), len(rows), rows[0])
        return _run(model, method, times, _take(x, rows), keys, cond, keep, progress)

    solution = _in_batches(run, model, len(x), batch_size, cond)
    return solution if full else solution.x


def sample(
    model: Model,
    key: jax.Array,
    n: int,
    sampler: Any = DEFAULT_SAMPLER,
    steps: int | None = None,
    *,
    nfe: int | None = None,
    times: Any = None,
    grid: str | None = None,
    cond: Any = None,
    full: bool = False,
    trajectory: bool = True,
    batch_size: int | None = None,
    progress: Progress | None = None,
    first: int = 0,
) -> Any:
    """Samples `first`, ..., `first + n − 1` of the sequence that `key` defines, in data units.

    It draws from the prior and solves; the other arguments are those of `solve`.
    """
    n, key, keep = check_count("n", n), check_key(key), full and trajectory
    method, times = schedule(model.process, sampler, steps, nfe, times, grid, keep)
    if isinstance(model.process, LinearProcess):
        model.process.warn_if_far_from_prior()

    def run(model: Model, rows: np.ndarray, cond: Any) -> Solution:
        keys = _keys(key, len(rows), first + rows[0])
        x = model.process.prior(_draw(keys, 0, model.shape, jnp.result_type(float)), times[0])
        return _run(model, method, times, x, keys, cond, keep, progress)

    solution = _in_batches(run, model, n, batch_size, cond)
    if model.units != Units(image=model.units.image):
        x, states, x0 = jax.tree.map(
            model.units.to_data, (solution.x, solution.states, solution.x0)
        )
        solution = solution._replace(x=x, states=states, x0=x0)
    return solution if full else solution.x


def solve_directly(
    model: Model,
    x: Any,
    sampler: Any,
    times: Any,
    *,
    key: jax.Array | None = None,
    cond: Any = None,
    full: bool = False,
) -> Any:
    """`solve` with no plan: the loop runs on real arrays, so `jax.grad` reaches `times`.

    Loops branch on their levels, so that gradient must be taken outside `jit`.
    """
    x, sampler = model.check_batch(x), get(sampler)
    if isinstance(sampler, Integrator):
        raise UsageError(f"The sampler {sampler} has no loop of its own. Use dj.solve.")
    if not is_traced(times):
        times = grids.check_times(model.process, times)
    keys = None if key is None else _keys(check_key(key), len(x))
    cond = model.check_cond(cond, len(x))
    solution = run_directly(prepare(model), sampler, times, x, keys, cond, full)
    return solution if full else solution.x


def check_key(key: Any) -> jax.Array:
    typed = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not hasattr(key, "ndim") or key.ndim != (0 if typed else 1):
        raise UsageError(f"key must be one random key, such as jax.random.key(0); got {key!r}.")
    return key


def _run(
    model: Model,
    method: Plan | Sampler,
    times: np.ndarray,
    x: jax.Array,
    keys: jax.Array | None,
    cond: Any,
    trajectory: bool,
    progress: Progress | None,
) -> Solution:
    if isinstance(method, Plan):
        if method.stochastic and keys is None:
            raise key_needed(method.name)
        return run_plan(model, method, x, keys, cond, trajectory, progress)
    if isinstance(method, Integrator):
        if method.settings.eta and keys is None:
            raise key_needed(method)
        from diffuse_jax.sampling.bridge import integrate

        solution = integrate(model, method.settings, times, x, keys, cond, trajectory)
    else:
        solution = run_directly(model, method, times, x, keys, cond, trajectory)
    if progress is not None:
        progress(int(solution.nfe))
    return solution


def _in_batches(
    run: Callable[[Model, np.ndarray, Any], Solution],
    model: Model,
    n: int,
    batch_size: int | None,
    cond: Any,
) -> Solution:
    """`run` over examples 0..n−1. The last batch is padded, so that all share one program."""
    cond = model.check_cond(cond, check_count("The number of examples", n))
    size = n if batch_size is None else min(n, check_count("batch_size", batch_size))
    model = prepare(model)
    parts = []
    for first in range(0, n, size):
        rows = np.minimum(first + np.arange(size), n - 1)
        parts.append(run(model, rows, jax.tree.map(functools.partial(_take, rows=rows), cond)))
    if len(parts) == 1:
        return parts[0]
    x, _, states, x0, nfe = zip(*parts, strict=True)
    paths = jax.tree.map(
        lambda *pieces: jnp.concatenate(pieces, axis=1)[:, :n], *zip(states, x0, strict=True)
    )
    most = jnp.stack(nfe).max() if is_traced(nfe) else max(nfe)
    return Solution(jnp.concatenate(x)[:n], parts[0].times, *paths, most)


def _take(array: jax.Array, rows: np.ndarray) -> jax.Array:
    return array if len(rows) == len(array) else array[rows]
