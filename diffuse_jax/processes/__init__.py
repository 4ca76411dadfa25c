"""Forward processes and time grids."""

from diffuse_jax.processes.base import PROCESSES, Level, LinearProcess, Process, register
from diffuse_jax.processes.continuous import EDM, VE, VP, Cosine, RectifiedFlow, SubVP
from diffuse_jax.processes.discrete import Discrete
from diffuse_jax.processes.general import SDE, LinearSDE, double_well
from diffuse_jax.processes.grids import GRIDS, grid

__all__ = [
    "EDM",
    "GRIDS",
    "PROCESSES",
    "SDE",
    "VE",
    "VP",
    "Cosine",
    "Discrete",
    "Level",
    "LinearProcess",
    "LinearSDE",
    "Process",
    "RectifiedFlow",
    "SubVP",
    "double_well",
    "grid",
    "register",
]
