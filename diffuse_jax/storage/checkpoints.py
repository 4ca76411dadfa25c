"""Orbax checkpoints. Each is a few named items, and each item a flat table of arrays.

Arrays are stored by their path, so a checkpoint depends on no class and on no device layout.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint.checkpoint_managers import preservation_policy as policy

from diffuse_jax.errors import RunError, UsageError


class Writer(contextlib.AbstractContextManager["Writer"]):
    """Saves in the background. A failed save is raised by the next one, or on leaving."""

    def __init__(self, folder: Path, keep: int | None, saved: Sequence[int]) -> None:
        # A kill can leave one too many. More than that were kept on purpose, and stay.
        earlier = saved if keep is not None and len(saved) > keep + 1 else []
        kept = policy.AnyPreservationPolicy([policy.LatestN(keep), policy.CustomSteps(earlier)])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=kept, cleanup_tmp_directories=True
        )
        self.folder, self.manager = folder, ocp.CheckpointManager(folder, options=options)

    def save(self, step: int, items: Mapping[str, Any]) -> None:
        tables = {name: ocp.args.StandardSave(_table(tree)) for name, tree in items.items()}
        with self._reporting():
            self.manager.save(step, args=ocp.args.Composite(**tables), force=True)

    def __exit__(self, *exception: object) -> None:
        with self._reporting():
            self.manager.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types for one full disk.
            raise RunError(
                f"Saving a checkpoint in {self.folder} failed: {error}\nEarlier checkpoints are "
                "unharmed. Free some space or mend the cause, and run the same command again."
            ) from error


def restore(
    folder: Path, step: int, like: Mapping[str, Any], sharding: Any = None
) -> dict[str, Any]:
    """The items named in `like`, with its structure, shapes, types and, by default, sharding."""
    items = {}
    for name, tree in like.items():
        wanted = {
            path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding or leaf.sharding)
            for path, leaf in _table(tree).items()
        }
        try:
            with ocp.StandardCheckpointer() as reader:
                table = reader.restore(folder / str(step) / name, wanted)
        except Exception as error:
            raise UsageError(
                f"Cannot read {name} from {folder / str(step)}: {str(error)[:400]}\nIf that "
                "checkpoint is damaged, move it out of the folder to use the one before it."
            ) from error
        items[name] = jax.tree.unflatten(jax.tree.structure(tree), [table[path] for path in wanted])
    return items


def ema_item(rate: float | str) -> str:
    return f"ema-{rate}"


def _table(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
