"""Whole programs lower for CUDA and TPU, in the form that suits an accelerator."""

import re

import jax
import numpy as np
import optax
import pytest

import diffuse_jax as dj
from diffuse_jax.training import init_state, make_train_step
from tests.oracles import KEY

DATA = dj.data.ArrayDataset(np.zeros((4, 16, 16, 3), np.uint8), [0, 1, 0, 1])
NETWORKS = [
    {"name": "unet", "channels": [32, 32], "attention": [1], "dropout": 0.1},
    {"name": "dit", "patch": 4, "width": 64, "depth": 1},
]


@pytest.fixture(params=NETWORKS, ids=lambda network: network["name"], scope="module")
def model(request):
    return jax.eval_shape(dj.ModelSpec.for_data(DATA, network=request.param).build, KEY)


def check(function, *arguments, **options):
    traced = jax.jit(function, **options).trace(*arguments)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
        assert sum("bf16" in line for line in products) > 0.8 * len(products)
        assert not any("tensor<36x" in line for line in products), "Winograd is for the CPU."
        assert "callback" not in text
    return text


def test_a_training_step_is_in_bfloat16_and_reuses_its_whole_state(model):
    optimizer = optax.adam(1e-3)
    state = jax.eval_shape(lambda model: init_state(model, optimizer), model)
    step = make_train_step(model, optimizer, accumulate=2, precision="bfloat16")
    text = check(step, state, DATA.batch(0, 0, 4), KEY, donate_argnums=0)
    assert len(re.findall("tf.aliasing_output|jax.buffer_donor", text)) == len(
        jax.tree.leaves(state)
    )


def test_guided_sampling_is_in_bfloat16_and_never_waits_for_the_host(model, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def sample(model):
        guided = dj.guidance.classifier_free(model.astype("bfloat16"), 2.0)
        return dj.sample(guided, KEY, 4, "ddpm", 5, cond=1)

    check(sample, model)
