"""The UNet of DDPM (Ho et al., 2020), and DDPM++ (Song et al., 2021)."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from diffuse_jax.errors import UsageError, check_count
from diffuse_jax.nn import checks
from diffuse_jax.nn.blocks import Attention, Design, Residual, double
from diffuse_jax.nn.conv import Conv, Geometry
from diffuse_jax.nn.embedding import Embedding, Sinusoids
from diffuse_jax.nn.layers import ACTIVATIONS, GroupNorm, run_block, silu, widen


class Level(nnx.Module):
    """Residual blocks at one resolution, attention after some, and the way to the next level."""

    def __init__(
        self,
        blocks: list[Residual],
        attention: list[Attention],
        resample: Conv | Residual | None = None,
    ) -> None:
        self.blocks = nnx.List(blocks)
        self.attention = nnx.List(attention)
        self.resample = resample


def _down_level(design: Design, level: int, rngs: nnx.Rngs) -> Level:
    before, width = (design.stem_channels, *design.channels)[level : level + 2]
    inputs = [before] + [width] * (design.blocks - 1)
    resample: Conv | Residual | None = None
    if level < len(design.channels) - 1:
        resample = (
            Residual(design, width, width, resize="down", rngs=rngs)
            if level in design.residual_down
            else Conv(width, width, Geometry(2, design.down_padding), rngs=rngs)
        )
    attends = level in design.attention_down
    return Level(
        [Residual(design, size, width, rngs=rngs) for size in inputs],
        [Attention(design, width, design.groups, rngs) for _ in inputs if attends],
        resample,
    )


def _middle_level(design: Design, rngs: nnx.Rngs) -> Level:
    width, groups = design.channels[-1], design.middle_attention_groups
    return Level(
        [Residual(design, width, width, rngs=rngs) for _ in range(2)],
        [Attention(design, width, groups, rngs)] if design.middle_attention else [],
    )


def _up_level(design: Design, level: int, rngs: nnx.Rngs) -> Level:
    padded = (design.stem_channels, *design.channels, design.channels[-1])
    above, width, below = padded[level : level + 3]
    # Each block also takes one skip connection; the last of them came from the level above.
    inputs = [below + width] + [2 * width] * (design.blocks - 1) + [width + above]
    resample: Conv | Residual | None = None
    if level > 0:
        resample = (
            Residual(design, width, width, resize="up", rngs=rngs)
            if level in design.residual_up
            else Conv(width, width, rngs=rngs)
        )
    count = (level in design.attention_up) * (1 if design.attend_once_up else len(inputs))
    return Level(
        [Residual(design, size, width, rngs=rngs) for size in inputs],
        [Attention(design, width, design.groups, rngs) for _ in range(count)],
        resample,
    )


class Backbone(nnx.Module):
    """The UNet of any `Design`: the one under `UNet` and under imported weights."""

    def __init__(self, design: Design, rngs: nnx.Rngs) -> None:
        self.design, self.shape, self.classes = design, design.shape, design.classes
        levels, width = range(len(design.channels)), design.channels[0]
        self.embedding = Embedding(
            design.sinusoids,
            design.embedding_dim,
            design.classes,
            unlabelled=design.unlabelled,
            rngs=rngs,
        )
        self.stem = Conv((*design.shape, 1)[2], design.stem_channels, rngs=rngs)
        self.down = nnx.List([_down_level(design, level, rngs) for level in levels])
        self.middle = _middle_level(design, rngs) if design.middle else None
        self.up = nnx.List([_up_level(design, level, rngs) for level in levels])
        self.norm = GroupNorm(width, design.groups, design.norm_eps)
        self.head = Conv(width, design.out_channels, gain=0, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        t: jax.Array,
        cond: jax.Array | None = None,
        *,
        key: jax.Array | None = None,
    ) -> jax.Array:
        checks.check_batch(self.shape, x, t=t, cond=cond, key=key)
        context = ACTIVATIONS[self.design.activation](self.embedding(t, cond))
        h = x if x.ndim == 4 else x[..., None]
        if self.design.centre_input:
            h = 2 * h - 1
        height, width = self.shape[:2]
        multiple = 2 ** (len(self.down) - 1)
        h = jnp.pad(h, ((0, 0), (0, -height % multiple), (0, -width % multiple), (0, 0)))
        h = self._descend_and_ascend(self.stem(h), context, key)
        h = widen(self.head(silu(self.norm(h)))[:, :height, :width])
        return h[..., 0] if x.ndim == 3 and h.shape[-1] == 1 else h

    def _descend_and_ascend(
        self, h: jax.Array, context: jax.Array, key: jax.Array | None
    ) -> jax.Array:
        design, numbers = self.design, itertools.count()

        def run(layer: Residual | Attention, *inputs: Any, divisor: float) -> jax.Array:
            return run_block(layer, *inputs, remat=design.remat) / divisor

        def block(level: Level, index: int, h: jax.Array) -> jax.Array:
            divisor = design.middle_divisor if level is self.middle else design.divisor
            h = run(level.blocks[index], h, context, key, next(numbers), divisor=divisor)
            if level is not self.middle:  # where attention is scarce, it follows the last blocks
                index -= len(level.blocks) - len(level.attention)
            attends = 0 <= index < len(level.attention)
            return run(level.attention[index], h, divisor=divisor) if attends else h

        def resample(layer: Residual, h: jax.Array) -> jax.Array:
            dropout = (key, next(numbers)) if design.biggan else ()
            return run(layer, h, context, *dropout, divisor=design.divisor)

        skips = [h]
        for level in self.down:
            for index in range(len(level.blocks)):
                skips.append(h := block(level, index, h))
            if isinstance(level.resample, Residual):
                skips.append(h := resample(level.resample, h))
            elif level.resample is not None:
                skips.append(h := level.resample(h))
        if self.middle is not None:
            for index in range(len(self.middle.blocks)):
                h = block(self.middle, index, h)
        for level in reversed(self.up):
            for index in range(len(level.blocks)):
                h = block(level, index, jnp.concatenate([h, skips.pop()], axis=-1))
            if isinstance(level.resample, Residual):
                h = resample(level.resample, h)
            elif level.resample is not None:
                h = level.resample(double(h))
        return h


def _ddpm_plus_plus(design: Design) -> Design:
    levels = tuple(range(len(design.channels)))
    return dataclasses.replace(
        design,
        residual_down=levels,
        residual_up=levels,
        biggan=True,
        attend_once_up=True,
        divisor=math.sqrt(2),
        middle_divisor=math.sqrt(2),
        norm_eps=1e-6,
        sinusoids=Sinusoids(design.sinusoids.size, shift=1),
    )


class UNet(Backbone):
    """A UNet for images of shape (H, W, C) or (H, W), with one level per entry of `channels`."""

    def __init__(
        self,
        shape: Sequence[int],
        *,
        classes: int | None = None,
        channels: Sequence[int] = (32, 64, 64),
        blocks: int = 1,
        attention: Sequence[int] = (),
        head_dim: int | None = None,
        groups: int = 8,
        dropout: float = 0.0,
        activation: str = "silu",
        conditioning: str = "shift",
        style: str = "ddpm",
        stem_channels: int | None = None,
        out_channels: int | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        shape = checks.check_counts("shape", shape)
        if len(shape) not in (2, 3):
            raise UsageError(
                f"A UNet takes examples of shape (H, W, C) or (H, W), got {shape}. "
                "Reshape the data, or use an MLP."
            )
        channels = checks.check_counts("channels", channels)
        groups = check_count("groups", groups)
        if not channels or any(width % groups for width in channels):
            raise UsageError(
                f"channels must list one multiple of groups ({groups}) for each level, "
                f"got {list(channels)}. Change either."
            )
        stem = checks.check_optional_count("stem_channels", stem_channels) or channels[0]
        if stem % groups:
            raise UsageError(
                f"stem_channels must be a multiple of groups ({groups}), got {stem}. Change either."
            )
        checks.check_choice("style", style, ("ddpm", "ddpm++"))
        attention = checks.check_counts("attention", attention, 0, len(channels) - 1)
        attention = tuple(sorted(set(attention)))
        checks.check_choice("conditioning", conditioning, ("shift", "scale-shift"))
        design = Design(
            shape=shape,
            out_channels=checks.check_optional_count("out_channels", out_channels)
            or (*shape, 1)[2],
            classes=checks.check_optional_count("classes", classes),
            stem_channels=stem,
            channels=channels,
            blocks=check_count("blocks", blocks),
            attention_down=attention,
            attention_up=attention,
            groups=groups,
            head_dim=checks.check_optional_count("head_dim", head_dim),
            activation=checks.check_choice("activation", activation, ACTIVATIONS),
            scale_shift=conditioning == "scale-shift",
            sinusoids=Sinusoids(max(stem, 32)),
            embedding_dim=4 * stem,
            middle_attention=True,
            middle_attention_groups=groups,
            dropout=checks.check_dropout(dropout),
            remat=checks.check_flag("remat", remat),
        )
        super().__init__(_ddpm_plus_plus(design) if style == "ddpm++" else design, rngs)
