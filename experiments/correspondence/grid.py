"""The Fokker–Planck equation on a line, by finite volumes. It shares no code with the samplers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp
from scipy.sparse import diags_array

EDGES = np.linspace(-6, 6, 1201)
CENTRES, WIDTH = (EDGES[1:] + EDGES[:-1]) / 2, EDGES[1] - EDGES[0]


def evolve(
    density: np.ndarray, drift: Callable[..., Any], g2: Callable[..., Any], times: Any
) -> Any:
    """∂p/∂t = −∂(f p)/∂x + ½ g² ∂²p/∂x² between closed walls: p in each cell at each time."""

    def operator(t: float, _: Any = None) -> Any:
        carry, spread = drift(EDGES[1:-1], t) / (2 * WIDTH), 0.5 * g2(t) / WIDTH**2
        right, left = spread + carry, spread - carry
        leaving = np.append(right, 0) + np.append(0, left)
        return diags_array([right, -leaving, left], offsets=[-1, 0, 1], format="csc")

    options = {"jac": operator, "rtol": 1e-6, "atol": 1e-12}
    span = 0, times[-1]
    return solve_ivp(lambda t, p: operator(t) @ p, span, density, "BDF", times, **options).y.T


def cdf(x: np.ndarray, density: np.ndarray) -> np.ndarray:
    return np.interp(x, EDGES, np.append(0, np.cumsum(density) * WIDTH))
