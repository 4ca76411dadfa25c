"""Models: what the network predicts, exact scores, and wrappers."""

from diffuse_jax.models.model import Model, Units
from diffuse_jax.models.network import Preconditioned
from diffuse_jax.models.predictions import Prediction

__all__ = ["Model", "Preconditioned", "Prediction", "Units"]
