"""Finds examples and labels in .npy and .npz files and in folders of IDX files."""

import contextlib
import gzip
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diffuse_jax.data.dataset import ArrayDataset, Dataset
from diffuse_jax.data.toy import TOYS, Toy
from diffuse_jax.errors import UsageError

_EXAMPLE_NAMES = ("x", "images", "data", "x_train", "train_images", "arr_0")
_LABEL_NAMES = ("y", "labels", "targets", "y_train", "train_labels", "arr_1")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def open_dataset(source: str | os.PathLike[str], labelled: bool = False) -> Dataset:
    """A toy set by name, a .npy or .npz file, or an IDX folder; with its labels if `labelled`."""
    if isinstance(source, str) and source in TOYS:
        return Toy(source, labelled)
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(
            f"The data source {str(source)!r} does not exist. Give a .npy or .npz file, a folder "
            f"of IDX files, or one of {', '.join(TOYS)}."
        )
    with reading(path):
        x, labels = _read_idx_folder(path) if path.is_dir() else read_numpy(path)
    if labelled and labels is None:
        raise UsageError(
            f"{path} has no labels. Add an array named 'labels' to a .npz file, or train with "
            "data.conditional=false."
        )
    dataset = ArrayDataset(x, labels if labelled else None)
    dataset.source = str(path.resolve())
    return dataset


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the many ways in which a file can be damaged into one refusal."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"Cannot read {path}: {error}. Check the path, or save it again."
        ) from error


def read_numpy(path: Path) -> tuple[np.ndarray, Any]:
    """The examples, and the labels or None."""
    if path.suffix.lower() not in (".npy", ".npz"):
        raise UsageError(f"{path} is not a .npy or .npz file. Save the data with numpy.save.")
    content = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(content, np.ndarray):
        return content, None
    with content:
        names = {name.lower(): name for name in content.files}
        labels = next((names[n] for n in _LABEL_NAMES if n in names), None)
        others = [name for name in content.files if name != labels]
        examples = [names[n] for n in _EXAMPLE_NAMES if n in names] or others
        if len(examples) != 1:
            raise UsageError(
                f"{path} holds the arrays {', '.join(content.files)}, and it is not clear which "
                "are the examples. Name them 'x', and any labels 'labels'."
            )
        x, y = content[examples[0]], None if labels is None else content[labels]
    if y is not None and x.ndim == 1 and x.shape == y.shape and y.dtype.kind == "f":
        raise UsageError(
            f"In {path}, {labels} could be labels or a second coordinate. Save points as one "
            "(N, 2) array, with np.column_stack, and labels as integers."
        )
    return x, y


def _read_idx_folder(folder: Path) -> tuple[np.ndarray, Any]:
    """The training split if there is one, or else the only split."""
    # An unpacked file wins over the archive beside it.
    files = {
        path.name.lower().removesuffix(".gz"): path
        for path in sorted(folder.iterdir(), reverse=True)
        if path.is_file() and "idx" in path.name.lower() and not path.name.startswith(".")
    }
    images = [name for name in files if "images" in name]
    images = [name for name in images if "train" in name] or images
    if len(images) != 1:
        found = f"several: {', '.join(sorted(images))}" if images else "none"
        raise UsageError(
            f"{folder} must hold one IDX file of training images, named like "
            f"train-images-idx3-ubyte.gz, but it holds {found}."
        )
    stem = images[0].split("images")[0] + "labels"
    labels = next((path for name, path in files.items() if name.startswith(stem)), None)
    return _read_idx(files[images[0]]), None if labels is None else _read_idx(labels)


def _read_idx(path: Path) -> np.ndarray:
    raw = path.read_bytes()
    if path.suffix.lower() == ".gz":
        raw = gzip.decompress(raw)
    if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _IDX_TYPES:
        raise ValueError(f"{path.name} is not an IDX file")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist()
    values = np.frombuffer(raw, _IDX_TYPES[raw[2]], offset=4 + 4 * raw[3])
    if values.size != np.prod(shape):
        raise ValueError(f"{path.name} declares shape {shape} but holds {values.size} values")
    return values.reshape(shape)
