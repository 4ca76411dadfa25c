"""Models and answers that are known without any network."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np

import diffuse_jax as dj
from diffuse_jax import processes

ROOT = Path(__file__).parents[1]
KEY = jax.random.key(0)
MEAN, STD = np.array([0.7, -0.4]), 0.5
VP, CHAIN = processes.VP(), processes.Discrete.linear()
PROCESSES = {
    "vp": VP,
    "sub-vp": processes.SubVP(),
    "ve": processes.VE(),
    "edm": processes.EDM(),
    "cosine": processes.Cosine(),
    "rectified-flow": processes.RectifiedFlow(),
    "chain": CHAIN,
    "cosine-chain": processes.Discrete.cosine(),
}


def gaussian(process, **options):
    return dj.exact.gaussian_mixture(process, MEAN[None], [STD], **options)


def mixture(process, **options):
    means = [[-1.0, 0.5], [0.8, 0.9], [0.2, -1.0]]
    return dj.exact.gaussian_mixture(process, means, [0.3, 0.2, 0.4], [0.5, 0.3, 0.2], **options)


def gaussian_state(process, z, t):
    """The ODE's path for Gaussian data: (x − α m)/√(α² d² + σ²) keeps the value z."""
    level = process.host_levels([t])[0]
    return level.alpha * MEAN + np.hypot(level.alpha * STD, level.sigma) * z


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


class Spy:
    """A model's `apply` that records the time of each call that really runs."""

    def __init__(self, model):
        self.inner, self.seen = model, []
        self.model = model.replace(apply=self)

    def __call__(self, params, x, t, cond):
        jax.debug.callback(lambda t: self.seen.append(float(t[0])), t)
        return self.inner.apply(params, x, t, cond)

    def take(self):
        jax.effects_barrier()
        seen, self.seen = self.seen, []
        return np.array(seen)


@contextlib.contextmanager
def compilations():
    """Collects the name of each program compiled inside the block."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(code, devices=1, **options):
    """Run `code` in a new process with that many simulated devices, and return what it prints."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
