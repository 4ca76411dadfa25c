"""Claims 11 and 12: the shape of trajectories, and what PNDM adds to DDIM."""

from typing import Any

import jax
import numpy as np

import diffuse_jax as dj
from diffuse_jax.analysis import share_off_plane
from diffuse_jax.sampling import solve_directly
from experiments.correspondence.claims import (
    KEY,
    VP,
    Lab,
    Outcome,
    Part,
    claim,
    largest,
    order,
    plane_model,
)
from experiments.plots import panels


@claim(11, "A deterministic trajectory stays in the plane of its start and its end")
def plane(lab: Lab) -> Outcome:
    def mixture(size: int, modes: int, std: float) -> dj.Model:
        means = np.random.default_rng(0).normal(size=(modes, size))
        return dj.exact.gaussian_mixture(VP, means, np.full(modes, std))

    cases = {"one point": (mixture(64, 1, 0), 1e-9)}
    for size in (64,) if lab.quick else (64, 256, 1024):
        cases[f"8 Gaussians in {size}-D"] = mixture(size, 8, 0.3), 0.01
    if not lab.quick:
        cases[lab.model] = dj.load(lab.model), 0.01

    figure, (ax,) = panels("Share of each trajectory's energy outside the plane", width=6)
    parts = []
    for i, (name, (model, tolerance)) in enumerate(cases.items()):
        times = dj.processes.grid(model.process, 40)
        x = model.process.prior(
            jax.random.normal(KEY, (4 if name == lab.model else 64, *model.shape)), times[0]
        )
        straight, noisy = (
            share_off_plane(solve_directly(model, x, sampler, times, key=KEY, full=True).states)
            for sampler in ("unipc", "ddpm")
        )
        parts.append(
            Part(f"mean share outside, {name}", straight.mean(), tolerance, "DDPM", noisy.mean())
        )
        for shares, colour, label in ((straight, "C0", "ODE"), (noisy, "#d1495b", "DDPM")):
            ax.semilogx(
                shares, np.full(len(shares), i), "|", color=colour, label=None if i else label
            )
    ax.set_yticks(range(len(cases)), cases)
    return parts, figure


@claim(12, "PNDM differs from DDIM only in its estimate of ε, which raises its order")
def orders(lab: Lab) -> Outcome:
    family = ("ddim", "s-pndm", "plms", "f-pndm", "prk")
    figure, (left, right, third) = panels(
        "From t = 0.6 to 0.2", "From t = 1 to the data", "The transfer's gain, 20 steps"
    )
    with jax.enable_x64(True):
        x, rms = jax.random.normal(KEY, (64 if lab.quick else 1024, 2)), dj.metrics.rms_error

        # If ε̂ is constant, every estimate of it is the same.
        constant = dj.Model(VP, lambda eps, x, t, cond: eps, x[::-1], (2,))
        ends = [
            dj.solve(constant, x, name, times=np.linspace(0.6, 0.2, 6)) for name in (*family, "fon")
        ]
        same, other = largest(rms(end, ends[0]) for end in ends[:-1]), rms(ends[-1], ends[0])

        model, tight = plane_model(), dj.samplers.ode(rtol=1e-12, atol=1e-12)
        inner, whole = (dj.solve(model, x, tight, times=span) for span in ([0.6, 0.2], [1, 0]))
        counts, measured = [10, 20, 40, 80, 160, 320], {}

        def errors(sampler: Any) -> list[float]:
            return [
                rms(dj.solve(model, x, sampler, times=np.linspace(0.6, 0.2, n + 1)), inner)
                for n in counts
            ]

        budgets, at_budget = [14, 20, 30, 50, 100], {}
        for name in (*family, "fon"):
            measured[name] = order(counts, found := errors(name))
            left.loglog(
                counts, found, "o-", markersize=3, label=f"{name}: order {measured[name]:.2f}"
            )
            at_budget[name] = [
                rms(dj.solve(model, x, name, nfe=n, grid="uniform"), whole) for n in budgets
            ]
            right.loglog(budgets, at_budget[name], "o-", markersize=3, label=name)
        first_order = order(counts, errors("ipndm:order=1"))

        widths, gains = [0, 0.003, 0.01, 0.03, 0.1, 0.3], {}
        for name in ("f-pndm", "fon"):
            blobs = (dj.exact.gaussian_mixture(VP, [[0.7, -0.4]], [std]) for std in widths)
            gains[name] = [
                rms(
                    dj.solve(blob, x, name, times=np.linspace(1, 0.01, 21)),
                    dj.solve(blob, x, tight, times=[1, 0.01]),
                )
                for blob in blobs
            ]
            third.loglog(widths[1:], gains[name][1:], "o-", markersize=3, label=name)
    third.set(xlabel="standard deviation of the data")
    left.set(xlabel="steps", ylabel="RMS distance to diffrax at 1e-12")
    right.set(xlabel="network calls")
    right.set_xticks(budgets, budgets)
    right.minorticks_off()
    miss = largest(abs(found - dj.samplers.get(name).order) for name, found in measured.items())
    return [
        Part(
            "largest distance to DDIM when ε̂ is constant",
            same,
            1e-12,
            "FON, with no transfer",
            other,
        ),
        Part(
            "largest gap to the declared order",
            miss,
            0.15,
            "PNDM with no history",
            abs(first_order - 2),
        ),
        Part(
            "F-PNDM's error on one data point, 20 steps",
            gains["f-pndm"][0],
            1e-9,
            "FON",
            gains["fon"][0],
        ),
    ], figure
