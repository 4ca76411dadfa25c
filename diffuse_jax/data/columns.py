"""Finds the examples and labels among the columns of an Arrow table, and converts them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diffuse_jax.data.images import Picture
from diffuse_jax.data.request import Request
from diffuse_jax.errors import UsageError, unknown

_EXAMPLE_NAMES = ("image", "img", "images", "x", "data")
_LABEL_NAMES = ("label", "labels", "fine_label", "class", "target", "targets", "y")


def choose(schema: Any, request: Request, where: object) -> tuple[list[str], str | None]:
    """The columns of the examples, and that of the labels if there is one."""
    for name in (*request.columns, request.label_column):
        if name is not None and name not in schema.names:
            raise unknown("column", name, schema.names)
    free = {name.lower(): name for name in schema.names if name not in request.columns}
    label = request.label_column or next((free[n] for n in _LABEL_NAMES if n in free), None)
    types = {field.name: _stored(field.type) for field in schema}
    nested = [n for n, t in types.items() if n != label and (holds_images(t) or _is_list(t))]
    known = [name for name in nested if name.lower() in _EXAMPLE_NAMES]
    found = known or nested or schema.names
    if not request.columns and len(found) != 1:
        raise UsageError(
            f"{where} has the columns {', '.join(schema.names)}, and it is not clear which are "
            "the examples. Set column to one of them, or to a list of columns of numbers."
        )
    return list(request.columns or found), label


def holds_images(kind: Any) -> bool:
    """Encoded files, bare or in Hugging Face's {bytes, path}."""
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def pictures(column: Any, path: Path, first: int) -> Iterator[Picture]:
    for row, value in enumerate(column.to_pylist(), first):
        if isinstance(value, dict):
            value = value["bytes"] or path.parent / (value.get("path") or "")
        yield Picture(f"row {row} of {path}", value)


def numbers(batch: Any, where: str, like: np.ndarray | None) -> np.ndarray:
    """The batch as one array, whose rows must be like those before it."""
    arrays = [_array(batch.column(name), f"{name} in {where}") for name in batch.schema.names]
    if len({array.shape for array in arrays}) > 1:
        raise UsageError(f"The columns in {where} differ in shape. Choose columns of one shape.")
    x = np.stack(arrays, axis=-1) if len(arrays) > 1 else arrays[0]
    if like is not None and (x.shape[1:], x.dtype) != (like.shape[1:], like.dtype):
        raise UsageError(
            f"The examples in {where} are {x.dtype} of shape {x.shape[1:]}, and earlier ones "
            f"{like.dtype} of shape {like.shape[1:]}. Convert, pad or crop them to be alike."
        )
    return x


def labels(chunks: list[Any], schema: Any, name: str) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """The numbers, and the names that are Hugging Face's record or the column's own text."""
    values = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
    if isinstance(values[0], str):
        names, values = np.unique(values, return_inverse=True)
        return values, tuple(names)
    record = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = (record.get("info", {}).get("features") or {}).get(name)
    return values, tuple(feature["names"]) if feature and "names" in feature else None


def refuse_gaps(batch: Any, path: Path, first: int) -> None:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if column.null_count:
            row = first + column.is_null().to_pylist().index(True)
            raise UsageError(f"Row {row} of {path} has no {name}. Remove or fill it.")


def _array(column: Any, what: str) -> np.ndarray:
    import pyarrow.compute as pc

    if hasattr(column, "to_numpy_ndarray"):  # Arrow's own tensors.
        return column.to_numpy_ndarray()
    column, shape = getattr(column, "storage", column), [len(column)]
    while _is_list(column.type):
        lengths = pc.list_value_length(column).unique().to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            raise UsageError(
                f"The lists of {what} are empty or differ in length. Pad or crop them."
            )
        column, shape = column.flatten(), [*shape, lengths[0]]
    x = column.to_numpy(zero_copy_only=False)
    if x.dtype.kind not in "biuf":
        raise UsageError(f"The column {what} holds {column.type}. Choose images or numbers.")
    return x.reshape(shape)


def _stored(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
