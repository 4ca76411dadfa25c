"""`Plan`: any linear sampler on any grid, as one small matrix for each network call."""

import dataclasses
from typing import Any

import jax
import numpy as np

from diffuse_jax.processes import Process
from diffuse_jax.sampling.bands import Bands

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Fit:
    """How a tuned plan did on held-out noise, beside the best classical sampler.

    Attributes:
        model: The fingerprint of the model that it was fitted to.
        held_out: The number of examples that the errors are means over.
        won: Whether the plan is the fitted one, and not the classical sampler's.
        labels: The labels that it serves, with −1 for none. None if the model has no classes.
    """

    model: str
    budget: int
    held_out: int
    error: float | None
    error_se: float | None
    classical: str
    classical_error: float | None
    classical_error_se: float | None
    won: bool
    labels: tuple[int, ...] | None

    def __str__(self) -> str:
        ours, theirs = (
            "not finite" if error is None else f"{error:.3g} ± {spread:.1g}"
            for error, spread in (
                (self.error, self.error_se),
                (self.classical_error, self.classical_error_se),
            )
        )
        verdict = "" if self.won else " The fit is no better, so the plan is that sampler's."
        return (
            f"The fit's error at {self.budget} calls is {ours} on {self.held_out} held-out "
            f"samples. The best classical sampler's is {theirs} ({self.classical}).{verdict}"
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """registers ← matrices[k] · [registers, x̂_0, ε̂, noises], predicting at registers[0].

    The start is put in register 0, `matrices[0]` acts before any call, and `matrices[k + 1]` after
    the call at `call_times[k]`. The result is register 0. Both arrays are differentiable leaves.

    Attributes:
        matrices: `(nfe + 1, R, R + 2 + N)` for R registers and N noises a call.
        call_times: `(nfe,)`.
        variance_gaps: For a learned variance v: each noise is scaled by exp(gap·v). Else None.
        ends: How many states go in and come out, in the first registers. Two make a pair.
        draws: For each matrix, the number of the draw in each noise column.
        times: The grid.
        states: The calls whose inputs make up the trajectory.
        bands: If given, `matrices` have a last axis of bands, and act on coefficients.
        offsets: With `bands`, the coefficients that each matrix adds to register 0.
        fit: For a plan from `dj.tune`, its model and its errors.
        source: The file that it was read from.
    """

    matrices: Any
    call_times: Any
    variance_gaps: Any
    ends: tuple[int, int] = dataclasses.field(metadata=_STATIC)
    draws: tuple[tuple[int, ...], ...] = dataclasses.field(metadata=_STATIC)
    times: tuple[float, ...] = dataclasses.field(metadata=_STATIC)
    states: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    process: Process = dataclasses.field(metadata=_STATIC)
    name: str = dataclasses.field(metadata=_STATIC)
    bands: Bands | None = None
    offsets: Any = None
    fit: Fit | None = dataclasses.field(default=None, metadata=_STATIC)
    source: str | None = dataclasses.field(default=None, metadata=_STATIC)

    @property
    def nfe(self) -> int:
        """The exact number of network calls."""
        return len(self.draws) - 1

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def registers(self) -> int:
        return self.matrices.shape[1]

    @property
    def stochastic(self) -> bool:
        return bool(self.draws[0])

    def __repr__(self) -> str:
        return f"Plan({self.name}, steps={self.steps}, nfe={self.nfe}, on {self.process!r})"


def trajectory_calls(call_times: Any, times: Any) -> tuple[int, ...]:
    """For each grid time, the last call made before the run passes it: the others are stages."""
    direction = np.sign(times[-1] - times[0])
    progress = direction * np.asarray(call_times)
    furthest_back = np.minimum.accumulate(progress[::-1])[::-1]
    calls = np.searchsorted(furthest_back, direction * np.asarray(times[:-1]), side="right") - 1
    return tuple(np.unique(calls[calls >= 0]).tolist())
