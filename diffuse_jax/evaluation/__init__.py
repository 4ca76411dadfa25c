"""Scores for samples and models: features, distances between sets of them, and bits per value."""

from diffuse_jax.evaluation.features import FEATURES, Features, get_features
from diffuse_jax.evaluation.reference import METRICS, Reference

__all__ = ["FEATURES", "METRICS", "Features", "Reference", "get_features"]
