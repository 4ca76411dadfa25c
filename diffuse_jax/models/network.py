"""How a model's state and time become a network's inputs."""

import dataclasses
from typing import Any

import jax

from diffuse_jax.models.predictions import output_scale
from diffuse_jax.numerics import per_example
from diffuse_jax.processes import SDE, LinearProcess, Process


@dataclasses.dataclass(frozen=True)
class Preconditioned:
    """c_out · network(params, x/√(α² + σ²), process.label(t), cond), as a model's `apply`.

    c_out is the target's standard deviation, so the network's input and output have unit scale on
    every process. Where α² + σ² = 1, both factors are 1 for "eps", "x0" and "v".
    """

    network: Any
    process: Process
    predicts: str

    def __call__(
        self, params: Any, x: jax.Array, t: jax.Array, cond: Any, key: jax.Array | None = None
    ) -> jax.Array:
        c_in: Any = 1.0
        c_out: Any = 1.0
        if isinstance(self.process, LinearProcess):
            level = self.process.level(t).like(x)
            c_in, c_out = 1 / level.norm, output_scale(self.predicts, level)
        elif isinstance(self.process, SDE):
            c_out = per_example(1 / self.process.spread(t), x)
        return c_out * self.network(params, c_in * x, self.process.label(t), cond, key=key)

    def prepare(self, params: Any) -> Any:
        return self.network.prepare(params)
