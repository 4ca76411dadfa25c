"""Times CIFAR-10 sampling here and in diffusers, in turn, on the same noise and the same calls.

python -m experiments.benchmark_sampling --batch 16    # needs torch and diffusers
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import diffusers
import numpy as np
import torch

import diffuse_jax as dj

MODEL = "google/ddpm-cifar10-32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10, help="DDIM steps; must divide 1000")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    args = parser.parse_args()

    noise = np.random.default_rng(0).normal(size=(args.batch, 32, 32, 3)).astype(np.float32)
    model, unet = dj.load(MODEL), diffusers.UNet2DModel.from_pretrained(MODEL).eval()
    scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    scheduler.set_timesteps(args.steps)
    channels_first = torch.from_numpy(noise).permute(0, 3, 1, 2).contiguous()

    @torch.inference_mode()
    def theirs(network: Any) -> np.ndarray:
        x = channels_first
        for index in scheduler.timesteps:
            x = scheduler.step(network(x, index).sample, index, x).prev_sample
        return x.permute(0, 2, 3, 1).numpy()

    runs: dict[str, Callable[[], np.ndarray]] = {
        "diffuse_jax": lambda: np.asarray(
            dj.solve(model, noise, "ddim", args.steps, grid="uniform")
        ),
        "diffusers, eager": lambda: theirs(unet),
    }
    if args.compile:
        compiled = torch.compile(unet, options={"freezing": True})
        runs["diffusers, compiled"] = lambda: theirs(compiled)

    seconds: dict[str, list[float]] = {name: [] for name in runs}
    images = {}
    for _ in range(1 + args.rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            images[name] = run()
            seconds[name].append(time.perf_counter() - started)

    ours = statistics.median(seconds["diffuse_jax"][1:])
    for name, (first, *later) in seconds.items():
        each = [1000 * s / args.batch / args.steps for s in later]
        print(
            f"{name:<20} first run {first:5.1f} s, then {statistics.median(each):5.1f} ms an image "
            f"and call ({min(each):.1f} to {max(each):.1f}): {statistics.median(later) / ours:.2f}x"
        )
    with torch.inference_mode():
        gap = max(
            abs(
                np.asarray(model.eps(noise, (index + 1) / 1000))
                - unet(channels_first, index).sample.permute(0, 2, 3, 1).numpy()
            ).max()
            for index in (0, 499, 999)
        )
    print(f"largest difference in one network call: {gap:.1e}")
    print(f"in the samples: {abs(images['diffuse_jax'] - images['diffusers, eager']).max():.1e}")


if __name__ == "__main__":
    main()
