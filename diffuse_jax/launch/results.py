"""The output folder of `sample` and `invert`."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from diffuse_jax.errors import UsageError
from diffuse_jax.launch import common
from diffuse_jax.models import Model
from diffuse_jax.storage.files import read_json, replacing, write_text
from diffuse_jax.storage.run import differences

_NOT_SETTINGS = (
    "command",
    "model",
    "modules",
    "overrides",
    "out",
    "overwrite",
    "batch_size",
    "decoder",
)


class Results:
    """Results can cost hours, so only those with the same settings are replaced unasked."""

    def __init__(self, args: argparse.Namespace, model: Model, name: str) -> None:
        self.folder: Path = args.out or common.new_folder("samples", args.model)
        self.file = self.folder / f"{name}.npz"
        self.record = self.folder / f"{name}.json"
        given = {key: value for key, value in vars(args).items() if key not in _NOT_SETTINGS}
        self.settings = {"weights": fingerprint(model)} | {
            key: _digest(value.read_bytes()) if isinstance(value, Path) else value
            for key, value in given.items()
        }
        if self.file.exists() and not args.overwrite:
            old = read_json(self.record) if self.record.exists() else {}
            if changes := differences(old, self.settings):
                raise UsageError(
                    f"{self.file} was made with other settings ({'; '.join(changes)}). Choose "
                    "another --out, or add --overwrite."
                )
        self.folder.mkdir(parents=True, exist_ok=True)

    def save(self, *arrays: Any, **named: Any) -> None:
        with replacing(self.file) as file:
            np.savez(file, *arrays, **named)
        write_text(self.record, json.dumps(self.settings, indent=1) + "\n")


def fingerprint(model: Model) -> str:
    """Tells a run from the same run trained further. A few values of each array are enough."""
    while model.inner is not None:
        model = model.inner
    return _digest(
        b"".join(np.asarray(leaf).ravel()[:64].tobytes() for leaf in jax.tree.leaves(model))
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
