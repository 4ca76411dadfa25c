""".npy and .npz files of any size."""

import shutil
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from diffuse_jax.data import rows
from diffuse_jax.data.cache import cached, write_rows
from diffuse_jax.data.request import Examples, Request, split_in
from diffuse_jax.errors import UsageError, unknown

_EXAMPLE_NAMES = ("x", "images", "data", "x_{}", "{}_images", "arr_0")
_LABEL_NAMES = ("y", "labels", "targets", "y_{}", "{}_labels", "arr_1")


def read_arrays(path: Path, request: Request) -> Examples:
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            return _read_npz(path, request)
        request.choose_split(["train"], path)
        request.refuse_columns(path)
        file.seek(0)
        return Examples(read_npy(file))


def read_npy(file: IO[bytes]) -> Any:
    """The array whose .npy header is at the file's position."""
    npy = np.lib.format
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if not fortran:
        return rows.file_rows(file, shape, dtype)
    offset = file.tell()
    if isinstance(transposed := rows.file_rows(file, shape[::-1], dtype), np.ndarray):
        return transposed.T

    def write(out: IO[bytes]) -> None:
        # Each chunk gets a mapping of its own, whose pages go with it.
        chunks = (np.memmap(file, dtype, "r", offset, shape, "F")[s] for s in rows.spans(shape))
        write_rows(out, shape[0], chunks)

    with cached(("rows", file.name, offset), [Path(file.name)], write) as copy:
        return read_npy(copy)


def _read_npz(path: Path, request: Request) -> Examples:
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        examples, labels = _choose_members(path, list(members), request)
        x = _read_member(path, archive, members[examples])
        y = None if labels is None else np.asarray(_read_member(path, archive, members[labels]))
    floats = y is not None and x.ndim == 1 and x.shape == y.shape and y.dtype.kind == "f"
    if floats and not request.columns:
        raise UsageError(
            f"In {path}, {labels} could be labels or a second coordinate. Save points as one "
            "(N, 2) array, with np.column_stack, and labels as integers."
        )
    return Examples(x, y)


def _choose_members(path: Path, members: list[str], request: Request) -> tuple[str, str | None]:
    if len(request.columns) > 1:
        raise UsageError(f"The examples of {path} are one array. Name one column.")
    for name in (*request.columns, request.label_column):
        if name is not None and name not in members:
            raise unknown("array", name, members)
    splits = {name: split_in(name) or "train" for name in members}
    held = request.columns or [name for name in members if name.lower() not in _LABEL_NAMES]
    found = {splits[name] for name in held} or {"train"}
    split = request.choose_split(found, path)
    # Where all examples are of one split, labels need not name it.
    alone = len(found) == 1 and not request.columns
    names = {n.lower(): n for n in members if splits[n] == split or (alone and not split_in(n))}
    words = (split, "val", "valid") if split == "validation" else (split,)

    def known(patterns: tuple[str, ...]) -> list[str]:
        wanted = dict.fromkeys(pattern.format(word) for pattern in patterns for word in words)
        return [names[name] for name in wanted if name in names]

    labels = request.label_column or next(iter(known(_LABEL_NAMES)), None)
    others = [name for name in names.values() if name != labels]
    examples = request.columns or known(_EXAMPLE_NAMES) or others
    if len(examples) != 1:
        raise UsageError(
            f"{path} holds the arrays {', '.join(members)}, and it is not clear which are the "
            "examples. Name them 'x', and any labels 'labels', or set column."
        )
    return examples[0], labels


def _read_member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Any:
    with archive.open(info) as member:
        if info.file_size <= rows.SMALL_BYTES:
            return np.lib.format.read_array(member, allow_pickle=False)
        if info.compress_type != zipfile.ZIP_STORED:
            key = ("member", path.resolve(), info.filename)
            with cached(key, [path], lambda out: shutil.copyfileobj(member, out)) as file:
                return read_npy(file)
        while member.read(2**20):  # Reading to the end checks the CRC.
            pass
    with path.open("rb") as file:
        file.seek(info.header_offset + 26)  # The lengths of the two fields before the content.
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        return read_npy(file)
