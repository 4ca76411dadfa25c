"""Wrappers that steer or constrain a frozen model."""

from diffuse_jax.models.wrappers import clip, wrap

__all__ = ["clip", "wrap"]
