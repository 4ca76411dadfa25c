"""Claims 7 to 10: DDIM's forward process, objective and sampler, and what one network serves."""

from itertools import pairwise
from typing import Any

import jax
import numpy as np
from scipy.stats import norm

import diffuse_jax as dj
from diffuse_jax import processes, rules
from diffuse_jax.analysis import ddim_weights, method_distance, weights
from diffuse_jax.sampling import ddim_forward, ddim_stds, forward_chain
from experiments.correspondence.claims import (
    KEY,
    OTHER_KEY,
    VP,
    Lab,
    Outcome,
    Part,
    claim,
    ks,
    largest,
    least,
    line_model,
    marginal,
)
from experiments.correspondence.ddpm import small_network
from experiments.plots import panels


@claim(7, "DDIM's forward process has DDPM's marginals and, for η ≠ 1, a different joint law")
def forward(lab: Lab) -> Outcome:
    times, x0 = np.linspace(0.5, 0, 51), line_model().params.sample(KEY, lab.n)
    paths = {f"η = {eta:g}": ddim_forward(VP, x0, OTHER_KEY, times, eta) for eta in (0, 0.5, 1)}
    paths["DDPM's chain"] = forward_chain(VP, x0, OTHER_KEY, times)
    paths = {name: np.asarray(path)[..., 0] for name, path in paths.items()}

    def distance(path: np.ndarray) -> float:
        return largest(ks(x, marginal, VP, t) for x, t in zip(path[::5], times[::5], strict=True))

    # The error to avoid: adding ηc of fresh noise without taking it from the old.
    fresh = ddim_stds(VP, times)[:-1, None] * np.random.default_rng(0).normal(size=(49, lab.n))
    too_noisy = paths["η = 0"] + np.pad(np.cumsum(fresh, 0), ((1, 1), (0, 0)))

    figure, (left, right) = panels("Paths from one x₀", "Correlation of ε with ε at t = 0.1")
    alpha = np.asarray(VP.alpha(times))[:, None]
    correlations = {}
    for i, (name, path) in enumerate(paths.items()):
        correlations[name] = np.corrcoef((path - alpha * path[-1])[:-1])[40]
        left.plot(times, path[:, 0], linewidth=1, label=name)
        right.plot(times[:-1], correlations[name], "--" if i == 3 else "-", label=name)
    left.set(xlabel="t")
    right.set(xlabel="t")
    same, other = (
        abs(correlations[name] - correlations["DDPM's chain"]).max()
        for name in ("η = 1", "η = 0.5")
    )
    worst = largest(map(distance, paths.values()))
    return [
        Part(
            "largest KS distance to the marginals",
            worst,
            lab.ks,
            "noise only added",
            distance(too_noisy),
        ),
        Part(
            "largest gap to DDPM's correlations, η = 1",
            same,
            round(6 / lab.n**0.5, 3),
            "η = 0.5",
            other,
        ),
    ], figure


@claim(
    8, "For any positive noise, DDIM's variational objective is the γ-weighted loss plus a constant"
)
def theorem(lab: Lab) -> Outcome:
    times, rng = np.linspace(0.4, 0, 9), np.random.default_rng(0)
    levels, x0 = VP.host_levels(times), np.float64(line_model().params.sample(KEY, lab.n))
    sigmas = np.array([level.sigma for level in levels])
    choices = {f"η = {eta:g}": ddim_stds(VP, times, eta) for eta in (0.3, 1)}
    choices["random"] = np.append(rng.uniform(0.1, 0.9, 7) * sigmas[1:-1], 0.2)
    networks = rng.normal(0.3, 0.4, (8, 4))

    def losses(params: np.ndarray, stds: np.ndarray, draws: np.ndarray) -> tuple[float, np.ndarray]:
        """E[log q − log p] from the densities along sampled paths, and each step's ‖ε̂ − ε‖²."""
        x, errors = levels[0].alpha * x0 + levels[0].sigma * draws[0], []
        objective = norm.logpdf(x, levels[0].alpha * x0, levels[0].sigma) - norm.logpdf(x)
        for (t, s), std, draw in zip(pairwise(levels), stds, draws[1:], strict=True):
            guess = np.float64(small_network(params, x, np.full(len(x), t.t), None))
            eps = (x - t.alpha * x0) / t.sigma
            true, guessed = (
                s.alpha * (x - t.sigma * e) / t.alpha
                + np.sqrt(np.maximum(s.sigma**2 - std**2, 0)) * e
                for e in (eps, guess)
            )
            errors.append(((guess - eps) ** 2).mean())
            if s.sigma == 0:
                objective -= norm.logpdf(x0, guessed, std)
                break
            # Averaging each draw with its mirror image removes the sampling error of log p.
            pair = np.stack([true + std * draw, true - std * draw])
            objective += (norm.logpdf(pair, true, std) - norm.logpdf(pair, guessed, std)).mean(0)
            x = pair[0]
        return objective.mean(), np.array(errors)

    figure, (left, right) = panels("Eight networks, three noise choices", "The weights γ")
    spreads, unweighted = [], []
    for name, stds in choices.items():
        draws, gamma = rng.normal(size=(9, lab.n, 1)), ddim_weights(VP, times, stds=stds)
        objective, errors = map(
            np.array, zip(*(losses(p, stds, draws) for p in networks), strict=True)
        )
        spreads.append(np.std(objective - errors @ gamma) / np.std(objective))
        unweighted.append(np.std(objective - errors.sum(1) * gamma.mean()) / np.std(objective))
        left.plot(errors @ gamma, objective, "o-", markersize=4, label=name)
        right.semilogy(times[:-1], gamma, "o-", markersize=4, label=name)
    left.set(xlabel="Σ γ ‖ε̂ − ε‖²", ylabel="E[log q − log p]")
    right.set(xlabel="t")
    what = "spread of the constant over networks, relative to the objective's"
    return [Part(what, largest(spreads), 1e-6, "equal weights", least(unweighted))], figure


@claim(
    9, "DDIM is DDPM at η = 1; at η = 0, it is first-order PNDM and Euler's method in (x/α, σ/α)"
)
def plans(lab: Lab) -> Outcome:
    def transfer(predict: Any, noise: Any, x: Any, levels: Any) -> Any:
        for t, s in pairwise(levels):
            x = rules.pndm_transfer(x, predict(x, t).eps, t, s)
        return x

    def euler(predict: Any, noise: Any, x: Any, levels: Any) -> Any:
        y = x / levels[0].alpha
        for t, s in pairwise(levels):
            y = y + (s.ratio - t.ratio) * predict(t.alpha * y, t).eps
        return levels[-1].alpha * y

    def gap(a: Any, b: Any) -> float:
        return largest(
            method_distance(dj.plan(process, a, 13, grid=grid), dj.plan(process, b, 13, grid=grid))
            for process in (VP, processes.VE(), processes.Discrete.linear())
            for grid in ("uniform", "karras")
        )

    names = ("ddim:eta=1", "ddpm", "ddim", "euler-maruyama:eta=0")
    figure, axes = panels(*names, width=3.4)
    for ax, name in zip(axes, names, strict=True):
        weights(dj.plan(VP, name, 10, grid="uniform")).plot(ax)
    cases = [
        ("η = 1 against DDPM", "ddim:eta=1", "ddpm", "the large variance", "ddpm:variance=large"),
        ("η = 0 against PNDM's transfer", "ddim", transfer, "two-step PNDM", "ipndm:order=2"),
        (
            "η = 0 against Euler in (x/α, σ/α)",
            "ddim",
            euler,
            "Euler in (x, t)",
            "euler-maruyama:eta=0",
        ),
    ]
    return [
        Part(f"largest gap in weights, {what}", gap(a, b), 1e-9, control, gap(a, wrong))
        for what, a, b, control, wrong in cases
    ], figure


@claim(10, "One trained network serves every grid and step count, and other processes")
def one_network(lab: Lab) -> Outcome:
    data, n = dj.data.open_dataset("ring"), lab.n // 4
    steps = 1000 if lab.quick else 4000
    spec = dj.ModelSpec.for_data(data)
    model = dj.train(spec, data, steps=steps, batch_size=256, learning_rate=3e-3, decay_steps=steps)
    z, rms = jax.random.normal(KEY, (n, 2)), dj.metrics.rms_error
    converged = dj.solve(model, z, "unipc", 400, grid="log-snr")
    centres = 1.4 * np.exp(1j * np.pi / 4 * np.arange(8))

    def strays(x: Any) -> float:
        """The share of samples over four standard deviations from every mode."""
        return 1 - np.mean(abs((np.asarray(x) @ [1, 1j])[:, None] - centres).min(1) <= 0.4)

    figure, (left, right) = panels("DDIM on each grid", "Trained on VP, sampled on others")
    counts, finest = [10, 30, 100, 300], []
    for grid in ("uniform", "quadratic", "log-snr", "karras"):
        errors = [rms(dj.solve(model, z, "ddim", count, grid=grid), converged) for count in counts]
        left.loglog(counts, errors, "o-", label=grid)
        finest.append(errors[-1])
    left.set(xlabel="steps", ylabel="RMS distance to the converged samples")
    # The error to avoid: telling the network the step's number, and not its time.
    renumbered = model.replace(apply=lambda p, x, t, c: model.apply(p, x, 0.3 * t, c))
    misled = rms(dj.solve(renumbered, z, "ddim", 300), converged)

    others = [processes.RectifiedFlow(), processes.VE(0.01, 200), processes.Cosine(t_max=1)]
    moved = []
    for process in others[: 1 if lab.quick else 3]:
        other = dj.models.convert(model, process)
        x = dj.solve(
            other, other.process.prior(z, other.process.t_max), "unipc", 400, grid="log-snr"
        )
        moved.append(rms(x, converged))
        right.scatter(
            *x[:1000].T, s=(4 - len(moved)) ** 2 * 2, linewidths=0, label=type(process).__name__
        )
    unconverted = dj.solve(model.replace(process=others[0]), z, "unipc", 400, grid="log-snr")
    right.scatter(
        *unconverted[:500].T, s=2, color="0.5", linewidths=0, label="no change of variables"
    )
    right.set(xlim=(-2.2, 4.6), ylim=(-2.2, 2.2), aspect="equal")
    return [
        Part(
            "share of samples off the data", strays(converged), 0.06, "the noise itself", strays(z)
        ),
        Part(
            "largest RMS distance at 300 steps, over grids",
            largest(finest),
            0.02,
            "step numbers for times",
            misled,
        ),
        Part(
            "largest RMS distance, over processes",
            largest(moved),
            1e-3,
            "no change of variables",
            rms(unconverted, converged),
        ),
    ], figure
