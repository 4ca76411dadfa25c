"""The parts of a UNet, and the `Design` that they are built from."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
from flax import nnx

from diffuse_jax.errors import UsageError
from diffuse_jax.nn.attention import SelfAttention
from diffuse_jax.nn.conv import Conv
from diffuse_jax.nn.embedding import Sinusoids
from diffuse_jax.nn.layers import ACTIVATIONS, Dense, GroupNorm, dropout


@dataclass(frozen=True, kw_only=True)
class Design:
    """Every choice in a UNet. Levels count from 0, at full resolution."""

    shape: tuple[int, ...]
    out_channels: int
    classes: int | None
    stem_channels: int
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
    remat: bool = False
    # DDPM++ and imported networks change these.
    norm_eps: float = 1e-5
    divisor: float = 1.0  # of each block's output, outside the middle
    middle_divisor: float = 1.0
    residual_down: tuple[int, ...] = ()  # levels that resample in a residual block
    residual_up: tuple[int, ...] = ()
    biggan: bool = False  # those blocks also have dropout, and a projection in the shortcut
    attend_once_up: bool = False  # on the way up, only after a level's last block
    # Only imported networks change the rest.
    unlabelled: bool = True
    centre_input: bool = False
    middle: bool = True
    down_padding: tuple[int, int] = (1, 1)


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
        projects = inputs != outputs or (resize and design.biggan)
        self.shortcut = Dense(inputs, outputs, rngs=rngs) if projects else None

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


class Attention(SelfAttention):
    """Self-attention over all pixels, beside a shortcut."""

    def __init__(self, design: Design, channels: int, groups: int | None, rngs: nnx.Rngs) -> None:
        head_dim = design.head_dim or channels
        if channels % head_dim:
            raise UsageError(
                f"Attention heads of {head_dim} channels do not fit a level of {channels}. "
                "Choose a divisor of it as head_dim (attention_head_dim in diffusers)."
            )
        super().__init__(channels, head_dim, gain=0, rngs=rngs)
        self.norm = GroupNorm(channels, groups, design.norm_eps) if groups else None

    def __call__(self, x: jax.Array) -> jax.Array:
        chex.assert_rank(x, 4)
        batch, height, width, channels = x.shape
        h = (x if self.norm is None else self.norm(x)).reshape(batch, height * width, channels)
        return x + super().__call__(h).reshape(x.shape)
