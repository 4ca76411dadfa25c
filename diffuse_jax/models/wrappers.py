"""Models made from other models. They change the prediction, so every sampler takes them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from diffuse_jax.errors import UsageError
from diffuse_jax.models.model import Model
from diffuse_jax.numerics import is_traced


def wrap(model: Model, function: Callable[..., jax.Array], settings: Any, predicts: str) -> Model:
    """The model whose output is `function(model, settings, x, t, cond)`.

    `settings` is a pytree of arrays, so new values compile nothing.
    """
    return model.replace(apply=_Wrapper(function), params=(model, settings), predicts=predicts)


@dataclasses.dataclass(frozen=True)
class _Wrapper:
    function: Callable[..., jax.Array]

    def __call__(self, params: Any, x: jax.Array, t: jax.Array, cond: Any) -> jax.Array:
        return self.function(*params, x, t, cond)

    def prepare(self, params: Any) -> Any:
        model, settings = params
        return model.prepared(), settings


def clip(model: Model, low: Any = -1.0, high: Any = 1.0) -> Model:
    """Clip x̂_0 to [low, high]. ε̂ follows from it, so α x̂_0 + σ ε̂ is still x."""
    if not is_traced((low, high)) and not jnp.all(jnp.less(low, high)):
        raise UsageError(f"Clipping needs low < high, got {low} and {high}.")
    return wrap(model, _clipped, (low, high), "x0")


def _clipped(model: Model, bounds: Any, x: jax.Array, t: jax.Array, cond: Any) -> jax.Array:
    return jnp.clip(model.x0(x, t, cond), *bounds)
