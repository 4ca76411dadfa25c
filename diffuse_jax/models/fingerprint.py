"""Short names for a model's weights, by which files tell which model they were made with."""

import functools
from typing import Any

import jax
import numpy as np

from diffuse_jax.files import digest
from diffuse_jax.models.model import Model
from diffuse_jax.numerics import on_host
from diffuse_jax.processes import Process


def weights_fingerprint(model: Model, dtype: Any = None) -> str:
    """Tells a run from the same run trained further. A few values of each array are enough."""
    while model.inner is not None:
        model = model.inner
    values = _some_values(model.weights)
    return digest(b"".join(leaf.astype(dtype or leaf.dtype).tobytes() for leaf in values))


def fingerprint(model: Model) -> str:
    """Of the weights, the process, the shape, the prediction type and each wrapper's settings.

    It is the same in every precision.
    """
    parts: list[Any] = [
        weights_fingerprint(model, jax.numpy.bfloat16),
        model.shape,
        coefficients(model.process, model.shape),
    ]
    parts.append([f"{t:.6g}" for t in (model.process.t_min, model.process.t_max)])
    while model.inner is not None:
        settings = model.params[1:]
        functions = [leaf for leaf in jax.tree.leaves(settings) if callable(leaf)]
        parts.append([getattr(function, "__name__", None) for function in functions])
        parts.append([leaf.astype(np.float32).tolist() for leaf in _some_values(model.weights[1:])])
        model = model.inner
    return digest(repr([*parts, model.predicts]).encode())


@functools.lru_cache(maxsize=64)
def coefficients(process: Process, shape: tuple[int, ...]) -> tuple[str, ...]:
    """g and f at three times, which tell one process from another."""
    with on_host():
        t = np.array([0.1, 0.4, 0.9]) * process.t_max
        drift = process.drift(np.full((3, *shape), 0.7), t).reshape(3, -1)[:, 0]
        return tuple(f"{value:.6g}" for value in (*process.diffusion(t), *drift))


def _some_values(tree: Any) -> list[np.ndarray]:
    """What `prepare` puts in a field named `transformed` follows from the rest, and is left out."""
    return [
        np.asarray(leaf).ravel()[:64]
        for path, leaf in jax.tree.leaves_with_path(tree)
        if not (path and getattr(path[-1], "name", None) == "transformed")
    ]
