"""`Model`: a process, a pure function and its parameters."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from diffuse_jax.cluster import data_mesh
from diffuse_jax.errors import UsageError, unknown
from diffuse_jax.models.predictions import COEFFICIENTS, Prediction, from_output, to_output
from diffuse_jax.numerics import as_float, is_traced
from diffuse_jax.processes import Level, LinearProcess, Process
from diffuse_jax.processes.base import require_linear
from diffuse_jax.processes.grids import check_range
from diffuse_jax.registry import Registry

# Functions for `Model.decode`, which the command line names with --decoder.
DECODERS: Registry[Callable[[jax.Array], jax.Array]] = Registry("decoder")


@dataclasses.dataclass(frozen=True)
class Units:
    """data = shift + scale · state, along the last axis. An 8-bit `image` stays in [−1, 1]."""

    shift: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    image: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Units":
        return cls(tuple(data["shift"]), tuple(data["scale"]), data["image"])

    def to_data(self, x: Any) -> Any:
        return x * np.array(self.scale, x.dtype) + np.array(self.shift, x.dtype)

    def from_data(self, x: Any) -> Any:
        return (x - np.array(self.shift, x.dtype)) / np.array(self.scale, x.dtype)

    def solution_to_data(self, result: Any) -> Any:
        """What a solve returned, an array or a `Solution`, in the data's units."""
        if self == Units(image=self.image):
            return result
        if not hasattr(result, "states"):
            return self.to_data(result)
        parts = {name: getattr(result, name) for name in ("x", "states", "x0")}
        return result._replace(**jax.tree.map(self.to_data, parts))

    def log_volume(self, shape: tuple[int, ...]) -> float:
        """log |∂data/∂state| for one example."""
        return float(np.log(np.broadcast_to(self.scale, shape)).sum())


class Observation(NamedTuple):
    """A `cond` in two parts: `y` for a wrapper, and `cond` for the model inside it."""

    y: Any
    cond: Any = None


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A pytree whose leaves are `params`, so new weights never mean a new compilation.

    Attributes:
        apply: `apply(params, x, t, cond)`, with a batch `x`, `t` of shape `(batch,)`, and `cond` a
            pytree with a leading batch axis or None. If it has a `key` argument, training passes
            one key per example. If it has a method `prepare(params)`, samplers call that once,
            ahead of their loop.
        shape: The shape of one example.
        predicts: "eps", "x0", "v", "score" or "velocity".
        classes: The number of labels, if `cond` is a label. It lets wrong labels be refused.
        units: How `dj.sample` maps states to the data's own units.
        decode: For a model of latents, a function from a batch of samples to images in [−1, 1].
    """

    process: Process
    apply: Callable[..., jax.Array]
    params: Any = dataclasses.field(repr=False)
    shape: tuple[int, ...]
    predicts: str = "eps"
    classes: int | None = None
    units: Units = Units()
    decode: Callable[[jax.Array], jax.Array] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(n) for n in np.atleast_1d(self.shape)))
        if not isinstance(self.process, Process):
            raise UsageError(f"Expected a process such as dj.processes.VP(), got {self.process!r}.")
        if self.predicts not in COEFFICIENTS:
            raise unknown("prediction type", self.predicts, COEFFICIENTS)
        if self.predicts != "score":
            require_linear(self.process, f"predicts={self.predicts}, unlike predicts=score,")
        if self.predicts in ("eps", "score") and _ends_without_signal(self.process):
            raise UsageError(
                f"{self.process!r} has α = 0 at t_max, where {self.predicts} says nothing about "
                "the data. Predict 'v', 'x0' or 'velocity', or lower t_max."
            )

    def eps(self, x: Any, t: Any, cond: Any = None) -> jax.Array:
        """ε̂, the estimate of the noise in `x`."""
        return self.predict(x, t, cond).eps

    def x0(self, x: Any, t: Any, cond: Any = None) -> jax.Array:
        """x̂_0, the estimate of the clean example."""
        return self.predict(x, t, cond).x0

    def score(self, x: Any, t: Any, cond: Any = None) -> jax.Array:
        """∇ log p_t(x)."""
        return self.output_as("score", x, t, cond)

    def output_as(self, kind: str, x: Any, t: Any, cond: Any = None) -> jax.Array:
        """The prediction of type `kind`, whatever type the network predicts."""
        x = as_float(x)
        if kind == self.predicts:
            return self.output(x, t, cond)
        return to_output(kind, self.predict(x, t, cond), self.level(x, t))

    def predict(self, x: Any, t: Any, cond: Any = None) -> Prediction:
        """x̂_0 and ε̂ from one network call. `t` is a scalar or `(batch,)`."""
        return self.predict_with_variance(x, t, cond)[0]

    def predict_with_variance(
        self, x: Any, t: Any, cond: Any = None, needed: bool = False
    ) -> tuple[Prediction, Any]:
        """Also the learned variance, from 0 at DDPM's small one to 1 at its large one, or None."""
        x = as_float(x)
        output, half = self.halves(x, t, cond, None)
        if needed and half is None:
            raise UsageError(
                "A learned variance needs a network that outputs twice the channels, and this one "
                "does not. Use the variance 'small' or 'large'."
            )
        prediction = from_output(self.predicts, output, x, self.level(x, t))
        return prediction, None if half is None else (half + 1) / 2

    def denoise(self, x: Any, t: Any, cond: Any = None) -> tuple[jax.Array, jax.Array | None]:
        """x̂_0, and the variance half of the output or None: what a wrapper passes on."""
        output, half = self.halves(x, t, cond, None)
        return from_output(self.predicts, output, x, self.level(x, t)).x0, half

    def output(self, x: Any, t: Any, cond: Any = None, key: jax.Array | None = None) -> jax.Array:
        """The network's own prediction, in the precision of `x`, without any variance half."""
        return self.halves(x, t, cond, key)[0]

    def halves(self, x: Any, t: Any, cond: Any, key: Any) -> tuple[jax.Array, jax.Array | None]:
        """The network's own prediction, and its variance half or None."""
        x = self.check_batch(x)
        if jnp.shape(t) not in ((), (len(x),)):
            raise UsageError(f"t must be a scalar or have shape ({len(x)},), got {jnp.shape(t)}.")
        check_range(self.process, t, 0.0)
        t = jnp.broadcast_to(jnp.asarray(t, x.dtype), (len(x),))
        if isinstance(cond, Observation) and self.inner is None:
            raise UsageError(
                "cond is an Observation, but the model has no wrapper that reads one. Wrap it with "
                "dj.guidance.dps, mmps or guide."
            )
        extra = {"key": key} if key is not None and _takes_key(self.apply) else {}
        output = self.apply(self.params, x, t, self.check_cond(cond, len(x)), **extra)
        if jnp.shape(output) == x.shape:
            return output.astype(x.dtype), None
        if jnp.shape(output) != (*x.shape[:-1], 2 * x.shape[-1]):
            raise UsageError(
                f"apply returned shape {jnp.shape(output)} for x of shape {x.shape}. It must "
                "return the shape of x, or twice the channels if it also predicts a variance."
            )
        mean, half = jnp.split(output.astype(x.dtype), 2, axis=-1)
        return mean, half

    def pictures(self, samples: Any) -> jax.Array:
        """`samples` as they are shown: through `decode`, if the model has one."""
        return samples if self.decode is None else self.decode(samples)

    def check_batch(self, x: Any) -> jax.Array:
        """`x` as a float array, if it is a batch of this model's examples."""
        if jnp.shape(x)[1:] != self.shape:
            raise UsageError(
                f"x must have shape (batch, {', '.join(map(str, self.shape))}), got "
                f"{jnp.shape(x)}. Images are channels-last."
            )
        return as_float(x)

    def check_cond(self, cond: Any, n: int) -> Any:
        """`cond` with a leading axis of `n` on each leaf. Scalars and single rows are repeated."""
        if isinstance(cond, Observation):
            return Observation(_batched(cond.y, n), self.check_cond(cond.cond, n))
        if self.classes is not None and cond is not None and not is_traced(cond):
            labels = np.asarray(cond)
            if labels.dtype.kind not in "iu" or labels.min() < -1 or labels.max() >= self.classes:
                raise UsageError(
                    f"Labels must be whole numbers from 0 to {self.classes - 1}, or -1 for none; "
                    f"got {labels.dtype} values from {labels.min()} to {labels.max()}."
                )
        return _batched(cond, n)

    def prepared(self) -> "Model":
        """The same function, with the work that depends on `params` alone done ahead."""
        prepare = getattr(self.apply, "prepare", None)
        if prepare is None:
            return self
        return self.replace(apply=_Prepared(self.apply), params=prepare(self.params))

    def astype(self, dtype: Any) -> "Model":
        """With the network's weights, and so its arithmetic, in `dtype`. Samplers stay float32."""
        if self.inner is not None:
            return self.replace(params=(self.inner.astype(dtype), *self.params[1:]))

        def cast(leaf: Any) -> Any:
            floating = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            return jnp.asarray(leaf, dtype) if floating else leaf

        return self.with_weights(jax.tree.map(cast, self.weights))

    def on_devices(self, devices: Sequence[Any] | None = None) -> "Model":
        """A copy on each device, by default of this host. Samplers split batches among them."""
        devices = jax.local_devices() if devices is None else devices
        if len(devices) == 1:
            return jax.device_put(self, devices[0]) if devices != jax.local_devices() else self
        return jax.device_put(self, NamedSharding(data_mesh(devices), PartitionSpec()))

    def spread(self, tree: Any) -> Any:
        """Batches, split among the devices of `on_devices` if those divide them."""
        sharding = (
            getattr(next(iter(jax.tree.leaves(self)), None), "sharding", None)
            if not is_traced((self, tree))
            else None
        )
        if not isinstance(sharding, NamedSharding) or sharding.mesh.axis_names != ("data",):
            return tree
        by_example = sharding.update(spec=PartitionSpec("data"))
        return jax.tree.map(
            lambda a: a if len(a) % sharding.mesh.size else jax.device_put(a, by_example), tree
        )

    @property
    def small(self) -> bool:
        """Whether examples are points, which come by the thousand, and not images or signals."""
        return math.prod(self.shape) <= 64

    @property
    def usual_batch(self) -> int:
        return 4096 if self.small else 16

    def each_label_in_turn(self, n: int) -> np.ndarray | None:
        return None if self.classes is None else np.arange(n, dtype=np.int32) % self.classes

    @property
    def inner(self) -> "Model | None":
        """The model that this one wraps, if any."""
        parts = self.params if isinstance(self.params, tuple) else ()
        return next((part for part in parts if isinstance(part, Model)), None)

    @property
    def weights(self) -> Any:
        """`params` with arrays as its only leaves, for optimisers and checkpoints."""
        # Equinox modules keep their activation functions as leaves, which jit cannot take.
        return jax.tree.map(lambda p: _Function(p) if callable(p) else p, self.params)

    def with_weights(self, weights: Any) -> "Model":
        """The same model with other `weights`."""
        return self.tree_unflatten(tuple(getattr(self, name) for name in _STATIC), (weights,))

    def replace(self, **changes: Any) -> "Model":
        """The same model with some fields changed."""
        return dataclasses.replace(self, **changes)

    def level(self, x: jax.Array, t: Any) -> Level:
        """The process at `t`, shaped to broadcast against the batch `x`."""
        process = require_linear(self.process, "Converting a score")
        return process.level(jnp.asarray(t, x.dtype)).like(x)

    def tree_flatten(self) -> tuple[tuple[Any], tuple[Any, ...]]:
        return (self.weights,), tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any]) -> "Model":
        params = jax.tree.map(
            lambda p: p.function if isinstance(p, _Function) else p,
            children[0],
            is_leaf=lambda p: isinstance(p, _Function),
        )
        model = object.__new__(cls)
        vars(model).update(zip(_STATIC, static, strict=True), params=params)
        return model


_STATIC = tuple(field.name for field in dataclasses.fields(Model) if field.name != "params")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Function:
    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Prepared:
    """`apply` without its `prepare`, so that preparing twice costs nothing."""

    apply: Callable[..., jax.Array]

    def __call__(self, *args: Any) -> jax.Array:
        return self.apply(*args)


def _batched(tree: Any, n: int) -> Any:
    if isinstance(tree, list | range) and all(np.isscalar(item) for item in tree):
        tree = np.array(tree)

    def batched(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        if leaf.shape[:1] not in ((), (1,), (n,)):
            raise UsageError(
                f"cond must be a scalar or have 1 or {n} rows, got shape {leaf.shape}."
            )
        return jnp.broadcast_to(leaf, (n, *leaf.shape[1:]))

    return jax.tree.map(batched, tree)


def _takes_key(apply: Callable[..., Any]) -> bool:
    return "key" in inspect.signature(apply).parameters


@functools.lru_cache(maxsize=64)
def _ends_without_signal(process: Process) -> bool:
    return (
        isinstance(process, LinearProcess) and process.host_levels([process.t_max])[0].alpha < 1e-6
    )
