"""One vector for each example, from its noise label and its class."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from diffuse_jax.errors import UsageError
from diffuse_jax.nn.layers import Dense, silu, weights, widen


@dataclass(frozen=True)
class Sinusoids:
    """sin(ω_i t) and cos(ω_i t), with ω_i = 10000^(−i / (size // 2 − shift))."""

    size: int
    shift: float = 0
    cos_first: bool = False

    def __call__(self, t: jax.Array) -> jax.Array:
        half = self.size // 2
        frequencies = 1e4 ** (-np.arange(half) / (half - self.shift))
        angles = widen(t)[:, None] * frequencies.astype(np.float32)
        waves = [jnp.sin(angles), jnp.cos(angles)][:: -1 if self.cos_first else 1]
        return jnp.pad(jnp.concatenate(waves, axis=-1), ((0, 0), (0, self.size % 2)))


class Embedding(nnx.Module):
    """Two layers on the sinusoids of t, plus the class's row of a table.

    With `unlabelled`, the table starts with an extra row, for the label −1.
    """

    def __init__(
        self,
        sinusoids: Sinusoids,
        width: int,
        classes: int | None,
        *,
        unlabelled: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.sinusoids, self.classes, self.unlabelled = sinusoids, classes, unlabelled
        self.time1 = Dense(sinusoids.size, width, rngs=rngs)
        self.time2 = Dense(width, width, rngs=rngs)
        if classes is not None:
            self.labels = nnx.Param(weights(rngs, (classes + unlabelled, width), 0.5))

    def __call__(self, t: jax.Array, cond: jax.Array | None) -> jax.Array:
        time = self.time2(silu(self.time1(self.sinusoids(t))))
        if self.classes is not None:
            return time + self._rows(cond)
        if cond is not None:
            raise UsageError("This network has no classes. Leave cond out, or build it with some.")
        return time

    def _rows(self, cond: jax.Array | None) -> jax.Array:
        table = self.labels[...]
        if cond is None and self.unlabelled:
            return table[0]
        if cond is None or not jnp.issubdtype(cond.dtype, jnp.integer):
            raise UsageError(
                f"This network needs cond: integer labels below {self.classes}, "
                f"got {cond if cond is None else cond.dtype}."
            )
        # A product, unlike a gather, follows any sharding of the batch.
        chosen = cond.astype(jnp.int32)[:, None] + int(self.unlabelled) == jnp.arange(len(table))
        rows = jnp.matmul(chosen.astype(table.dtype), table, precision="highest")
        # Traced labels cannot be refused. One out of range gives NaN, never another class.
        return jnp.where(chosen.any(-1, keepdims=True), rows, jnp.nan)
