"""Claims 1 to 3: the forward SDE, its reversals, and its density."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

import diffuse_jax as dj
from diffuse_jax.sampling import simulate
from experiments.correspondence import grid
from experiments.correspondence.claims import (
    KEY,
    OTHER_KEY,
    THIRD_KEY,
    VP,
    Lab,
    Outcome,
    Part,
    X,
    claim,
    histogram,
    ks,
    largest,
    line_model,
    marginal,
    scaled_score,
)
from experiments.plots import EXACT, WRONG, panels

WELL = dj.processes.double_well()
WELL_TIMES = np.linspace(0, 1, 401) ** 2


@functools.cache
def well_densities(factor: float = 1.0) -> np.ndarray:
    def rate(t: float) -> float:
        return 0.1 + 24.9 * t

    def drift(x: np.ndarray, t: float) -> np.ndarray:
        return 0.5 * rate(t) * (np.tanh(x / 0.49) - x) / 0.49

    start = marginal(grid.CENTRES, kind="pdf")
    return grid.evolve(start, drift, lambda t: factor * rate(t), WELL_TIMES)


def well_model() -> dj.Model:
    """The double well's score, read from the grid solution."""

    def score(table: jax.Array, x: jax.Array, t: jax.Array, cond: Any) -> jax.Array:
        place = [jnp.sqrt(t) * (len(table) - 1), (x[:, 0] - grid.CENTRES[0]) / grid.WIDTH]
        return map_coordinates(table, place, order=1, mode="nearest")[:, None]

    table = np.gradient(np.log(np.maximum(well_densities(), 1e-30)), grid.WIDTH, axis=1)
    return dj.Model(WELL, score, jnp.asarray(table), (1,), "score")


@claim(1, "Given the score, the reverse SDE undoes the forward one")
def reversal(lab: Lab) -> Outcome:
    own = dj.processes.LinearSDE(lambda t: -4 * t - jnp.sin(6 * t), lambda t: 0.5 + 3 * t)
    models = {"a LinearSDE": line_model(own), "the double well": well_model()}
    if not lab.quick:
        models = {"VP": line_model(), "VE": line_model(dj.processes.VE(0.01, 10))} | models
    figure, axes = panels(*models, width=3)
    data, parts = line_model().params.sample(KEY, lab.n), []
    for ax, (name, model) in zip(axes, models.items(), strict=True):
        noise = simulate(model.process, data, 1.0, OTHER_KEY, steps=250)
        right, wrong = (
            dj.solve(
                scaled_score(model, factor), noise, "sde", 250, grid="quadratic", key=THIRD_KEY
            )
            for factor in (1.0, 0.5)
        )
        parts.append(
            Part(f"KS distance to the data, {name}", ks(right), lab.ks, "half the score", ks(wrong))
        )
        histogram(ax, noise, color="0.7", label="at t = 1")
        histogram(ax, right, label="reversed")
        histogram(ax, wrong, label="half the score", **WRONG)
        ax.plot(X, marginal(X, kind="pdf"), label="data", **EXACT)
    return parts, figure


@claim(2, "The ODE, the SDE and every η between share their marginals at all times")
def marginals(lab: Lab) -> Outcome:
    x = line_model().params.diffused(VP, 1.0).sample(KEY, lab.n)
    figure, (left, right) = panels("Distance to the exact marginal", "At t = 0.1")

    def distances(factor: float, eta: float, **style: Any) -> float:
        state, times, found = x, np.linspace(1, 0, 11), []
        for i, span in enumerate(itertools.pairwise(times)):
            sampler, key = dj.samplers.euler_maruyama(eta=eta), jax.random.fold_in(OTHER_KEY, i)
            model = scaled_score(line_model(), factor)
            state = dj.solve(model, state, sampler, times=np.linspace(*span, 100), key=key)
            found.append(ks(state, marginal, VP, span[1]))
            if i == 8:
                histogram(right, state, **style)
        left.semilogy(times[1:], found, **style)
        return largest(found)

    worst = largest(distances(1.0, eta, label=f"η = {eta:g}") for eta in (0, 0.5, 1, 2))
    wrong = distances(2.0, 0, label="ODE without the ½", **WRONG)
    left.axhline(lab.ks, label="tolerance", **EXACT)
    left.set(xlabel="t", ylabel="KS distance")
    right.plot(X, marginal(X, VP, 0.1, "pdf"), **EXACT)
    right.set(ylim=(0, 1.2))
    what = "largest KS distance over ten times and η = 0, 0.5, 1, 2"
    return [Part(what, worst, lab.ks, "the ODE without its ½", wrong)], figure


@claim(3, "The density obeys the Fokker–Planck equation")
def fokker_planck(lab: Lab) -> Outcome:
    figure, (left, right) = panels(
        "Double well: particles and the grid", "Residual of the score on VP"
    )
    data, shown = line_model().params.sample(KEY, lab.n), (20, 50, 100, 400)
    particles = [simulate(WELL, data, WELL_TIMES[k], OTHER_KEY, steps=200) for k in shown]
    true, doubled = (
        largest(
            ks(x, grid.cdf, well_densities(factor)[k])
            for x, k in zip(particles, shown, strict=True)
        )
        for factor in (1.0, 2.0)
    )
    for x, k in zip(particles, shown, strict=True):
        histogram(left, x, label=f"t = {WELL_TIMES[k]:.2g}")
        left.plot(grid.CENTRES, well_densities()[k], **EXACT)
    left.set(xlim=(-3, 3))

    residuals = []
    for factor, style in ((1.0, {}), (1.05, WRONG)):
        with jax.enable_x64(True):
            model = scaled_score(line_model(), factor)
            residual = abs(np.asarray(dj.analysis.fokker_planck_residual(model, X[:, None], 0.1)))
        right.semilogy(X, residual, label=f"{factor:g} × the exact score", **style)
        residuals.append(residual.max())
    return [
        Part(
            "KS distance from particles to the grid solution", true, lab.ks, "g² for ½g²", doubled
        ),
        Part(
            "largest residual of the exact score", residuals[0], 1e-8, "5% too large", residuals[1]
        ),
    ], figure
