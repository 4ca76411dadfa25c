"""3×3 convolution."""

import math
from typing import NamedTuple

import jax
from flax import nnx
from jax import lax

from diffuse_jax.nn.layers import Dense, weights


class Conv(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        stride: int = 1,
        padding: tuple[int, int] = (1, 1),
        gain: float = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.stride, self.padding = stride, padding
        self.kernel = nnx.Param(
            weights(rngs, (3, 3, inputs, outputs), gain / math.sqrt(9 * inputs))
        )
        self.bias = nnx.Param(weights(rngs, (outputs,), 0))

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel[...]
        return self.bias[...] + lax.conv_general_dilated(
            x.astype(kernel.dtype),
            kernel,
            (self.stride,) * 2,
            (self.padding,) * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
