"""Runs diffusers' schedulers on a nonlinear test function, for the tests to compare with.

python -m experiments.scheduler_reference    # needs torch and diffusers
"""

from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import numpy as np
import torch

TARGET = Path(__file__).parents[1] / "tests/sampling/diffusers_schedulers.npz"

UNCLIPPED = {"clip_sample": False}
PNDM = {"set_alpha_to_one": True}
# Our name for the sampler: the scheduler, its options, and the options of its step.
CASES: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
    "ddpm": (diffusers.DDPMScheduler, UNCLIPPED, {}),
    "ddpm:variance=large": (
        diffusers.DDPMScheduler,
        UNCLIPPED | {"variance_type": "fixed_large"},
        {},
    ),
    "ddpm:variance=learned": (
        diffusers.DDPMScheduler,
        UNCLIPPED | {"variance_type": "learned_range"},
        {},
    ),
    "dpmpp-2m": (diffusers.DPMSolverMultistepScheduler, {}, {}),
    "dpmpp-sde": (diffusers.DPMSolverMultistepScheduler, {"algorithm_type": "sde-dpmsolver++"}, {}),
    "unipc": (diffusers.UniPCMultistepScheduler, {}, {}),
    "unipc:order=1": (diffusers.UniPCMultistepScheduler, {"solver_order": 1}, {}),
    "heun": (diffusers.HeunDiscreteScheduler, {"beta_start": 1e-4, "beta_end": 0.02}, {}),
    "ddim": (diffusers.DDIMScheduler, UNCLIPPED, {}),
    "ddim:eta=0.5": (diffusers.DDIMScheduler, UNCLIPPED, {"eta": 0.5}),
    "f-pndm": (diffusers.PNDMScheduler, PNDM, {}),
    "plms": (diffusers.PNDMScheduler, PNDM | {"skip_prk_steps": True}, {}),
}


def eps(x: torch.Tensor, index: float, alpha: float, sigma: float) -> torch.Tensor:
    """Close enough to a denoiser to keep x near 1, and nonlinear in both x and time."""
    return sigma * x + 0.3 * alpha * sigma * torch.sin(2 * x + index / 100)


def run(name: str, grid: str, steps: int, x: torch.Tensor, noise: torch.Tensor) -> np.ndarray:
    kind, options, step_options = CASES[name]
    scheduler = kind(timestep_spacing=grid, **options)
    scheduler.set_timesteps(steps)
    if name == "heun":  # Its state is x/α.
        x = x * (1 + scheduler.sigmas[0] ** 2) ** 0.5
    with mock.patch(f"{kind.__module__}.randn_tensor", side_effect=iter(noise), create=True):
        for index in scheduler.timesteps:
            state = scheduler.scale_model_input(x, index)
            signal = float(scheduler.alphas_cumprod[int(index)])
            output = eps(state, float(index), signal**0.5, (1 - signal) ** 0.5)
            if "learned" in name:
                output = torch.cat([output, torch.sin(3 * state)], 1)
            x = scheduler.step(output, index, x, **step_options).prev_sample
    return x.numpy()


def main() -> None:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, 6, generator=generator)
    noise = torch.randn(50, 4, 6, generator=generator)
    arrays = {"x": x.numpy(), "noise": noise.numpy()}
    for name in CASES:
        for grid, steps in (("leading", 10), ("leading", 50), ("trailing", 10), ("trailing", 20)):
            # With "trailing", diffusers adds these variances' noise to its final, clean sample.
            if grid == "trailing" and name.startswith("ddpm:"):
                continue
            # These space "leading" in a way of their own.
            if grid == "leading" and name.startswith(("dpmpp", "unipc", "heun")):
                continue
            arrays[f"{name} {grid} {steps}"] = run(name, grid, steps, x, noise)
    for grid in ("leading", "trailing", "linspace"):
        for steps in (7, 13, 53):
            scheduler = diffusers.DDIMScheduler(timestep_spacing=grid)
            scheduler.set_timesteps(steps)
            arrays[f"indices {grid} {steps}"] = scheduler.timesteps.numpy()
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main()
