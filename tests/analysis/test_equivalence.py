import numpy as np
import pytest

import diffuse_jax as dj
from diffuse_jax.analysis import same_method, share_off_plane, weights
from tests.oracles import PROCESSES, VP, mixture, normal


@pytest.mark.parametrize("name", ["vp", "edm", "rectified-flow"])
def test_known_identities_and_differences(name):
    process = PROCESSES[name]
    for first_order in ("dpmpp-3m:order=1", "deis:order=1", "ipndm:order=1"):
        assert same_method(process, "ddim", first_order)
    assert same_method(process, "ddpm", "ddim:eta=1")
    assert not same_method(process, "ddpm", "ddim:eta=0.999")
    assert not same_method(process, "plms", "s-pndm")
    assert not same_method(process, "ddim", "heun")
    if name != "rectified-flow":
        assert same_method(process, "ddpm", "dpmpp-sde:order=1")


@pytest.mark.parametrize("basis", ["x0", "eps"])
def test_the_weights_reproduce_a_run(basis):
    x, model, plan = normal(3, 2), mixture(VP), dj.plan(VP, "unipc", steps=6)
    table, predictions = weights(plan, basis), np.zeros((6, 3, 2))
    for k, t in enumerate(table.times):
        state = table.start[k] * x + np.tensordot(table.predictions[k], predictions, 1)
        if k < 6:
            predictions[k] = getattr(model.predict(state, t), basis)
    np.testing.assert_allclose(state, dj.solve(model, x, plan), atol=2e-4)
    assert f"{basis}[5]" in str(table)


def test_the_share_off_the_plane():
    path = np.array([[1, 0, 0], [1, 1, 2], [0, 1, 0]])[:, None]
    np.testing.assert_allclose(share_off_plane(path), [4 / 8])
