"""An orthonormal basis in bands, in which a plan can weight each band differently."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy import fft


class Bands(NamedTuple):
    """
    Attributes:
        axes: For each axis of an example, a matrix with a basis vector in each column, or None
            for cosines.
        index: The band of each coefficient, in the shape of an example.
    """

    axes: tuple[Any, ...]
    index: Any

    def analyse(self, x: jax.Array) -> jax.Array:
        """The coefficients of a batch."""
        for axis, matrix in enumerate(self.axes, 1):
            x = fft.dct(x, axis=axis, norm="ortho") if matrix is None else _turn(x, matrix, axis)
        return x

    def synthesise(self, x: jax.Array) -> jax.Array:
        for axis, matrix in enumerate(self.axes, 1):
            x = fft.idct(x, axis=axis, norm="ortho") if matrix is None else _turn(x, matrix.T, axis)
        return x


def _turn(x: jax.Array, matrix: Any, axis: int) -> jax.Array:
    # Accelerators round a matrix product by default, and the weights amplify that.
    turned = jnp.tensordot(x, matrix.astype(x.dtype), (axis, 0), precision="highest")
    return jnp.moveaxis(turned, -1, axis)
