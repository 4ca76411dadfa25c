"""Networks with seeded weights, inputs for them, and layers in NumPy to compare with."""

import jax
import numpy as np
from flax import nnx

from diffuse_jax import nn

T = np.array([-1, 0.5, 937], np.float32)


def compile_quickly(function, *arguments):
    """These programs run once on tiny arrays, so their time is all in compiling."""
    options = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # an internal option, which a later XLA may not know
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function).lower(*arguments).compile(options)


def run(function, *arguments):
    return compile_quickly(function, *arguments)(*arguments)


def abstract(kind, shape, **options):
    return nn.split(nnx.eval_shape(lambda: kind(shape, **options, rngs=nnx.Rngs(0))))


def build(kind, shape, **options):
    """`split` of the network, with seeded weights in place of its zeros and its slower start."""
    apply, shapes = abstract(kind, shape, **options)
    random = np.random.RandomState(0)
    return apply, jax.tree.map(lambda a: np.float32(0.3 * random.randn(*a.shape)), shapes)


def batch(*shape):
    return np.random.RandomState(1).randn(3, *shape).astype(np.float32)


def keys(seed):
    return jax.random.split(jax.random.key(seed), 3)


def dense(layer, h):
    return h @ layer["kernel"] + layer["bias"]


def silu(h):
    return h / (1 + np.exp(-h))


def softmax_attention(q, k, v):
    weights = np.exp(q @ k.mT / np.sqrt(q.shape[-1]))
    return weights / weights.sum(-1, keepdims=True) @ v


def self_attention(layer, h, heads):
    q, k, v = (np.split(dense(layer[name], h), heads, -1) for name in ("query", "key", "value"))
    return dense(layer["out"], np.concatenate(list(map(softmax_attention, q, k, v)), -1))


def embed(layer, waves):
    return dense(layer["time2"], silu(dense(layer["time1"], np.hstack(waves))))
