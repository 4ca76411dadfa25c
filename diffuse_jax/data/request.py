"""What every reader is asked, what it answers, and how it refuses."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from diffuse_jax.errors import UsageError

_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}


class MissingSplit(UsageError):
    """The source is there, but not the split that was asked for."""


class MissingLabels(UsageError):
    """Labels were asked for, and the source has none."""


@dataclasses.dataclass(frozen=True)
class Request:
    """The checked arguments of `open_dataset`."""

    labelled: bool = False
    size: tuple[int, int] | None = None
    channels: int | None = None
    split: str | None = None
    columns: tuple[str, ...] = ()
    label_column: str | None = None

    def choose_split(self, found: Collection[str], where: object) -> str:
        """The split that was asked for, or else the training split, or else the only one."""
        if self.split is None and len(found) == 1:
            return next(iter(found))
        wanted = self.split or "train"
        same = [
            name for name in found if (split_name(name) or name) == (split_name(wanted) or wanted)
        ]
        if not same:
            raise MissingSplit(
                f"{where} has no split {wanted!r}. Set split to one of: {', '.join(sorted(found))}."
            )
        return wanted if wanted in same else same[0]

    def refuse_columns(self, where: object) -> None:
        if self.columns or self.label_column:
            raise UsageError(f"{where} has no columns. Leave out column and label_column.")


class Examples(NamedTuple):
    """An array or `Rows`, with whatever labels the source has."""

    x: Any
    labels: Any = None
    class_names: tuple[str, ...] | None = None


def split_name(name: str) -> str | None:
    """The split that this is a name of, if any."""
    return _SPLITS.get(name.lower())


def split_in(path: str) -> str | None:
    """The split named by the last word of a path that names one."""
    words = re.findall(r"t10k|[a-z]+", path.lower())
    return next(filter(None, map(split_name, reversed(words))), None)
