"""Losses, the pure training step, and the loop around it."""

import lazy_loader

# Lazy, so that a config can be checked against `TrainSettings` before JAX is imported.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
