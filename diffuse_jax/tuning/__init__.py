"""`dj.tune`: a sampler's grid and weights, fitted to one model's own converged trajectories."""

from diffuse_jax.tuning.search import tune

__all__ = ["tune"]
