"""Samplers side by side: the same model and noise, at several budgets of network calls."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from diffuse_jax.analysis.distances import rms_error, sliced_wasserstein
from diffuse_jax.errors import UsageError, check_count
from diffuse_jax.models import Model, Units
from diffuse_jax.processes import Process
from diffuse_jax.sampling.integrators import ode
from diffuse_jax.sampling.sampler import Sampler
from diffuse_jax.sampling.scan import prepare
from diffuse_jax.sampling.schedule import BudgetError, is_adaptive, is_stochastic, resolve, schedule
from diffuse_jax.sampling.solve import sample


@dataclasses.dataclass(frozen=True)
class Cell:
    """One sampler at one setting: a budget of calls, or a tolerance if it is adaptive."""

    name: str
    setting: str
    sampler: Sampler
    budget: int | None
    stochastic: bool


@dataclasses.dataclass(frozen=True)
class Result:
    """`error` is the RMS distance from the ODE's solution, and None if the sampler is stochastic.

    `distance` is the sliced Wasserstein distance to the target.
    """

    cell: Cell
    nfe: int
    error: float | None
    distance: float
    samples: np.ndarray


@dataclasses.dataclass(frozen=True)
class Comparison:
    """All arrays are in the model's state units.

    Attributes:
        target: Data or, without any, converged samples from other noise.
        floors: The distance to `target` of other sets of n samples from its own distribution.
    """

    results: list[Result]
    target: np.ndarray
    floors: list[float]

    @property
    def floor(self) -> float:
        """What a perfect sampler scores on average."""
        return float(np.mean(self.floors))

    def plot(self) -> Any:
        """A Matplotlib figure of both measures against network calls."""
        from diffuse_jax.analysis.figures import errors

        return errors(self)

    def by_sampler(self) -> dict[str, list[Result]]:
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            groups.setdefault(result.cell.name, []).append(result)
        return groups


def cells(
    process: Process, samplers: Sequence[Any], nfe: Sequence[int], tolerances: Sequence[float]
) -> list[Cell]:
    """What `compare` will run. A budget too small for a sampler's first step is left out."""
    found = []
    for sampler in (resolve(process, name) for name in samplers):
        if is_adaptive(sampler):
            fixed = not {"rtol", "atol"}.isdisjoint(dict(sampler.options))
            for tuned in [sampler] if fixed else [sampler(rtol=t, atol=t) for t in tolerances]:
                setting = f"rtol {tuned.settings.rtol:g}"  # type: ignore[attr-defined]
                found.append(Cell(str(sampler), setting, tuned, None, is_stochastic(tuned)))
            continue
        for budget in sorted(nfe):
            try:
                method, times = schedule(process, sampler, None, budget, None, None)
            except BudgetError:
                if budget == max(nfe):
                    raise
                continue
            noisy = is_stochastic(method)
            found.append(Cell(str(sampler), f"{len(times) - 1} steps", sampler, budget, noisy))
    if not found:
        raise UsageError("There is nothing to compare. Give at least one sampler and one budget.")
    return list({(cell.name, cell.setting): cell for cell in found}.values())


def compare(
    model: Model,
    key: jax.Array,
    n: int,
    samplers: Sequence[Any],
    nfe: Sequence[int] = (10, 20, 50),
    *,
    data: Any = None,
    cond: Any = None,
    tolerances: Sequence[float] = (1e-1, 1e-2, 1e-3),
    reference_tolerance: float = 1e-5,
    batch_size: int | None = None,
    track: Callable[[list[Cell]], Iterable[Cell]] = iter,
) -> Comparison:
    """Draw `n` samples with each sampler at each budget, or each tolerance if it is adaptive.

    Args:
        data: At least 2n examples in state units. Half set the floor, and half are the target.
        track: Wraps the list of cells, as `tqdm` does.
    """
    todo = cells(model.process, samplers, nfe, tolerances)
    if data is not None and len(data) < 2 * check_count("n", n):
        raise UsageError(f"Comparing {n} samples needs at least {2 * n} examples, got {len(data)}.")
    model = prepare(model.replace(units=Units()))
    converged = ode(rtol=reference_tolerance, atol=reference_tolerance)

    def draw(sampler: Sampler, **options: Any) -> Any:
        options |= {"cond": cond, "batch_size": batch_size, "full": True, "trajectory": False}
        return sample(model, key, n, sampler, **options)

    results = []
    for cell in track([Cell("reference", "", converged, None, False), *todo]):
        solution = draw(cell.sampler, nfe=cell.budget)
        x = np.asarray(solution.x)
        if cell.sampler is converged:
            reference = x
            pool = np.concatenate([x, draw(converged, first=n).x]) if data is None else data
            like, target = np.array_split(np.asarray(pool), [len(pool) // 2])
            continue
        error = None if cell.stochastic else rms_error(x, reference)
        results.append(Result(cell, int(solution.nfe), error, sliced_wasserstein(x, target), x))
    starts = range(0, len(like) - n + 1, n)[:16]
    return Comparison(
        results, target, [sliced_wasserstein(like[i : i + n], target) for i in starts]
    )
