"""Update rules: pure functions of arrays and noise levels. See `diffuse_jax.sampling.rules`."""

from diffuse_jax.sampling.rules import *  # noqa: F403
from diffuse_jax.sampling.rules import __all__ as __all__
