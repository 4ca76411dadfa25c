import threading

import grain
import numpy as np
import pytest

import diffuse_jax as dj
from diffuse_jax.data import ArrayDataset, as_dataset, open_dataset, stream
from diffuse_jax.data.toy import Toy
from tests.data.content import IMAGES, LABELS


@pytest.mark.parametrize("data", [open_dataset("ring", True), ArrayDataset(IMAGES, LABELS)])
def test_shards_make_up_each_step_s_batch(data):
    with stream(data, 3, 7, 6, (0, 2)) as first, stream(data, 3, 7, 6, (1, 2)) as second:
        for step, *parts in zip(range(7, 80), first, second, strict=False):
            joined = tuple(map(np.concatenate, zip(*parts, strict=True)))
            np.testing.assert_equal(joined, tuple(data.batch(3, step, 6)))


def test_a_shard_of_a_grain_source_reads_only_its_rows():
    read = []
    data = as_dataset(grain.MapDataset.range(2000).map(lambda i: read.append(i) or np.ones(2) * i))
    read.clear()
    with stream(data, 0, 0, 4, (1, 2)) as batches:
        next(batches)
    own = np.random.default_rng([0, 0]).permutation(2000).reshape(-1, 4)[:, 2:]
    assert set(own[0]) <= set(read) <= set(own.flat)


def test_an_error_arrives_itself_at_its_own_step_and_the_threads_end():
    error, before = KeyError("mine"), set(threading.enumerate())

    class Failing(Toy):
        def batch(self, seed, step, size):
            if step == 5:
                raise error
            return super().batch(seed, step, size)

    with stream(Failing("ring"), 0, 0, 4) as batches:
        for _ in range(5):
            next(batches)
        threads = [t for t in set(threading.enumerate()) - before if "prefetch" in t.name]
        with pytest.raises(KeyError) as caught:
            next(batches)
    assert caught.value is error
    assert threads
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize(("shard", "message"), [((0, 3), "multiple of 3"), ((2, 2), "index")])
def test_bad_shards_are_refused(shard, message):
    with pytest.raises(dj.UsageError, match=message), stream(Toy("ring"), 0, 0, 4, shard):
        pass
