"""Batches made ahead of the training step, in Grain's background threads."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator

from diffuse_jax.data.dataset import Batch, Dataset
from diffuse_jax.errors import UsageError, check_count

# A hand-over between threads costs as much as a tiny batch, so those travel in groups.
_GROUP_VALUES = 2**16
_MAX_GROUP = 32
_GROUPS_AHEAD = 4


@contextlib.contextmanager
def stream(
    data: Dataset, seed: int, first_step: int, size: int, shard: tuple[int, int] = (0, 1)
) -> Iterator[Iterator[Batch]]:
    """The batches of steps `first_step`, `first_step + 1`, ..., without end.

    With `shard=(i, n)`, each is the i-th of n equal parts of `data.batch(seed, step, size)`. An
    error is raised at the step that caused it.
    """
    import grain

    check_count("The first step", first_step, low=0)
    part = _part(check_count("The batch size", size), *shard)
    values = (part.stop - part.start) * math.prod(data.shape)
    length = min(max(_GROUP_VALUES // values, 1), _MAX_GROUP)
    closed = threading.Event()

    def make_group(first: int) -> list[Batch | BaseException]:
        group: list[Batch | BaseException] = []
        try:
            for step in range(first, first + length):
                if not closed.is_set():
                    group.append(data.batch_part(seed, step, size, part))
        except BaseException as error:
            group.append(error)
        return group

    options = grain.ReadOptions(num_threads=data.readers, prefetch_buffer_size=_GROUPS_AHEAD)
    firsts = grain.MapDataset.range(first_step, 2**62, length)
    groups = iter(firsts.map(make_group).to_iter_dataset(options))
    try:
        yield _unpack(groups)
    finally:
        closed.set()
        groups.close()


def _part(size: int, index: int, count: int) -> slice:
    check_count("The number of shards", count)
    check_count("The shard's index", index, low=0, high=count - 1)
    if size % count:
        raise UsageError(
            f"A batch of {size} does not split into {count} equal parts. Choose a batch size "
            f"that is a multiple of {count}."
        )
    return slice(index * size // count, (index + 1) * size // count)


def _unpack(groups: Iterable[list[Batch | BaseException]]) -> Iterator[Batch]:
    for group in groups:
        for batch in group:
            if isinstance(batch, BaseException):
                raise batch
            yield batch
