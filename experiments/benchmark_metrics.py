"""Seconds and peak memory of each metric on random features, each in a process of its own.

python -m experiments.benchmark_metrics --n 50000 --dim 2048
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import diffuse_jax as dj

METRICS = ("frechet_distance", "kernel_distance", "precision_recall", "nearest_neighbours")


def measure(name: str, n: int, dim: int) -> tuple[float, float]:
    """Seconds, and the peak resident GB with both sets of features included."""
    metric = getattr(dj.metrics, name)
    a, b = np.random.default_rng(0).standard_normal((2, n, dim), np.float32)
    start = time.perf_counter()
    metric(a, b)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=5000)
    parser.add_argument("--dim", type=int, default=2048)
    parser.add_argument("--metrics", nargs="+", choices=METRICS, default=METRICS)
    args = parser.parse_args()
    print(f"| {args.n:,} × {args.dim:,} | Seconds | Peak GB |\n| --- | --- | --- |")
    for name in args.metrics:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(measure, name, args.n, args.dim).result()
        print(f"| `{name}` | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
