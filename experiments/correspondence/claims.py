"""What a claim is, and the exact models and statistics that the claims share."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import diffuse_jax as dj

KEY, OTHER_KEY, THIRD_KEY = jax.random.split(jax.random.key(0), 3)
VP = dj.processes.VP()
MEANS = np.array([-1.3, 0.2, 1.1])
STDS = np.array([0.25, 0.15, 0.3])
SHARES = np.array([0.5, 0.2, 0.3])
X = np.linspace(-3, 3, 301)


@dataclasses.dataclass
class Part:
    """One measurement, and the same measurement of a variant that is wrong on purpose."""

    what: str
    measured: float
    tolerance: float
    control: str
    control_measured: float

    def __post_init__(self) -> None:
        self.measured, self.control_measured = float(self.measured), float(self.control_measured)

    @property
    def holds(self) -> bool:
        return self.measured <= self.tolerance

    @property
    def control_fails(self) -> bool:
        return self.control_measured > self.tolerance

    def __str__(self) -> str:
        return (
            f"{self.what}: {self.measured:.2g} {'<=' if self.holds else 'EXCEEDS'} "
            f"{self.tolerance:.2g}; {self.control}: {self.control_measured:.2g}"
            f"{'' if self.control_fails else ' PASSES TOO'}"
        )


@dataclasses.dataclass(frozen=True)
class Lab:
    quick: bool = False
    model: str = "google/ddpm-cifar10-32"

    @property
    def n(self) -> int:
        return 4000 if self.quick else 50_000

    @property
    def ks(self) -> float:
        """The Kolmogorov distance that n true samples stay under 9,999 times in 10,000, plus 0.005
        for the solver's steps."""
        return round(2.23 / self.n**0.5 + 0.005, 3)


Outcome = tuple[list[Part], Figure]
CLAIMS: dict[int, tuple[str, Callable[[Lab], Outcome]]] = {}


def claim(number: int, title: str) -> Callable[[Any], Any]:
    return lambda check: CLAIMS.setdefault(number, (title, check))[1]


def line_model(process: Any = VP) -> dj.Model:
    """Three Gaussians on a line, where distributions can be compared exactly."""
    return dj.exact.gaussian_mixture(process, MEANS[:, None], STDS, SHARES)


def plane_model(process: Any = VP) -> dj.Model:
    means = [[-1.0, 0.5], [0.8, 0.9], [0.2, -1.0]]
    return dj.exact.gaussian_mixture(process, means, [0.3, 0.25, 0.4], SHARES)


def marginal(x: Any, process: Any = VP, t: float = 0.0, kind: str = "cdf") -> np.ndarray:
    """The cdf or pdf of `line_model`'s data at time `t`, from SciPy."""
    level = process.host_levels([t])[0]
    parts = stats.norm(level.alpha * MEANS, np.hypot(level.alpha * STDS, level.sigma))
    return getattr(parts, kind)(np.asarray(x)[..., None]) @ SHARES


def ks(samples: Any, cdf: Callable[..., Any] = marginal, *args: Any) -> float:
    return stats.kstest(np.ravel(samples), cdf, args).statistic


def scaled_score(model: dj.Model, factor: float) -> dj.Model:
    return dj.Model(model.process, _scaled, (model, factor), model.shape, "score")


def _scaled(params: Any, x: Any, t: Any, cond: Any) -> jax.Array:
    model, factor = params
    return factor * model.score(x, t)


def histogram(ax: Any, samples: Any, **style: Any) -> None:
    edges, samples = X[::4], np.ravel(samples)
    share = np.full(len(samples), 1 / len(samples) / (edges[1] - edges[0]))
    ax.hist(samples, edges, weights=share, histtype="step", **style)


def largest(values: Iterable[Any]) -> float:
    """Unlike the built-in `max`, it lets no NaN slip by."""
    return float(np.max(list(values)))


def least(values: Iterable[Any]) -> float:
    return float(np.min(list(values)))


def order(counts: Any, errors: Any) -> float:
    """The rate of convergence between the two largest counts."""
    return float(-np.log(errors[-1] / errors[-2]) / np.log(counts[-1] / counts[-2]))
