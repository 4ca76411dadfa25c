"""Time per batch through `stream`, and peak memory for N and 10 N examples.

python experiments/benchmark_data.py [--n 6000] [--batch-size 128] [--steps 200]

Each row is a new process with an empty cache, so its peak includes the decoding. Batches are taken
as fast as they come: a training step that is longer than this time hides it.
"""

import argparse
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from diffuse_jax.data import open_dataset, stream

SOURCES = {"PNG folder": "png", ".npy": "images.npy", "Parquet": "images.parquet"}


def write_sources(folder: Path, n: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    images = np.random.default_rng(0).integers(256, size=(n, 32, 32, 3), dtype=np.uint8)
    np.save(folder / "images.npy", images)
    (folder / "png").mkdir()
    encoded = []
    for i, image in enumerate(images):
        Image.fromarray(image).save(file := io.BytesIO(), "png", compress_level=1)
        encoded.append(file.getvalue())
        (folder / "png" / f"{i:08}.png").write_bytes(encoded[-1])
    pq.write_table(pa.table({"image": encoded}), folder / "images.parquet")


def measure(source: Path, size: int, steps: int) -> tuple[float, float, float]:
    """Seconds to open, milliseconds a batch, and peak megabytes."""
    os.environ["XDG_CACHE_HOME"] = str(source.parent / "cache")
    start = time.perf_counter()
    data = open_dataset(source)
    opening = time.perf_counter() - start
    with stream(data, 0, 0, size) as batches:
        next(batches)
        start = time.perf_counter()
        for _ in range(steps):
            next(batches)
        each = (time.perf_counter() - start) / steps
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return opening, 1e3 * each, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=6000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    print("| Source | 32×32 RGB images | First opening, s | ms a batch | Peak RSS, MB |")
    print("| --- | --- | --- | --- | --- |")
    for n in (args.n, 10 * args.n):
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_sources, Path(folder), n)  # A child inherits its parent's peak.
            for label, name in SOURCES.items():
                row = in_new_process(measure, Path(folder, name), args.batch_size, args.steps)
                print(
                    f"| {label} | {n:,} | {row[0]:.1f} | {row[1]:.2f} | {row[2]:.0f} |", flush=True
                )


if __name__ == "__main__":
    main()
