"""How a model's state and time become a network's inputs."""

import dataclasses
from typing import Any

import jax

from diffuse_jax.models.predictions import output_scale
from diffuse_jax.numerics import per_example
from diffuse_jax.processes import LinearProcess, Process


@dataclasses.dataclass(frozen=True)
class Preconditioned:
    """c_out · network(params, x/√(α² + σ²), process.label(t), cond), as a model's `apply`.

    c_out is the target's standard deviation, so the network's input and output have unit scale on
    every process. Where α² + σ² = 1, both factors are 1 for "eps", "x0" and "v".

    On a general `SDE`, the network gives the ODE's velocity f − ½g²·score. Late in the process
    those two terms are large and nearly cancel, so an error in the score itself would swamp it.
    """

    network: Any
    process: Process
    predicts: str

    def __call__(
        self, params: Any, x: jax.Array, t: jax.Array, cond: Any, key: jax.Array | None = None
    ) -> jax.Array:
        process = self.process

        def network(x: jax.Array) -> jax.Array:
            return self.network(params, x, process.label(t), cond, key=key)

        if not isinstance(process, LinearProcess):
            return (
                2 * (process.drift(x, t) - network(x)) / per_example(process.diffusion(t), x) ** 2
            )
        level = process.level(t).like(x)
        return output_scale(self.predicts, level) * network(x / level.norm)

    def prepare(self, params: Any) -> Any:
        return self.network.prepare(params)
