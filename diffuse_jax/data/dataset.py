"""Data sets whose batch at step k depends on the seed and k alone, so resuming needs no state."""

import abc
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from diffuse_jax.errors import UsageError, check_count

MAX_CLASSES = 100_000
_CHUNK_VALUES = 2**22


class Batch(NamedTuple):
    """Examples at about unit scale, and their labels or None."""

    x: Any
    cond: Any = None


class Dataset(abc.ABC):
    """A source of batches.

    Attributes:
        shape: The shape of one example.
        fingerprint: Identifies the content, so that a run is never resumed on other data.
        count: The number of examples, or None if they are endless or their number is unknown.
        classes: The number of labels, if there are any.
        class_names: The name of each label, if the source has names.
        shift, scale: data = shift + scale · x, along the last axis.
        image: Whether the data are 8-bit images, which x holds in [−1, 1].
        source: What `open_dataset` takes to open it again, if anything.
        readers: How many threads may ask for batches at once.
    """

    shape: tuple[int, ...]
    fingerprint: str
    count: int | None = None
    classes: int | None = None
    class_names: tuple[str, ...] | None = None
    shift: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    image: bool = False
    source: str | None = None
    readers: int = 1

    @abc.abstractmethod
    def batch(self, seed: int, step: int, size: int) -> Batch: ...

    def batch_part(self, seed: int, step: int, size: int, part: slice) -> Batch:
        """Some rows of a batch. Override it if they can be made without the others."""
        x, cond = self.batch(seed, step, size)
        return Batch(x[part], None if cond is None else cond[part])

    def chunks(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        """The examples in order, each once, `size` at a time and `limit` at most.

        A set with no order of its own gives its batches for seed 0.
        """
        check_count("The chunk size", size)
        ends = [] if limit is None else [check_count("limit", limit)]
        ends += [] if self.count is None else [self.count]
        if not ends:
            raise UsageError("This data set has no known end. Say how many examples, with limit=.")
        end = min(ends)
        return (self._chunk(first, size, min(size, end - first)) for first in range(0, end, size))

    def _chunk(self, first: int, size: int, length: int) -> Batch:
        return self.batch_part(0, first // size, size, slice(length))


class ArrayDataset(Dataset):
    """Rows of an array, which may be memory-mapped, in a new random order each epoch.

    uint8 arrays of shape (N, H, W) or (N, H, W, C) are images. Anything else is standardised
    along its last axis.
    """

    def __init__(self, x: Any, labels: Any = None) -> None:
        x = np.asarray(x)
        if x.dtype.kind not in "biuf" or x.ndim == 0 or x.size == 0:
            raise UsageError(
                f"Data must be real numbers with one example a row, got {x.dtype} of shape "
                f"{x.shape}."
            )
        self.image = x.dtype == np.uint8 and x.ndim in (3, 4)
        if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
            raise UsageError(
                f"Data of shape {x.shape} look channels-first. Save them as (N, H, W, C), with "
                "x.transpose(0, 2, 3, 1)."
            )
        self.x = x[..., None] if x.ndim == 1 or (self.image and x.ndim == 3) else x
        self.count, self.shape = len(x), self.x.shape[1:]
        self.labels = None if labels is None else _check_labels(labels, len(x))
        self.classes = None if self.labels is None else int(self.labels.max()) + 1
        self._survey()

    def __len__(self) -> int:
        return len(self.x)

    def batch(self, seed: int, step: int, size: int) -> Batch:
        return self.batch_part(seed, step, size, slice(None))

    def batch_part(self, seed: int, step: int, size: int, part: slice) -> Batch:
        epochs, places = np.divmod(step * size + np.arange(size)[part], len(self))
        rows = np.concatenate(
            [_order(seed, int(e), len(self))[places[epochs == e]] for e in np.unique(epochs)]
        )
        return self._take(rows)

    def _chunk(self, first: int, size: int, length: int) -> Batch:
        return self._take(np.arange(first, first + length))

    def _take(self, rows: np.ndarray) -> Batch:
        x = self.x[rows] / 127.5 - 1 if self.image else (self.x[rows] - self.shift) / self.scale
        return Batch(x.astype(np.float32), None if self.labels is None else self.labels[rows])

    def _survey(self) -> None:
        """One pass in chunks, for the fingerprint, the units and any value that is not finite."""
        digest = hashlib.sha256(repr(self.x.shape).encode())
        # The last axis of a grey picture is its width, and its columns share their units.
        channels = 1 if len(self.shape) == 2 and min(self.shape) >= 8 else self.shape[-1]
        origin = self.x[0].reshape(-1, channels)[0].astype(np.float64)  # Avoids cancellation.
        sums = np.zeros((2, channels))
        rows = max(1, _CHUNK_VALUES // self.x[0].size)
        for first in range(0, len(self), rows):
            chunk = np.ascontiguousarray(self.x[first : first + rows])
            digest.update(chunk.tobytes())
            if self.image:
                continue
            if not (finite := np.isfinite(chunk).reshape(len(chunk), -1).all(1)).all():
                raise UsageError(
                    f"Example {first + np.argmin(finite)} holds NaN or infinity. Remove or fill it."
                )
            offsets = chunk.reshape(-1, channels) - origin
            sums += offsets.sum(0), (offsets**2).sum(0)
        if self.labels is not None:
            digest.update(self.labels.tobytes())
        self.fingerprint = digest.hexdigest()[:16]
        if not self.image:
            mean, square = sums / (self.x.size // channels)
            std = np.sqrt(np.maximum(square - mean**2, 0))
            self.shift = tuple((origin + mean).tolist())
            self.scale = tuple(np.where(std > 0, std, 1.0).tolist())


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, n: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(n)


def _check_labels(labels: Any, n: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape not in ((n,), (n, 1)):
        raise UsageError(f"There are {n} examples, but the labels have shape {labels.shape}.")
    numbers = labels.dtype.kind in "biuf"
    if not (numbers and ((labels >= 0) & (labels < MAX_CLASSES) & (labels % 1 == 0)).all()):
        raise UsageError(
            f"Labels must be whole numbers from 0 to {MAX_CLASSES - 1:,}. Number yours with "
            "np.unique(labels, return_inverse=True)."
        )
    return labels.reshape(n).astype(np.int32)
