"""Flax NNX networks, called as `net(x, t, cond=None, *, key=None)`, and their pure form."""

from diffuse_jax.nn import diffusers, dinov2
from diffuse_jax.nn.dit import DiT
from diffuse_jax.nn.mlp import MLP
from diffuse_jax.nn.pure import Apply, split
from diffuse_jax.nn.unet import UNet

__all__ = ["MLP", "Apply", "DiT", "UNet", "diffusers", "dinov2", "split"]
