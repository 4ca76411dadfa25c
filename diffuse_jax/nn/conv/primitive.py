"""The 3×3 convolution as a JAX primitive, so that its derivatives are as fast as it is.

⟨y, conv(x, kernel)⟩ is linear in each of x, kernel and y. The primitive takes two of the three and
returns that form's gradient in the third. So the convolution and both of its gradients are one
operation, which is closed under transposition, and each picks its method only when it is lowered:
after `vmap` has enlarged the batch, and with the platform known.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from diffuse_jax.nn.conv import methods
from diffuse_jax.nn.conv.methods import SAME, Geometry

_ROLES = ("x", "kernel", "y")
_conv_p = Primitive("conv3x3")


def conv3x3(
    x: jax.Array,
    kernel: jax.Array,
    transformed: jax.Array | None = None,
    geometry: Geometry = SAME,
) -> jax.Array:
    """Convolve (batch, H, W, in) images with a (3, 3, in, out) kernel.

    `transformed` is `winograd.transform(kernel)`, if at hand. Gradients all go to `kernel`.
    """
    chex.assert_rank(x, 4)
    chex.assert_shape(kernel, (3, 3, x.shape[-1], None))
    chex.assert_type(x, kernel.dtype)
    for side in x.shape[1:3]:
        chex.assert_is_divisible(side, geometry.stride)
    cache = [] if transformed is None else [lax.stop_gradient(transformed)]
    # Inside shard_map, operands must vary over the same axes. This cast's transpose sums.
    axes = _varying(x) | _varying(kernel)
    x, kernel = (lax.pcast(a, tuple(axes - _varying(a)), to="varying") for a in (x, kernel))
    return _conv_p.bind(x, kernel, *cache, wanted="y", geometry=geometry)


def _varying(array: jax.Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _given(wanted: str, operands: Sequence[Any]) -> dict[str, Any]:
    """The first two operands by role. A third is the transformed kernel."""
    return dict(zip((role for role in _ROLES if role != wanted), operands, strict=False))


def _result_type(a: Any, b: Any, *cache: Any, wanted: str, geometry: Geometry) -> Any:
    step = geometry.stride
    if wanted == "kernel":
        like, shape, spec = a, (3, 3, a.shape[3], b.shape[3]), PartitionSpec()
    else:
        like, channels = (a, b.shape[3]) if wanted == "y" else (b, a.shape[2])
        sides = (side // step if wanted == "y" else side * step for side in like.shape[1:3])
        shape, spec = (like.shape[0], *sides, channels), PartitionSpec(like.sharding.spec[0])
    return like.update(shape=shape, weak_type=False, sharding=like.sharding.update(spec=spec))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **options: Any) -> tuple[Any, Any]:
    bind, cache = partial(_conv_p.bind, **options), primals[2:]
    terms = []
    for role, tangent in _given(options["wanted"], tangents).items():
        if not isinstance(tangent, ad.Zero):
            operands = _given(options["wanted"], primals) | {role: tangent}
            terms.append(bind(*operands.values(), *([] if role == "kernel" else cache)))
    result = bind(*primals)
    return result, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)


def _transpose(cotangent: Any, *operands: Any, wanted: str, geometry: Geometry) -> list[Any]:
    given = _given(wanted, operands)
    (linear,) = (role for role, operand in given.items() if ad.is_undefined_primal(operand))
    known = given | {wanted: ad.instantiate_zeros(cotangent)}
    others = [known[role] for role in _ROLES if role != linear]
    result = _conv_p.bind(*others, *operands[2:], wanted=linear, geometry=geometry)
    return [result if role == linear else None for role in given] + [None] * len(operands[2:])


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, wanted: str, geometry: Geometry
) -> tuple[jax.Array, int]:
    images = 1 if wanted == "x" else 0
    if wanted == "kernel" or axes[1 - images] is not None:
        # With a kernel for each element there is no common batch to join.
        native = partial(methods.native, wanted=wanted, geometry=geometry)
        return jax.vmap(native, tuple(axes[:2]))(*operands[:2]), 0
    stack = jnp.moveaxis(operands[images], axes[images], 0)
    joined = [*operands[:images], lax.collapse(stack, 0, 2), *operands[images + 1 :]]
    result = _conv_p.bind(*joined, wanted=wanted, geometry=geometry)
    return result.reshape(*stack.shape[:2], *result.shape[1:]), 0


def _lowering(method: Callable[..., jax.Array]) -> Callable[..., Any]:
    def lower(context: Any, *operands: Any, **options: Any) -> Any:
        # Methods see bare types, and the compiler carries the sharding through them.
        bare = [jax.core.ShapedArray(a.shape, a.dtype) for a in context.avals_in]
        rule = mlir.lower_fun(method, multiple_results=False)
        return rule(context.replace(avals_in=bare), *operands, **options)

    return lower


_compiled = jax.jit(_conv_p.bind, static_argnames=("wanted", "geometry"))


def _run(*operands: jax.Array, **options: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(*operands, **options)


_conv_p.def_impl(_run)
_conv_p.def_abstract_eval(_result_type)
ad.primitive_jvps[_conv_p] = _jvp
ad.primitive_transposes[_conv_p] = _transpose
batching.primitive_batchers[_conv_p] = _batch
mlir.register_lowering(_conv_p, _lowering(methods.native))
mlir.register_lowering(_conv_p, _lowering(methods.cpu), platform="cpu")
