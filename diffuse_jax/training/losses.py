"""Training objectives. Each is `loss(model, batch, keys)`, with one key per example."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from diffuse_jax.data import Batch
from diffuse_jax.errors import UsageError
from diffuse_jax.models import Model, Prediction
from diffuse_jax.models.predictions import from_output, output_scale, to_output
from diffuse_jax.numerics import draw_normal, per_example
from diffuse_jax.processes import SDE
from diffuse_jax.processes.base import require_linear
from diffuse_jax.processes.grids import check_times
from diffuse_jax.sampling.forward import simulate

__all__ = ["denoising_error", "denoising_loss", "drop_labels", "sliced_score_loss"]

# The draws that an example's key makes.
_NOISE, _TIME, _LABEL, _NETWORK, _SIGNS = range(5)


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
    model: Model,
    batch: Batch,
    keys: jax.Array,
    label_dropout: float = 0.0,
    *,
    times: Any = None,
    weights: Any = None,
) -> jax.Array:
    """The mean of `denoising_error` at random times and noise.

    Args:
        times: A sampler's grid, to train only on the times at which its steps start.
        weights: Weights on the mean of (ε̂ − ε)², whatever the model predicts: a function of the
            level, or one number for each step of `times`, such as `dj.analysis.ddim_weights`.
    """
    x0, t, cond = _draw(model, batch, keys, label_dropout)
    if times is not None:
        starts = jnp.asarray(check_times(model.process, times)[:-1], x0.dtype)
        step = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(starts)))(_fold(keys, _TIME))
        t = starts[step]
    eps = draw_normal(keys, _NOISE, model.shape, x0.dtype)
    error = denoising_error(model, x0, t, eps, cond, _fold(keys, _NETWORK))
    if weights is None:
        return error.mean()
    if not callable(weights) and (times is None or jnp.shape(weights) != starts.shape):
        raise UsageError("weights must be a function, or hold one number for each step of times.")
    level = require_linear(model.process, "A weighted loss").level(t)
    # The ε̂ that one unit of error in the output gives, at x = 0.
    to_eps = from_output(model.predicts, output_scale(model.predicts, level), 0.0, level).eps
    weights = weights(level) if callable(weights) else jnp.asarray(weights, x0.dtype)[step]
    return (weights * to_eps**2 * error).mean()


def sliced_score_loss(
    model: Model, batch: Batch, keys: jax.Array, label_dropout: float = 0.0
) -> jax.Array:
    """Sliced score matching, for an `SDE` with no closed-form kernel.

    It simulates x_t and takes the mean of λ(t)(s² + 2 v·(∂s/∂x)v) for random signs v. That is the
    squared error of the score s, weighted by λ = `process.spread`², less a constant.
    """
    process = model.process
    if not isinstance(process, SDE):
        raise UsageError(f"{process!r} has a Gaussian kernel. Use denoising_loss, which is exact.")
    x0, t, cond = _draw(model, batch, keys, label_dropout)
    x = simulate(process, x0, t, _fold(keys, _NOISE))
    signs = jax.vmap(lambda k: jax.random.rademacher(k, model.shape, x.dtype))(_fold(keys, _SIGNS))
    score, change = jax.jvp(
        lambda x: model.output(x, t, cond, _fold(keys, _NETWORK)), (x,), (signs,)
    )
    return (per_example(process.spread(t), x) ** 2 * (score**2 + 2 * signs * change)).mean()


def _draw(model: Model, batch: Batch, keys: jax.Array, label_dropout: float) -> Any:
    """The examples, a time for each, and their labels with some dropped."""
    x0, cond = model.check_batch(batch.x), batch.cond
    chex.assert_shape(keys, (len(x0),))
    if model.classes is not None and cond is not None:
        cond = drop_labels(cond, _fold(keys, _LABEL), label_dropout)
    return x0, model.process.training_time(jax.vmap(jax.random.uniform)(_fold(keys, _TIME))), cond


def drop_labels(labels: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    """Each label becomes −1, "no label", with probability `rate`."""
    return jnp.where(jax.vmap(jax.random.uniform)(keys) < rate, -1, labels.astype(jnp.int32))


def _fold(keys: jax.Array, draw: int) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, draw)
