"""What is kept on disk: run folders, checkpoints and imported weights."""

from diffuse_jax.storage.run import RunFolder
from diffuse_jax.storage.spec import NETWORKS, ModelSpec

__all__ = ["NETWORKS", "ModelSpec", "RunFolder"]
