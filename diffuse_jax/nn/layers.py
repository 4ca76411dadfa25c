"""Small layers. They hold arrays and plain values only, so equal options compare equal."""

import math
from collections.abc import Callable
from functools import partial

import chex
import jax
import jax.numpy as jnp
from flax import nnx

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
}


def weights(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> jax.Array:
    """Uniform weights with mean zero and the given standard deviation."""
    if std == 0:
        return jnp.zeros(shape, jnp.float32)
    limit = math.sqrt(3) * std
    return jax.random.uniform(rngs.params(), shape, jnp.float32, -limit, limit)


def widen(x: jax.Array) -> jax.Array:
    """`x` in float32 at least."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def dropout(x: jax.Array, rate: float, key: jax.Array | None, layer: int) -> jax.Array:
    """Dropout whose mask for an example depends on its key and the layer's number alone."""
    if key is None or rate == 0:
        return x

    def mask(key: jax.Array) -> jax.Array:
        return jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(mask)(key), x / (1 - rate), 0)


class Dense(nnx.Module):
    """An affine map of the last axis. At first it scales its input's size by `gain`."""

    def __init__(self, inputs: int, outputs: int, *, gain: float = 1, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(weights(rngs, (inputs, outputs), gain / math.sqrt(inputs)))
        self.bias = nnx.Param(weights(rngs, (outputs,), 0))

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel[...]
        return x.astype(kernel.dtype) @ kernel + self.bias[...]


class GroupNorm(nnx.Module):
    """Mean 0 and variance 1 in each group of channels of each image, then a scale and a bias."""

    def __init__(self, channels: int, groups: int, eps: float) -> None:
        self.groups, self.eps = groups, eps
        self.scale = nnx.Param(jnp.ones(channels, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        chex.assert_rank(x, 4)
        return _group_norm(x, self.scale[...], self.bias[...], self.groups, self.eps)


@partial(jax.jit, static_argnums=(3, 4))
def _group_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, groups: int, eps: float
) -> jax.Array:
    batch, *_, channels = x.shape

    def group_mean(values: jax.Array) -> jax.Array:
        # Pixels first: that sum runs along whole rows of channels, which vectorises.
        means = values.mean((1, 2)).reshape(batch, groups, channels // groups).mean(-1)
        return jnp.repeat(means, channels // groups, axis=-1)[:, None, None]

    centred = widen(x) - group_mean(widen(x))
    return (centred * (jax.lax.rsqrt(group_mean(centred**2) + eps) * scale) + bias).astype(x.dtype)
