"""Attention's forms agree on the CPU, and each platform's program is lowered to its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

from diffuse_jax.nn import attention
from diffuse_jax.nn.attention import attend
from tests.nn.seeded import batch, softmax_attention
from tests.nn.test_conv import lowered

CUDNN = "__cudnn$fmha"
FENCE = "reduce_precision"


def derivatives(x):
    def size(x):
        return attend(x, x, x).sum()

    return jax.jvp(jax.grad(size), (x,), (x,))


@pytest.mark.parametrize("shape", [(3, 5, 4), (3, 2, 5, 4)])
def test_forms_match_numpy(shape):
    operands = batch(*shape)
    for form in (attend, attention._xla):
        y = jax.jit(form)(*operands)
        np.testing.assert_allclose(y, softmax_attention(*operands), rtol=0, atol=1e-5)


def test_bfloat16_logits_are_not_rounded():
    # The logits are 1024 and 1025, which are one number in bfloat16.
    q, k, v = (
        jnp.bfloat16(np.array([a])) for a in ([[32, 1]], [[32, 0], [32, 1]], [[0, 0], [1, 1]])
    )
    assert float(jax.jit(attend)(q, k, v)[0, 0, 0]) == pytest.approx(
        1 / (1 + np.exp(-(0.5**0.5))), abs=2**-8
    )


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_both_modes_of_differentiation_lower(platform, dtype):
    text = lowered(derivatives, batch(2, 4, 8).astype(dtype), platform=platform)
    assert (FENCE in text) == (platform == "cpu")


def test_cudnn_runs_only_where_it_can(monkeypatch):
    monkeypatch.setattr(attention, "_has_cudnn", lambda: True)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91100)

    def uses_cudnn(use, size=16, dtype=jnp.bfloat16, platform="cuda"):
        x = batch(2, 6, size).astype(dtype)
        return CUDNN in lowered(lambda x: use(x), x, platform=platform)

    def plain(x):
        return attend(x, x, x)

    assert uses_cudnn(plain)
    assert not uses_cudnn(plain, size=12)
    assert not uses_cudnn(plain, size=256)
    assert not uses_cudnn(plain, dtype=np.float32)
    assert not uses_cudnn(plain, platform="cpu")
    assert not uses_cudnn(derivatives)
    assert not uses_cudnn(jax.vmap(plain))
    assert not uses_cudnn(jax.vmap(derivatives))
