"""From `TrainSettings` to an optimiser and a loss."""

import functools
from typing import Any

import jax
import optax

from diffuse_jax.data import Batch
from diffuse_jax.errors import UsageError
from diffuse_jax.models import Model
from diffuse_jax.processes import LinearProcess
from diffuse_jax.training import losses
from diffuse_jax.training.settings import TrainSettings
from diffuse_jax.training.step import Loss

_FINAL_SHARE = 0.05


def schedule(settings: TrainSettings) -> optax.Schedule:
    """The learning rate: a linear rise, and then a decay if there are `decay_steps`."""
    peak, warmup, end = settings.learning_rate, settings.warmup_steps, settings.decay_steps
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    if end is None:
        return rise
    falls = {
        "cosine": optax.cosine_decay_schedule(peak, end - warmup, _FINAL_SHARE),
        "linear": optax.linear_schedule(peak, _FINAL_SHARE * peak, end - warmup),
        "inverse-sqrt": lambda k: peak * jax.numpy.maximum((k + warmup) / end, 1) ** -0.5,
    }
    return optax.join_schedules([rise, falls[settings.decay]], [warmup])


def make_optimizer(settings: TrainSettings) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity(),
        optax.adamw(schedule(settings), *settings.betas, weight_decay=settings.weight_decay),
    )


def make_loss(model: Model, settings: TrainSettings, own: Loss | None = None) -> Loss:
    """The objective of the settings, or the user's `own`, on examples that may be mirrored."""
    loss = own or functools.partial(losses.sliced_score_loss, label_dropout=settings.label_dropout)
    if own is None and isinstance(model.process, LinearProcess):
        log_normal = losses.LogNormal(settings.log_noise_mean, settings.log_noise_std)
        loss = functools.partial(
            losses.denoising_loss,
            label_dropout=settings.label_dropout,
            times=log_normal if settings.times == "log-normal" else None,
            weighting=settings.weighting,
            variance_weight=settings.variance_weight,
            gamma=settings.min_snr_gamma,
            sigma_data=getattr(model.apply, "sigma_data", None) or 1.0,
        )
    elif (settings.weighting, settings.times) != ("target", "uniform"):
        raise UsageError(
            "train.weighting and train.times belong to the denoising loss, which is not used with "
            f"{'your own loss' if own else 'a drift that is not linear'}. Leave them out."
        )
    if not settings.flip:
        return loss
    if len(model.shape) not in (2, 3):
        raise UsageError(f"train.flip mirrors images, and the examples have shape {model.shape}.")

    def mirrored(model: Model, batch: Batch, keys: jax.Array, **extra: Any) -> jax.Array:
        return loss(model, batch._replace(x=losses.flip(batch.x, keys)), keys, **extra)

    return mirrored
