"""The likelihood's accuracy on a mixture, and its cost on a trained network.

python -m experiments.likelihood runs/fashion-mnist
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax

import diffuse_jax as dj
from diffuse_jax.analysis import bits_per_dim, dequantize

KEY = jax.random.key(0)


def accuracy() -> None:
    process = dj.processes.VP()
    means = [[-1.0, 0.5], [0.8, 0.9], [0.2, -1.0]]
    model = dj.exact.gaussian_mixture(process, means, [0.3, 0.2, 0.4], [0.5, 0.3, 0.2])
    x = model.params.sample(KEY, 1000)
    truth = model.params.diffused(process, process.t_min).log_density(x)
    exact = dj.log_likelihood(model, x, terminal=model.params.diffused(process, 1.0).log_density)
    error, gap = abs(exact - truth) / 2, abs(dj.log_likelihood(model, x) - exact) / 2
    print(f"error in nats a dimension: mean {error.mean():.1e}, largest {error.max():.1e}")
    print(f"added by the Gaussian prior: mean {gap.mean():.1e}, largest {gap.max():.1e}")


def second_run(function: Callable[[], Any]) -> tuple[Any, float]:
    jax.block_until_ready(function())
    started = time.perf_counter()
    return jax.block_until_ready(function()), time.perf_counter() - started


def cost(folder: str, n: int) -> None:
    model = dj.load(folder).prepared()
    data = dj.data.open_dataset(dj.storage.RunFolder(folder).read()["source"])
    x = dequantize(data.batch(0, 0, n).x, KEY)
    eps = jax.jit(dj.Model.eps)
    _, forward = second_run(lambda: [eps(model, x, 0.5) for _ in range(100)])
    options = {"rtol": 1e-3, "atol": 1e-3, "full": True}
    result, seconds = second_run(lambda: dj.log_likelihood(model, x, KEY, **options))
    call, evaluation = 10 * forward, 1000 * seconds / result.nfe
    bits = bits_per_dim(result.total, model.shape).mean()
    print(f"{bits:.2f} bits a dimension, {result.nfe} evaluations")
    print(
        f"{evaluation:.0f} ms an evaluation, {call:.0f} ms a forward call: {evaluation / call:.2f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder of images")
    parser.add_argument("--n", type=int, default=16)
    args = parser.parse_args()
    accuracy()
    cost(args.run, args.n)
