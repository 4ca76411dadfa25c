"""Models with no approximation error."""

from diffuse_jax.models.exact import Mixture, gaussian_mixture

__all__ = ["Mixture", "gaussian_mixture"]
