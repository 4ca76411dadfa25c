"""Models: what the network predicts, exact scores, and wrappers."""

from diffuse_jax.models.model import DECODERS, Model, Units
from diffuse_jax.models.network import Preconditioned
from diffuse_jax.models.predictions import Prediction
from diffuse_jax.models.wrappers import convert

__all__ = ["DECODERS", "Model", "Preconditioned", "Prediction", "Units", "convert"]
