"""The Fréchet distance between the Gaussians fitted to two sets of features, in float64."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from diffuse_jax.errors import UsageError
from diffuse_jax.evaluation.blocks import as_rows, check_widths, spans

_MAX_ROOT_VALUES = 2**28


class Distance(float):
    """A float that says whether there were more examples than dimensions behind it."""

    reliable: bool = True


class Statistics(NamedTuple):
    """A mean, a `root` R of the covariance RᵀR, and the number of examples if it is known."""

    mean: np.ndarray
    root: np.ndarray
    n: int | None = None

    @classmethod
    def of(cls, features: Any) -> "Statistics":
        x = as_rows(features, 2)
        (n, width), mean = x.shape, x.mean(0, np.float64)
        if min(n, width) * width > _MAX_ROOT_VALUES:
            raise UsageError(
                f"The covariance of {width:,} features is too large to hold. Use narrower "
                "features, such as dinov2, or the kernel distance."
            )
        if n <= width:  # The examples are themselves a root, and the smaller one.
            return cls(mean, (x - mean) / np.sqrt(n - 1), n)
        scatter = np.zeros((width, width))
        for span in spans(x):
            rows = x[span] - mean
            scatter += rows.T @ rows
        return cls.from_moments(mean, scatter / (n - 1), n)

    @classmethod
    def from_moments(cls, mean: Any, covariance: Any, n: int | None = None) -> "Statistics":
        mean, covariance = np.asarray(mean, np.float64), as_rows(covariance).astype(np.float64)
        if mean.ndim != 1 or covariance.shape != mean.shape * 2 or not np.isfinite(mean).all():
            raise UsageError(
                f"Statistics are a finite mean of shape (d,) and a covariance of shape (d, d), got "
                f"{mean.shape} and {covariance.shape}."
            )
        try:
            return cls(mean, np.linalg.cholesky(covariance).T, n)
        except np.linalg.LinAlgError:
            values, vectors = np.linalg.eigh(covariance)
        if values[0] < -1e-4 * values[-1]:
            raise UsageError("The covariance has a negative eigenvalue. Compute it with np.cov.")
        # The root of a rounding error is large, so directions without variance are dropped.
        kept = values > len(values) * np.finfo(np.float64).eps * values[-1]
        return cls(mean, (vectors[:, kept] * np.sqrt(values[kept])).T, n)

    @property
    def covariance(self) -> np.ndarray:
        return self.root.T @ self.root

    def distance(self, other: "Statistics") -> Distance:
        check_widths(len(self.mean), len(other.mean))
        # tr √(AB) is the sum of these singular values, which are real whatever the ranks.
        shared = np.linalg.svdvals(self.root @ other.root.T).sum()
        parts = self.mean - other.mean, self.root, other.root
        result = Distance(max(sum(np.square(part).sum() for part in parts) - 2 * shared, 0.0))
        result.reliable = all(s.n is None or s.n > len(s.mean) for s in (self, other))
        return result


def frechet_distance(features_a: Any, features_b: Any) -> Distance:
    """‖μ_a − μ_b‖² + tr(A + B − 2√(AB)), which on Inception's features is FID.

    Each side is an array with an example a row, a `Statistics`, or a tuple (mean, covariance).
    """
    result = _statistics(features_a).distance(_statistics(features_b))
    if not result.reliable:
        warnings.warn(
            "This Fréchet distance is unreliable: a set has no more examples than dimensions. Use "
            "more examples, or the kernel distance.",
            stacklevel=2,
        )
    return result


def _statistics(given: Any) -> Statistics:
    if isinstance(given, Statistics):
        return given
    if isinstance(given, tuple) and [np.ndim(part) for part in given] == [1, 2]:
        return Statistics.from_moments(*given)
    return Statistics.of(given)
