"""From a sampler and one of `steps`, `nfe` or `times` to a grid and a plan."""

import bisect
import functools
from typing import Any

import numpy as np

from diffuse_jax.errors import UsageError, check_count
from diffuse_jax.processes import Process, grids
from diffuse_jax.processes.base import require_linear
from diffuse_jax.sampling.integrators import Integrator
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.planner import make_plan
from diffuse_jax.sampling.sampler import Sampler, get

DEFAULT_SAMPLER = "ddim"
DEFAULT_STEPS = 50


class BudgetError(UsageError):
    """`nfe` is less than one step costs."""


def plan(
    process: Process,
    sampler: Any = DEFAULT_SAMPLER,
    steps: int | None = None,
    *,
    nfe: int | None = None,
    times: Any = None,
    grid: str | None = None,
) -> Plan:
    """The plan that `dj.solve` runs for these arguments."""
    method, times = schedule(process, sampler, steps, nfe, times, grid)
    if not isinstance(method, Plan):
        raise UsageError(
            f"The sampler {method} is not a fixed linear rule, so it has no plan. For its count "
            "of calls, use dj.solve(..., full=True).nfe."
        )
    return method


def schedule(
    process: Process,
    sampler: Any,
    steps: int | None,
    nfe: int | None,
    times: Any,
    grid: str | None,
    trajectory: bool = False,
) -> tuple[Plan | Sampler, np.ndarray]:
    """What to run, as a plan wherever there is one, and on which times."""
    settings = {"steps": steps, "nfe": nfe, "times": times, "grid": grid}
    given = [name for name, value in settings.items() if value is not None]
    if isinstance(sampler, Plan):
        if given:
            raise UsageError(f"A plan has its own times. Remove {' and '.join(given)}.")
        if sampler.process != process:
            raise UsageError(f"{sampler} cannot run a model of {process!r}. Plan it again.")
        return sampler, np.array(sampler.times)
    if given[1:] not in ([], ["grid"]) or given == ["times", "grid"]:
        raise UsageError(
            f"Got {' and '.join(given)}. Give one of steps, nfe and times; grid goes with the "
            "first two."
        )
    sampler = get(sampler)
    if isinstance(sampler, Integrator):
        from diffuse_jax.sampling.bridge import get_solver

        get_solver(sampler.settings)
    else:
        require_linear(process, f"The sampler {sampler}")
    grid = grid or sampler.grid
    if nfe is not None:
        nfe = check_count("nfe", nfe, 1, grids.MAX_STEPS)
        steps = _steps_within(nfe, process, sampler, grid, trajectory)
    if times is not None:
        times = grids.check_times(process, times)
    elif steps is None:
        times = grids.grid(process, 1 if is_adaptive(sampler) else DEFAULT_STEPS, grid)
    else:
        times = grids.grid(process, steps, grid)
    if sampler.linear:
        return make_plan(process, sampler, tuple(times.tolist())), times
    return sampler, times


def is_adaptive(sampler: Any) -> bool:
    return isinstance(sampler, Integrator) and sampler.settings.adaptive


@functools.lru_cache(maxsize=256)
def _steps_within(
    nfe: int, process: Process, sampler: Sampler, grid: str | None, trajectory: bool
) -> int:
    """The most steps that cost no more than `nfe` calls."""
    if is_adaptive(sampler):
        raise UsageError(
            f"The sampler {sampler} picks its own steps, so it cannot keep to nfe={nfe}. Set its "
            "rtol and atol instead, or its option adaptive=False."
        )
    if not sampler.linear and not isinstance(sampler, Integrator):
        raise UsageError(f"The calls of {sampler} are not known ahead. Give steps, not nfe.")

    def calls(steps: int) -> int:
        times = grids.grid(process, steps, grid)
        if isinstance(sampler, Integrator):
            from diffuse_jax.sampling.bridge import fixed_calls

            return fixed_calls(process, sampler.settings, times, trajectory)
        return make_plan(process, sampler, tuple(times.tolist())).nfe

    steps = nfe if calls(nfe) <= nfe else bisect.bisect_right(range(1, nfe), nfe, key=calls)
    if steps == 0:
        raise BudgetError(
            f"One step of {sampler} takes {calls(1)} network calls, more than nfe={nfe}. Raise "
            "nfe, or use ddim."
        )
    return steps
