"""Training objectives. Each is `loss(model, batch, keys)`, with one key per example."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from diffuse_jax.data import Batch
from diffuse_jax.models import Model, Prediction
from diffuse_jax.models.predictions import output_scale, to_output
from diffuse_jax.numerics import draw_normal
from diffuse_jax.processes.base import require_linear

__all__ = ["denoising_error", "denoising_loss", "drop_labels"]

# The draws that an example's key makes.
_NOISE, _TIME, _LABEL, _NETWORK = range(4)


def denoising_error(
    model: Model, x0: jax.Array, t: Any, eps: jax.Array, cond: Any = None, key: Any = None
) -> jax.Array:
    """Each example's mean squared error at x_t = α x_0 + σ ε, over its target's variance.

    For "eps" and "score" that is DDPM's simple loss, the mean of (ε̂ − ε)².
    """
    chex.assert_equal_shape([x0, eps])
    level = require_linear(model.process, "The denoising loss").level(t).like(x0)
    output = model.output(level.alpha * x0 + level.sigma * eps, t, cond, key)
    target = to_output(model.predicts, Prediction(x0, eps), level)
    error = (output - target) / output_scale(model.predicts, level)
    return (error**2).reshape(len(x0), -1).mean(-1)


def denoising_loss(
    model: Model, batch: Batch, keys: jax.Array, label_dropout: float = 0.0
) -> jax.Array:
    """The mean of `denoising_error` at random times and noise."""
    x0 = model.check_batch(batch.x)
    chex.assert_shape(keys, (len(x0),))
    t = model.process.training_time(jax.vmap(jax.random.uniform)(_fold(keys, _TIME)))
    eps = draw_normal(keys, _NOISE, model.shape, x0.dtype)
    cond = batch.cond
    if model.classes is not None and cond is not None:
        cond = drop_labels(cond, _fold(keys, _LABEL), label_dropout)
    return denoising_error(model, x0, t, eps, cond, _fold(keys, _NETWORK)).mean()


def drop_labels(labels: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    """Each label becomes −1, "no label", with probability `rate`."""
    return jnp.where(jax.vmap(jax.random.uniform)(keys) < rate, -1, labels.astype(jnp.int32))


def _fold(keys: jax.Array, draw: int) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, draw)
