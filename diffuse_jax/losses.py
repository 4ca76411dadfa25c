"""Training objectives. See `diffuse_jax.training.losses`."""

from diffuse_jax.training.losses import *  # noqa: F403
from diffuse_jax.training.losses import __all__ as __all__
