"""Claims 4 to 6: DDPM's chain, sampler and objective are the SDE's, discretised."""

from itertools import pairwise
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import diffuse_jax as dj
from diffuse_jax import rules
from diffuse_jax.numerics import draw_normal, example_keys
from diffuse_jax.processes import Discrete
from experiments.correspondence.claims import (
    KEY,
    OTHER_KEY,
    VP,
    Lab,
    Outcome,
    Part,
    X,
    claim,
    histogram,
    ks,
    largest,
    least,
    line_model,
    marginal,
    order,
    plane_model,
)
from experiments.plots import EXACT, WRONG, panels


@claim(4, "The chain's steps compose to its closed-form marginal, and converge to the VP SDE")
def chain(lab: Lab) -> Outcome:
    figure, (left, right) = panels("100 steps of x ← √(1−β) x + √β ξ", "Distance from VP's α")
    process, data = Discrete.linear(), np.ravel(line_model().params.sample(KEY, lab.n))
    found, rng = [], np.random.default_rng(0)
    for power, style in ((0.5, {"label": "stepped"}), (1, {"label": "1 − β for √(1−β)", **WRONG})):
        x, distances = data, []
        for k, beta in enumerate(process.betas[:400], 1):
            x = (1 - beta) ** power * x + beta**0.5 * rng.normal(size=lab.n)
            if k % 50 == 0:
                distances.append(ks(x, marginal, process, k / 1000))
            if k == 100:
                histogram(left, x, **style)
        found.append(largest(distances))
    left.plot(X, marginal(X, process, 0.1, "pdf"), label="closed form", **EXACT)

    def gap(process: Discrete) -> float:
        pairs = zip(*(p.host_levels(np.linspace(0, 1, 101)) for p in (process, VP)), strict=True)
        return largest(abs(a.alpha - b.alpha) for a, b in pairs)

    counts = [100, 400, 1600, 6400]
    scaled = [gap(Discrete.linear(steps, 0.1 / steps, 20 / steps)) for steps in counts]
    fixed = [gap(Discrete.linear(steps)) for steps in counts]
    right.loglog(counts, scaled, "o-", label=f"β = β(t)/T: order {order(counts, scaled):.2f}")
    right.loglog(counts, fixed, label="β kept as T grows", **WRONG)
    right.set(xlabel="T")
    return [
        Part(
            "largest KS distance to the closed form",
            found[0],
            lab.ks,
            "1 − β for its root",
            found[1],
        ),
        Part(
            "largest gap to VP's α at T = 6400", scaled[-1], 1e-3, "β not scaled by 1/T", fixed[-1]
        ),
    ], figure


@claim(
    5, "DDPM converges to the reverse SDE on one Brownian path, and is DDIM plus a Langevin step"
)
def brownian(lab: Lab) -> Outcome:
    model, fine, n = plane_model(), 2048 if lab.quick else 8192, 64 if lab.quick else 512
    times, x = np.linspace(1, 0.02, fine + 1), jax.random.normal(KEY, (n, 2))
    draws = np.random.default_rng(0).normal(size=(fine, n * 2)).astype(np.float32)

    def drift(u: Any, y: Any, _: Any) -> jax.Array:  # Written out, and not from dj.rules.
        x, t = y.reshape(n, 2), 1 - u
        return (VP.diffusion(t) ** 2 * model.score(x, t) - VP.drift(x, t)).ravel()

    # With additive noise, Heun's method on the interpolated path converges to the SDE's solution.
    u = jnp.asarray(1 - times)
    w = np.cumsum(np.pad(draws, ((1, 0), (0, 0))), 0) * (0.98 / fine) ** 0.5
    path = diffrax.LinearInterpolation(u, jnp.asarray(w))
    kicks = diffrax.ODETerm(lambda u, y, _: VP.diffusion(1 - u) * path.derivative(u, left=False))
    solved = diffrax.diffeqsolve(
        diffrax.MultiTerm(diffrax.ODETerm(drift), kicks),
        diffrax.Midpoint(),
        u[0],
        u[-1],
        None,
        x.ravel(),
        stepsize_controller=diffrax.StepTo(u),
        saveat=diffrax.SaveAt(ts=u[:: fine // 256]),
        max_steps=fine,
    ).ys.reshape(-1, n, 2)

    def ddim_and_langevin(predict: Any, noise: Any, x: Any, levels: Any, size: float = 0.5) -> Any:
        for t, s in pairwise(levels):
            prediction = predict(x, t)
            step = size * rules.forward_variance(t, s)
            x = rules.langevin_step(rules.ddim_step(prediction, t, s), prediction, t, step, noise())
        return x

    predict, visited = jax.jit(model.predict), []

    def run(loop: Any, steps: int, draws: np.ndarray = draws, **options: Any) -> np.ndarray:
        def call(x: Any, t: Any) -> Any:
            visited.append(np.asarray(x))
            return jax.tree.map(np.asarray, predict(np.float32(x), t.t))

        visited.clear()
        shared = iter(draws.reshape(steps, -1, n, 2).sum(1) / (fine / steps) ** 0.5)
        return loop(
            call, shared.__next__, np.asarray(x), VP.host_levels(times[:: fine // steps]), **options
        )

    figure, (left, right) = panels("One coordinate of five samples", "RMS distance at t = 0.02")
    counts, rms, ddpm = [16, 64, 256, 1024], dj.metrics.rms_error, dj.samplers.ddpm.loop
    to_sde = [rms(run(ddpm, steps), solved[-1]) for steps in counts]
    to_split = [rms(run(ddpm, steps), run(ddim_and_langevin, steps)) for steps in counts]
    other_path = rms(run(ddpm, 1024, draws[::-1]), solved[-1])
    whole_step = rms(run(ddpm, 1024), run(ddim_and_langevin, 1024, size=1.0))
    run(ddpm, 64)
    left.plot(times[:: fine // 256], solved[:, :5, 0], **EXACT | {"linewidth": 0.6})
    left.plot(times[: -1 : fine // 64], np.array(visited)[:, :5, 0], ".", markersize=4)
    left.set(xlabel="t (lines: the SDE; dots: 64 DDPM steps)", xlim=(1, 0))
    for errors, name in ((to_sde, "the SDE"), (to_split, "DDIM + Langevin")):
        right.loglog(
            counts, errors, "o-", label=f"DDPM to {name}: order {order(counts, errors):.2f}"
        )
    right.axhline(other_path, label="another path", **WRONG)
    right.set(xlabel="steps")
    return [
        Part("RMS distance to the SDE at 1024 steps", to_sde[-1], 0.02, "another path", other_path),
        Part(
            "to DDIM plus a Langevin step of g²Δt/2",
            to_split[-1],
            0.02,
            "a step of g²Δt",
            whole_step,
        ),
    ], figure


def small_network(params: jax.Array, x: jax.Array, t: jax.Array, cond: Any) -> jax.Array:
    t = t[:, None]
    return params[0] * x + params[1] * jnp.tanh(2 * x) * (1 - t) + params[2] * t + params[3] * x * t


@claim(6, "The ELBO, denoising score matching and the simple loss differ by weights and a constant")
def objectives(lab: Lab) -> Outcome:
    times, x0 = np.linspace(1, 0, 21), plane_model().params.sample(KEY, 256)
    t, gamma = times[:-2], dj.analysis.ddim_weights(VP, times)[:-1]
    keys = example_keys(OTHER_KEY, len(x0))  # The noise that dj.elbo draws for step k.
    eps = jnp.stack([draw_normal(keys, k, (2,), jnp.float32) for k in range(len(t))])

    def model(params: jax.Array) -> dj.Model:
        return dj.Model(VP, small_network, params, (2,))

    def bound(params: jax.Array) -> jax.Array:
        return dj.elbo(model(params), x0, OTHER_KEY, times=times, full=True).steps.mean(1)

    def simple(params: jax.Array, t: Any, eps: jax.Array) -> jax.Array:
        return 2 * dj.losses.denoising_error(model(params), x0, t, eps).mean()

    def matching(params: jax.Array, t: Any, eps: jax.Array) -> jax.Array:
        x = VP.alpha(t) * x0 + VP.sigma(t) * eps
        kernel = jax.grad(
            lambda x: jax.scipy.stats.norm.logpdf(x, VP.alpha(t) * x0, VP.sigma(t)).sum()
        )
        return ((model(params).score(x, t) - kernel(x)) ** 2).sum(1).mean()

    params = jnp.array([0.4, -0.3, 0.2, 0.1])
    of_bound = np.asarray(jax.jit(jax.jacfwd(bound))(params))
    of_simple, of_matching = (
        np.asarray(jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(params, t, eps))
        for loss in (simple, matching)
    )
    reweighted = gamma[:, None] * of_simple, (gamma * VP.variance(t))[:, None] * of_matching

    def gap(gradient: np.ndarray) -> float:
        return np.linalg.norm(gradient - of_bound) / np.linalg.norm(of_bound)

    figure, (left, right) = panels(
        "Gradient in one weight, by step", "Nats per example, exact model"
    )
    left.plot(t, of_bound[:, 0], label="ELBO", **EXACT)
    left.plot(t, reweighted[0][:, 0], "o", fillstyle="none", label="γ × simple loss")
    left.plot(t, reweighted[1][:, 0], "x", label="γσ² × score matching")
    left.plot(t, gamma.mean() * of_simple[:, 0], label="equal weights", **WRONG)
    left.set(xlabel="t")

    exact, counts = plane_model(), [10, 30, 100] if lab.quick else [10, 30, 100, 300, 1000]
    data = exact.params.sample(KEY, lab.n)
    truth = float(exact.params.log_density(data).mean())
    bounds = [dj.elbo(exact, data, OTHER_KEY, steps=steps, full=True) for steps in counts]
    gaps = [truth - float(b.total.mean()) for b in bounds]
    halved = float((bounds[-1].total + bounds[-1].steps.sum(0) / 2).mean()) - truth
    right.loglog(counts, gaps, "o-")
    right.set(xlabel="steps", ylabel="mean log p − mean ELBO")
    equal = gap(gamma.mean() * of_simple)
    return [
        Part(
            "relative gap between the gradients",
            largest(map(gap, reweighted)),
            1e-4,
            "equal weights",
            equal,
        ),
        Part("largest mean ELBO − mean log p", -least(gaps), 0, "half of each KL", halved),
    ], figure
