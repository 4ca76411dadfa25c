"""Data sets whose batch at step k depends on the seed and k alone, so resuming needs no state."""

import abc
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from diffuse_jax.data.rows import Rows, spans
from diffuse_jax.errors import UsageError, check_count

MAX_CLASSES = 100_000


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
        options: The keywords that it takes with that source.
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
    options: Mapping[str, Any] = MappingProxyType({})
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
    """Rows of an array, which may stay in its file, in a new random order each epoch.

    uint8 arrays of shape (N, H, W) or (N, H, W, C) are images. Anything else is standardised
    along its last axis.
    """

    readers = 4

    def __init__(
        self, x: Any, labels: Any = None, class_names: Sequence[str] | None = None
    ) -> None:
        x = x if isinstance(x, Rows) else np.asarray(x)
        if x.dtype.kind not in "biuf" or x.ndim == 0 or 0 in x.shape:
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
        self.x, self.count = x, len(x)
        self.shape = (
            (*x.shape[1:], 1) if x.ndim == 1 or (self.image and x.ndim == 3) else x.shape[1:]
        )
        digest = self._survey()
        self.labels = None
        if labels is not None:
            self.class_names = tuple(class_names) if class_names else None
            self.labels = _check_labels(labels, len(x), len(class_names or ()) or MAX_CLASSES)
            self.classes = len(class_names or ()) or int(self.labels.max()) + 1
            digest.update(self.labels.tobytes())
        self.fingerprint = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.x)

    def batch(self, seed: int, step: int, size: int) -> Batch:
        return self.batch_part(seed, step, size, slice(None))

    def batch_part(self, seed: int, step: int, size: int, part: slice) -> Batch:
        epochs, places = np.divmod(step * size + np.arange(size)[part], len(self))
        rows = np.concatenate(
            [_order(seed, int(e), len(self))[places[epochs == e]] for e in np.unique(epochs)]
        )
        return self._take(rows.astype(np.intp))

    def _chunk(self, first: int, size: int, length: int) -> Batch:
        return self._take(np.arange(first, first + length))

    def _take(self, rows: np.ndarray) -> Batch:
        x = self.x[rows].reshape(-1, *self.shape)
        if self.image:  # Equal to x / 127.5 - 1 rounded from float64, without that copy.
            x = x.astype(np.float32)
            x -= 127.5
            x /= 127.5
        else:
            x = ((x - self.shift) / self.scale).astype(np.float32)
        return Batch(x, None if self.labels is None else self.labels[rows])

    def _survey(self) -> Any:
        """One pass in chunks, which sets the units, refuses NaN and returns the content's hash."""
        digest = hashlib.sha256(repr((len(self), *self.shape)).encode())
        # The last axis of a grey picture is its width, and its columns share their units.
        channels = 1 if len(self.shape) == 2 and min(self.shape) >= 8 else self.shape[-1]
        origin = self.x[:1].reshape(-1, channels)[0].astype(np.float64)  # Avoids cancellation.
        sums = np.zeros((2, channels))
        for span in spans(self.x.shape):
            chunk = np.ascontiguousarray(self.x[span])
            digest.update(chunk.tobytes())
            if self.image:
                continue
            if not (finite := np.isfinite(chunk).reshape(len(chunk), -1).all(1)).all():
                row = span.start + np.argmin(finite)
                raise UsageError(f"Example {row} holds NaN or infinity. Remove or fill it.")
            offsets = chunk.reshape(-1, channels) - origin
            sums += offsets.sum(0), (offsets**2).sum(0)
        if not self.image:
            mean, square = sums / (math.prod(self.x.shape) // channels)
            std = np.sqrt(np.maximum(square - mean**2, 0))
            self.shift = tuple((origin + mean).tolist())
            self.scale = tuple(np.where(std > 0, std, 1.0).tolist())
        return digest


@functools.lru_cache(maxsize=4)  # Two epochs at a boundary, for training and held-out data.
def _order(seed: int, epoch: int, n: int) -> np.ndarray:
    order = np.arange(n, dtype=np.min_scalar_type(-n))  # The one thing that grows with the data.
    np.random.default_rng([seed, epoch]).shuffle(order)
    return order


def _check_labels(labels: Any, n: int, classes: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape not in ((n,), (n, 1)):
        raise UsageError(f"There are {n} examples, but the labels have shape {labels.shape}.")
    numbers = labels.dtype.kind in "biuf"
    if not (numbers and ((labels >= 0) & (labels < classes) & (labels % 1 == 0)).all()):
        raise UsageError(
            f"Labels must be whole numbers from 0 to {classes - 1:,}. Number yours with "
            "np.unique(labels, return_inverse=True)."
        )
    return labels.reshape(n).astype(np.int32)
