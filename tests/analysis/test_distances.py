import numpy as np
import pytest

import diffuse_jax as dj
from tests.oracles import normal


def test_a_shift_has_the_closed_form_distance():
    x = normal(500, 2)
    distance = dj.metrics.sliced_wasserstein(x, x + np.array([3, 4]), directions=20_000)
    assert distance == pytest.approx(5 / np.sqrt(2), rel=0.01)


def test_sets_of_different_sizes_are_coupled_by_their_quantiles():
    a, b = normal(6, 1), normal(10, 1, seed=1)
    gaps = np.sort(a.repeat(5)) - np.sort(b.repeat(3))
    assert dj.metrics.sliced_wasserstein(a, b) == pytest.approx(np.sqrt((gaps**2).mean()))


def test_rms_error_is_a_mean_over_examples():
    assert dj.metrics.rms_error([[1, 1], [0, 0]], [[2, 8], [0, 0]]) == 2.5
