"""Update rules, samplers, the planner and its scan, and the bridge to diffrax."""

# Importing the samplers' modules registers them.
from diffuse_jax.sampling import exponential, heun, integrators, langevin, reversible  # noqa: F401
from diffuse_jax.sampling.editing import resampled
from diffuse_jax.sampling.forward import ddim_forward, ddim_stds, forward_chain, simulate
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.solution import Solution
from diffuse_jax.sampling.solve import solve_directly

__all__ = [
    "Plan",
    "Solution",
    "ddim_forward",
    "ddim_stds",
    "forward_chain",
    "resampled",
    "simulate",
    "solve_directly",
]
