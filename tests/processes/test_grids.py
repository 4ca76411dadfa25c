import numpy as np
import pytest

import diffuse_jax as dj
from diffuse_jax.processes import EDM, GRIDS, grid
from tests.oracles import CHAIN, PROCESSES, ROOT, VP


@pytest.mark.parametrize("name", GRIDS)
@pytest.mark.parametrize("process", PROCESSES.values(), ids=PROCESSES)
def test_every_grid_has_the_intervals_asked_for(process, name):
    for steps in (1, 5, 53, 501, 999):
        times = grid(process, steps, name)
        assert len(times) == steps + 1
        assert (np.diff(times) < 0).all()
        assert times[-1] == 0
        assert times[-2] >= process.t_min
        if name not in ("leading", "trailing", "linspace"):
            assert times[0] == process.t_max


def test_spacings():
    np.testing.assert_allclose(grid(VP, 4), [1, 0.75, 0.5, 0.25, 0])
    np.testing.assert_allclose(grid(VP, 4, "quadratic"), [1, 9 / 16, 1 / 4, 1 / 16, 0])
    ratios = [level.ratio for level in VP.host_levels(grid(VP, 9, "log-snr")[:-1])]
    np.testing.assert_allclose(ratios, np.geomspace(ratios[0], VP.level(1e-3).ratio, 9), rtol=1e-6)
    karras = np.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 18) ** 7
    np.testing.assert_allclose(grid(EDM(), 18)[:-1], karras, rtol=1e-12)


@pytest.mark.parametrize("name", ["leading", "trailing", "linspace"])
@pytest.mark.parametrize("steps", [7, 13, 53])
def test_spacings_match_diffusers(name, steps):
    indices = np.load(ROOT / "tests/sampling/diffusers_schedulers.npz")[f"indices {name} {steps}"]
    np.testing.assert_allclose(grid(CHAIN, steps, name)[:-1] * 1000 - 1, indices, atol=1e-9)


def test_repeated_times_cost_no_call():
    assert dj.plan(CHAIN, "ddim", steps=1500, grid="linspace").nfe == 1000
    assert dj.plan(VP, "ddim", times=[1, 0.5, 0.5, 0.5 - 1e-12, 0]).nfe == 2


def test_float32_times_may_touch_the_ends():
    times = np.array([0.9946, 0.001], np.float32)
    assert dj.plan(PROCESSES["cosine"], times=times).times == (0.9946, 0.001)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"steps": -1}, "steps must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"steps": 10**9}, "100,000"),
        ({"times": [1.5, 0]}, "1.5 is outside"),
        ({"times": [999, 500, 0]}, "999 is outside"),
        ({"times": [1, 1e-5, 0]}, "1e-05 is outside"),
        ({"times": [1, -0.1]}, "-0.1 is outside"),
        ({"times": [1, np.nan]}, "nan is outside"),
        ({"times": [0.5, 0.7, 0]}, "0.5 is followed by 0.7"),
        ({"times": [0.5]}, "must list 2"),
        ({"steps": 5, "nfe": 5}, "steps and nfe"),
        ({"steps": 5, "grid": "caras"}, "Did you mean 'karras'"),
    ],
)
def test_bad_grids_are_refused(options, message):
    with pytest.raises(dj.UsageError, match=message):
        dj.plan(VP, "ddim", **options)
