"""The parts of a UNet, and the `Design` that they are built from."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
from flax import nnx

from diffuse_jax.errors import UsageError
from diffuse_jax.nn.conv import Conv
from diffuse_jax.nn.embedding import Sinusoids
from diffuse_jax.nn.layers import ACTIVATIONS, Dense, GroupNorm, affine, dropout, fence, widen


@dataclass(frozen=True, kw_only=True)
class Design:
    """Every choice in a UNet. Levels count from 0, at full resolution."""

    shape: tuple[int, ...]
    out_channels: int
    classes: int | None
    channels: tuple[int, ...]
    blocks: int
    attention_down: tuple[int, ...]
    attention_up: tuple[int, ...]
    groups: int
    head_dim: int | None
    activation: str
    scale_shift: bool
    sinusoids: Sinusoids
    embedding_dim: int
    middle_attention: bool
    middle_attention_groups: int | None  # None: no normalisation there
    dropout: float = 0.0
    # Only imported networks change the rest.
    unlabelled: bool = True
    centre_input: bool = False
    norm_eps: float = 1e-5
    middle: bool = True
    middle_divisor: float = 1.0
    down_padding: tuple[int, int] = (1, 1)
    residual_down: tuple[int, ...] = ()  # levels that resample in a residual block
    residual_up: tuple[int, ...] = ()


def double(x: jax.Array) -> jax.Array:
    """Nearest-neighbour upsampling."""
    return x.repeat(2, axis=1).repeat(2, axis=2)


def halve(x: jax.Array) -> jax.Array:
    """The mean of each 2×2 patch."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).mean((2, 4))


class Residual(nnx.Module):
    """Two convolutions beside a shortcut, with the context mixed in between them."""

    def __init__(
        self, design: Design, inputs: int, outputs: int, *, resize: str = "", rngs: nnx.Rngs
    ) -> None:
        self.design, self.resize = design, resize
        self.norm1 = GroupNorm(inputs, design.groups, design.norm_eps)
        self.conv1 = Conv(inputs, outputs, rngs=rngs)
        self.context = Dense(design.embedding_dim, outputs * (1 + design.scale_shift), rngs=rngs)
        self.norm2 = GroupNorm(outputs, design.groups, design.norm_eps)
        self.conv2 = Conv(outputs, outputs, gain=0, rngs=rngs)
        self.shortcut = Dense(inputs, outputs, rngs=rngs) if inputs != outputs else None

    def __call__(
        self, x: jax.Array, context: jax.Array, key: jax.Array | None = None, number: int = 0
    ) -> jax.Array:
        activate = ACTIVATIONS[self.design.activation]
        h = activate(self.norm1(x))
        if self.resize:
            x, h = map({"up": double, "down": halve}[self.resize], (x, h))
        h = self.conv1(h)
        context = self.context(context)[:, None, None]
        if self.design.scale_shift:
            scale, shift = jnp.split(context, 2, axis=-1)
            h = self.norm2(h) * (1 + scale) + shift
        else:
            h = self.norm2(h + context)
        h = self.conv2(dropout(activate(h), self.design.dropout, key, number))
        return h + (x if self.shortcut is None else self.shortcut(x))


class Attention(nnx.Module):
    """Self-attention over all pixels, beside a shortcut."""

    def __init__(self, design: Design, channels: int, groups: int | None, rngs: nnx.Rngs) -> None:
        self.head_dim = design.head_dim or channels
        if channels % self.head_dim:
            raise UsageError(
                f"Attention heads of {self.head_dim} channels do not fit a level of {channels}. "
                "Choose a divisor of it as head_dim (attention_head_dim in diffusers)."
            )
        self.norm = GroupNorm(channels, groups, design.norm_eps) if groups else None
        self.query = Dense(channels, channels, rngs=rngs)
        self.key = Dense(channels, channels, rngs=rngs)
        self.value = Dense(channels, channels, rngs=rngs)
        self.out = Dense(channels, channels, gain=0, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        chex.assert_rank(x, 4)
        batch, height, width, channels = x.shape
        h = (x if self.norm is None else self.norm(x)).reshape(batch, height * width, channels)
        folds = self.head_dim == channels and height * width >= channels
        return x + (self._folded(h) if folds else self._heads(h)).reshape(x.shape)

    def _heads(self, h: jax.Array) -> jax.Array:
        shape = (*h.shape[:2], h.shape[2] // self.head_dim, self.head_dim)
        q, k, v = (f(h).reshape(shape).swapaxes(1, 2) for f in (self.query, self.key, self.value))
        return self.out(_attend(q, k, v).swapaxes(1, 2).reshape(h.shape))

    def _folded(self, h: jax.Array) -> jax.Array:
        """One head with two projections of the pixels, not four: multiply the weights first."""
        # The softmax cancels the key's bias, and passes the value's through unchanged.
        key, out = self.key.kernel[...].T, self.out.kernel[...]
        q = affine(h, self.query.kernel[...] @ key, self.query.bias[...] @ key)
        return affine(
            _attend(q, h, h), self.value.kernel[...] @ out, self.out(self.value.bias[...])
        )


def _attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    logits = widen(fence(q @ k.mT)) * q.shape[-1] ** -0.5
    return fence(jax.nn.softmax(logits).astype(v.dtype) @ v)
