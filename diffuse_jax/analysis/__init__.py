"""Measurements of models and samplers."""

from diffuse_jax.analysis.comparison import Comparison, compare
from diffuse_jax.analysis.sampler_check import SamplerCheck, check_sampler

__all__ = ["Comparison", "SamplerCheck", "check_sampler", "compare"]
