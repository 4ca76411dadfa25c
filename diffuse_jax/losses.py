"""Training objectives. See `diffuse_jax.training.losses`."""

from diffuse_jax.training.losses import *  # noqa: F403
