"""Update rules, samplers, the planner and its scan, and the bridge to diffrax."""

from diffuse_jax.sampling import first_order, integrators, pndm  # noqa: F401  (they register)
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.solution import Solution
from diffuse_jax.sampling.solve import solve_directly

__all__ = ["Plan", "Solution", "solve_directly"]
