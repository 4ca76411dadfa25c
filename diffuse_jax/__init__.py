"""Diffusion models in JAX: one process, one model, and samplers that differ in their weights.

Names load on first use, so that the command line can answer before JAX is imported.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
