"""The samplers. Call one to set its options, as in `ddim(eta=0.5)`; `sampler` adds your own."""

from diffuse_jax.sampling.first_order import ddim, ddpm, euler_maruyama
from diffuse_jax.sampling.integrators import ode, sde
from diffuse_jax.sampling.pndm import f_pndm, fon, plms, prk, s_pndm
from diffuse_jax.sampling.sampler import SAMPLERS, Sampler, get, sampler

__all__ = [
    "SAMPLERS",
    "Sampler",
    "ddim",
    "ddpm",
    "euler_maruyama",
    "f_pndm",
    "fon",
    "get",
    "ode",
    "plms",
    "prk",
    "s_pndm",
    "sampler",
    "sde",
]
