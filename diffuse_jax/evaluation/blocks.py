"""Products and distances between all pairs of rows, a block at a time, so memory stays bounded."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diffuse_jax.errors import UsageError

BLOCK_ROWS = 2048
_BLOCK_VALUES = 2**23
# A squared distance this far below the squared norms has lost half of float32's digits.
_CANCELLED = 2e-3
_ROUNDING = 64 * np.finfo(np.float64).eps


def as_rows(x: Any, least: int = 1) -> np.ndarray:
    """`x` as a matrix with an example a row. Arrays are not copied."""
    x = np.asarray(x)
    if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0 or len(x) < least:
        raise UsageError(
            f"This metric needs at least {least} examples of real numbers, one a row, but got "
            f"{x.dtype} of shape {x.shape}. Give it more examples."
        )
    x = x.reshape(len(x), -1)
    for span in spans(x):
        if not (finite := np.isfinite(x[span]).all(1)).all():
            raise UsageError(
                f"Example {span.start + np.argmin(finite)} holds NaN or infinity. Check the "
                "sampler and the features."
            )
    return x


def check_widths(a: int, b: int) -> None:
    if a != b:
        raise UsageError(
            f"One set has {a} features an example and the other {b}. Use the same features on both."
        )


def spans(x: np.ndarray) -> list[slice]:
    rows = max(1, min(BLOCK_ROWS, _BLOCK_VALUES // x.shape[1]))
    return [slice(first, first + rows) for first in range(0, len(x), rows)]


def centre_of(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean of `b`, in the type in which rows less that mean are multiplied.

    That is float32, at twice the speed, where products are the main cost and cannot overflow.
    """
    largest = max(abs(float(end)) for x in (a, b) for end in (x.min(), x.max()))
    single = b.shape[1] > 32 and 1e-8 < largest < 1e14
    return b.mean(0, np.float64).astype(np.float32 if single else np.float64)


def pairs(
    a: np.ndarray, b: np.ndarray | None, centre: np.ndarray
) -> Iterator[tuple[slice, slice, np.ndarray, np.ndarray]]:
    """Where two blocks lie, and their rows less `centre`. Without `b`, the upper half of a × a."""

    def centred(rows: np.ndarray) -> np.ndarray:
        return (rows - centre).astype(centre.dtype, copy=False)

    other = a if b is None else b
    for k, i in enumerate(spans(a)):
        left = centred(a[i])
        for j in spans(other)[k if b is None else 0 :]:
            yield i, j, left, left if b is None and i == j else centred(other[j])


def squared_distances(
    a: np.ndarray, b: np.ndarray | None = None
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Blocks of ‖a_i − b_j‖². Without `b`, the upper blocks of a × a, infinite on the diagonal."""
    other = a if b is None else b
    centre = centre_of(a, other)
    for i, j, left, right in pairs(a, b, centre):
        block, norms = _expanded(left, right)
        own = np.arange(len(left) if left is right else 0)
        block[own, own] = np.inf
        if (close := np.flatnonzero(block.min(1) < _CANCELLED * norms)).size:
            origin = centre.astype(np.float64)
            exact, norms = _expanded(a[i][close] - origin, other[j] - origin)
            exact[exact < _ROUNDING * norms[:, None]] = 0  # Copies are exactly 0 apart.
            block[close] = exact
            block[own, own] = np.inf
        yield i, j, block


def _expanded(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """‖a‖² − 2a·b + ‖b‖², and ‖a‖²."""
    block, norms = a @ b.T, np.vecdot(a, a)
    block *= -2
    block += norms[:, None]
    block += np.vecdot(b, b)
    return block, norms
