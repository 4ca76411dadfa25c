"""The DiT and DDPM++ against NumPy, and the sizes of published networks."""

import itertools

import jax
import numpy as np
import pytest

from diffuse_jax import nn
from tests.nn.seeded import T, abstract, batch, build, dense, embed, run, self_attention, silu

CIFAR = {"channels": [128, 256, 256, 256], "attention": [1], "groups": 32}
SCORE_SDE = CIFAR | {"blocks": 4, "style": "ddpm++"}
XL = {"classes": 1000, "width": 1152, "depth": 28, "heads": 16, "out_channels": 8}


@pytest.mark.parametrize(
    ("kind", "channels", "options", "count"),
    [
        (nn.UNet, 3, CIFAR | {"blocks": 2}, 35_746_307),
        (nn.UNet, 3, SCORE_SDE, 61_804_419),
        (nn.UNet, 3, SCORE_SDE | {"channels": [256] * 3, "stem_channels": 128}, 55_732_739),
        # The authors' count includes their fixed table of 256 positions.
        (nn.DiT, 4, XL, 675_129_632 - 256 * 1152),
    ],
    ids=["ddpm", "score-sde", "edm", "dit-xl/2"],
)
def test_parameter_counts(kind, channels, options, count):
    _, params = abstract(kind, (32, 32, channels), **options)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def numpy_dit(params, x, cond, patch, heads):
    def modulate(h, shift, scale):
        centred = h - h.mean(-1, keepdims=True)
        return centred / np.sqrt(h.var(-1, keepdims=True) + 1e-6) * (1 + scale) + shift

    def gelu(h):
        return h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))

    angles = T[:, None] * 1e4 ** (-np.arange(128) / 128)
    context = embed(params["embedding"], [np.cos(angles), np.sin(angles)])
    context = silu(context + params["embedding"]["labels"][cond + 1])[:, None]
    (_, height, width, _), (a, b) = x.shape, patch
    x = np.pad(x, ((0, 0), (0, -height % a), (0, -width % b), (0, 0)))
    places = list(itertools.product(range(x.shape[1] // a), range(x.shape[2] // b)))
    windows = [np.s_[:, i * a : i * a + a, j * b : j * b + b] for i, j in places]
    h = dense(params["stem"], np.stack([x[window].reshape(3, -1) for window in windows], 1))
    omega = 1e4 ** -np.arange(0, 1, 4 / h.shape[-1])
    h = h + [np.hstack([f(n * omega) for n in (j, i) for f in (np.sin, np.cos)]) for i, j in places]
    for block in params["blocks"].values():
        m = np.split(dense(block["modulation"], context), 6, -1)
        h = h + m[2] * self_attention(block["attention"], modulate(h, m[0], m[1]), heads)
        hidden = gelu(dense(block["mlp"]["expand"], modulate(h, m[3], m[4])))
        h = h + m[5] * dense(block["mlp"]["contract"], hidden)
    h = dense(params["head"], modulate(h, *np.split(dense(params["modulation"], context), 2, -1)))
    y = np.zeros((*x.shape[:3], h.shape[-1] // (a * b)))
    for index, window in enumerate(windows):
        y[window] = h[:, index].reshape(3, a, b, -1)
    return y[:, :height, :width]


@pytest.mark.parametrize(
    ("shape", "image", "patch", "options"),
    [
        ((3, 5, 2), (3, 5, 2), (2, 2), {"heads": 2, "depth": 2, "out_channels": 4}),
        ((17,), (17, 1, 1), (2, 1), {"heads": 1, "depth": 1}),
    ],
)
def test_dit_against_numpy(shape, image, patch, options):
    apply, params = build(nn.DiT, shape, classes=4, width=8, **options)
    cond = np.array([3, -1, 0])
    y = run(apply, params, batch(*shape), T, cond)
    expected = numpy_dit(params, batch(*image), cond, patch, options["heads"])
    np.testing.assert_allclose(y, expected.reshape(y.shape), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "out_channels", "expected"),
    [((7,), None, (7,)), ((7,), 2, (7, 2)), ((7, 3), None, (7, 3)), ((7, 1, 1), None, (7, 1, 1))],
)
def test_dit_output_shapes(shape, out_channels, expected):
    apply, params = abstract(nn.DiT, shape, width=8, depth=1, out_channels=out_channels)
    assert jax.eval_shape(apply, params, batch(*shape), T).shape == (3, *expected)


def numpy_ddpm_plus_plus(params, x):
    """Two levels of one block, with attention at level 0 and two groups."""

    def norm(layer, h):
        g = h.reshape(3, -1, 2, h.shape[-1] // 2)
        g = (g - g.mean((1, 3), keepdims=True)) / np.sqrt(g.var((1, 3), keepdims=True) + 1e-6)
        return g.reshape(h.shape) * layer["scale"] + layer["bias"]

    def conv(layer, h):
        padded = np.pad(np.float64(h), ((0, 0), (1, 1), (1, 1), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        return np.einsum("bhwcij,ijco->bhwo", windows, layer["kernel"]) + layer["bias"]

    def residual(layer, x, resize=None):
        h = silu(norm(layer["norm1"], x))
        if resize:
            x, h = resize(x), resize(h)
        h = conv(layer["conv1"], h) + dense(layer["context"], context)[:, None, None]
        h = conv(layer["conv2"], silu(norm(layer["norm2"], h)))
        return (h + (dense(layer["shortcut"], x) if resize or h.shape != x.shape else x)) / 2**0.5

    def attention(level, x):
        layer = level["attention"]["0"]
        h = norm(layer["norm"], x).reshape(3, -1, x.shape[-1])
        return (x + self_attention(layer, h, 1).reshape(x.shape)) / 2**0.5

    def ascend(level, h):
        for layer in level["blocks"].values():
            h = residual(layer, np.concatenate([h, skips.pop()], -1))
        return h

    def pool(h):
        return sum(h[:, i::2, j::2] for i in (0, 1) for j in (0, 1)) / 4

    angles = T[:, None] * 1e4 ** (-np.arange(16) / 15)
    context = silu(embed(params["embedding"], [np.sin(angles), np.cos(angles)]))
    (top, bottom), middle, up = params["down"].values(), params["middle"], params["up"]
    skips = [conv(params["stem"], x)]
    skips.append(attention(top, residual(top["blocks"]["0"], skips[-1])))
    skips.append(residual(top["resample"], skips[-1], pool))
    skips.append(residual(bottom["blocks"]["0"], skips[-1]))
    h = attention(middle, residual(middle["blocks"]["0"], skips[-1]))
    h = ascend(up["1"], residual(middle["blocks"]["1"], h))
    h = residual(up["1"]["resample"], h, lambda h: np.kron(h, np.ones((1, 2, 2, 1))))
    return conv(params["head"], silu(norm(params["norm"], attention(up["0"], ascend(up["0"], h)))))


def test_ddpm_plus_plus_against_numpy():
    options = {"channels": [4, 4], "stem_channels": 2, "attention": [0], "groups": 2}
    apply, params = build(nn.UNet, (4, 4, 1), style="ddpm++", dropout=0.1, **options)
    x = batch(4, 4, 1)
    expected = numpy_ddpm_plus_plus(params, x)
    np.testing.assert_allclose(run(apply, params, x, T), expected, rtol=0, atol=1e-5)
