"""The arguments of `diffuse-jax evaluate`. Nothing here imports JAX."""

import argparse
from pathlib import Path

METRICS = ("frechet", "kernel", "precision-recall", "neighbours")


def add(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "subject",
        metavar="SAMPLES|MODEL",
        help="samples: a .npz, .npy or folder; a model: a run folder, diffusers folder or hub id",
    )
    sub.add_argument("--reference", required=True, metavar="DATA", help="data, or saved statistics")
    sub.add_argument(
        "--n", type=int, help="score the first N (default: all samples; 256 examples for a model)"
    )
    sub.add_argument("--batch-size", type=int, help="default: 16 for a network on images")
    sub.add_argument("--overwrite", action="store_true", help="replace earlier results")

    data = sub.add_argument_group("reading data")
    data.add_argument("--split", help="of the reference (default: train; test for a model)")
    data.add_argument("--column", help="where a table or a .npz file has the reference's examples")
    data.add_argument("--size", type=int, nargs="+", metavar="N", help="resize and crop all images")
    data.add_argument("--channels", type=int, choices=(1, 3), help="make all images grey or RGB")

    samples = sub.add_argument_group("scoring samples")
    samples.add_argument("--features", help="pixels (default), dinov2, inception or your own")
    samples.add_argument("--weights", help="DINOv2's hub id or folder, or Inception's file")
    samples.add_argument("--metrics", nargs="+", choices=METRICS, help="default: all")
    samples.add_argument("--reference-n", type=int, metavar="N", help="use its first N examples")
    samples.add_argument("--save-reference", type=Path, metavar="FILE", help="for --reference")

    model = sub.add_argument_group("a model's bits per dimension")
    model.add_argument("--seed", type=int, default=0, help="default: 0")
    model.add_argument("--tolerance", type=float, help="of the ODE solver (default: 1e-4)")
    model.add_argument("--unconditional", action="store_true", help="give the model no labels")
