import gzip

import numpy as np
import pytest

import diffuse_jax as dj
from diffuse_jax.data import TOYS, ArrayDataset, open_dataset
from tests.oracles import normal

IMAGES = np.random.default_rng(0).integers(256, size=(10, 5, 7), dtype=np.uint8)
LABELS = np.arange(10, dtype=np.uint8) % 3


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.mark.parametrize("name", TOYS)
def test_toys_are_centred_at_unit_scale_and_keyed_by_seed_and_step(name):
    data = open_dataset(name, labelled=True)
    x, labels = data.batch(0, 3, 20_000)
    np.testing.assert_allclose([*x.mean(0), x.std()], [0, 0, 1], atol=0.05)
    assert set(labels) == set(range(data.classes))
    np.testing.assert_array_equal(x, open_dataset(name).batch(0, 3, 20_000).x)
    assert not np.allclose(x, data.batch(0, 4, 20_000).x)


def test_each_epoch_visits_every_example_once_whatever_was_asked_before():
    data = ArrayDataset(np.arange(10), labels=np.arange(10))
    stream = np.concatenate([data.batch(7, step, 4).cond for step in range(5)])
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10].tolist() != stream[10:].tolist()
    np.testing.assert_array_equal(data.batch(7, 2, 4).cond, stream[8:12])


def test_other_data_are_standardised_and_remember_their_units():
    x = np.float64(normal(1000, 3)) * [1e-3, 50, 0] + [1e6, -20, 4]
    data = ArrayDataset(x)
    np.testing.assert_allclose(data.shift, x.mean(0))
    np.testing.assert_allclose(data.scale, [*x.std(0)[:2], 1])
    np.testing.assert_allclose(data.batch(0, 0, 1000).x.std(0), [1, 1, 0], atol=1e-5)


def test_every_container_gives_the_same_images(tmp_path):
    for name, pack in (("plain", bytes), ("packed", gzip.compress)):
        (folder := tmp_path / name).mkdir()
        end = ".gz" * (name == "packed")
        (folder / f"train-images-idx3-ubyte{end}").write_bytes(pack(idx(IMAGES)))
        (folder / f"train-labels.idx1-ubyte{end}").write_bytes(pack(idx(LABELS)))
        (folder / f"t10k-images-idx3-ubyte{end}").write_bytes(pack(idx(IMAGES[:2])))
        (folder / "._train-images-idx3-ubyte").write_bytes(b"junk")
    np.savez(tmp_path / "a.npz", IMAGES, LABELS)
    np.savez_compressed(tmp_path / "b.npz", X=IMAGES[..., None], y=LABELS[:, None] * 1.0)
    np.savez(tmp_path / "c.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:2])
    np.save(tmp_path / "d.npy", np.asfortranarray(IMAGES))

    order = ArrayDataset(np.arange(10), np.arange(10)).batch(0, 0, 10).cond
    for name in ("plain", "packed", "a.npz", "b.npz", "c.npz", "d.npy"):
        x, labels = open_dataset(tmp_path / name, labelled=name != "d.npy").batch(0, 0, 10)
        np.testing.assert_allclose(x[..., 0], IMAGES[order] / 127.5 - 1, atol=1e-7)
        assert labels is None or labels.tolist() == LABELS[order].tolist()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda p: np.save(p, [[1.0], [np.nan]]), "Example 1 holds NaN"),
        ("a.npy", lambda p: np.save(p, np.array([{}])), "Cannot read"),
        ("a.npy", lambda p: np.save(p, np.zeros((2, 3, 8, 8))), "channels-first"),
        ("a.npy", lambda p: np.save(p, np.zeros((0, 2))), "one example a row"),
        ("a.npy", lambda p: p.write_bytes(b""), "Cannot read"),
        ("a.npz", lambda p: np.savez(p, cats=IMAGES, dogs=IMAGES), "cats, dogs"),
        ("a.npz", lambda p: np.savez(p, x=np.ones(3), y=np.ones(3)), "second coordinate"),
        ("a.csv", lambda p: p.write_text("1,2"), "not a .npy or .npz"),
        ("folder", lambda p: p.mkdir(), "holds none"),
        (".", lambda p: (p / "images-idx3").write_bytes(idx(IMAGES)[:-5]), "declares shape"),
        ("rings", lambda p: None, "does not exist"),
    ],
)
def test_bad_data_are_refused(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(dj.UsageError, match=message):
        open_dataset(tmp_path / name)
