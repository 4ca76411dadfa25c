"""Distances between sets of samples."""

from diffuse_jax.analysis.distances import rms_error, sliced_wasserstein

__all__ = ["rms_error", "sliced_wasserstein"]
