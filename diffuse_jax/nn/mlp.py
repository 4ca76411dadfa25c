"""A residual multilayer perceptron, for points and other small examples."""

import math
from collections.abc import Sequence

import jax
from flax import nnx

from diffuse_jax.errors import check_count
from diffuse_jax.nn import checks
from diffuse_jax.nn.embedding import Embedding, Sinusoids
from diffuse_jax.nn.layers import ACTIVATIONS, Dense, dropout, widen


class MLP(nnx.Module):
    """`depth` residual layers of `width` units on the flattened example."""

    def __init__(
        self,
        shape: Sequence[int],
        *,
        classes: int | None = None,
        width: int = 128,
        depth: int = 3,
        dropout: float = 0.0,
        activation: str = "silu",
        out_channels: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.shape = checks.check_counts("shape", shape)
        self.classes = checks.check_optional_count("classes", classes)
        self.dropout = checks.check_dropout(dropout)
        self.activation = checks.check_choice("activation", activation, ACTIVATIONS)
        width, depth = check_count("width", width), check_count("depth", depth)
        size = math.prod(self.shape)
        last = checks.check_optional_count("out_channels", out_channels)
        self.out_shape = (*self.shape[:-1], last) if last else self.shape
        self.embedding = Embedding(Sinusoids(32), width, self.classes, rngs=rngs)
        self.stem = Dense(size, width, gain=2, rngs=rngs)
        self.layers = nnx.List([Dense(width, width, rngs=rngs) for _ in range(depth)])
        self.head = Dense(width, math.prod(self.out_shape), gain=0, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        t: jax.Array,
        cond: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> jax.Array:
        checks.check_batch(self.shape, x, t=t, cond=cond, key=key)
        activate = ACTIVATIONS[self.activation]
        context = self.embedding(t, cond)
        h = self.stem(x.reshape(len(x), math.prod(self.shape)))
        for number, layer in enumerate(self.layers):
            h += layer(dropout(activate(h + context), self.dropout, key, number))
        return widen(self.head(activate(h))).reshape(len(x), *self.out_shape)
