"""Tiny diffusers UNet folders, with seeded weights, and what PyTorch computes from them.

`experiments/unet_reference.py` records each case's tensor names and shapes, and its output.
"""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

REFERENCE = Path(__file__).with_name("unet_reference.npz")

_BASE = {
    "_class_name": "UNet2DModel",
    "sample_size": 8,
    "in_channels": 3,
    "out_channels": 3,
    "block_out_channels": [8, 16],
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
_ONE_LEVEL = {
    "block_out_channels": [8],
    "down_block_types": ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"],
}
_CHANGES = {
    "default": {},
    # The options of google/ddpm-cifar10-32, and wide enough for Winograd.
    "ddpm": {
        "sample_size": 16,
        "block_out_channels": [32, 32],
        "flip_sin_to_cos": False,
        "freq_shift": 1,
        "downsample_padding": 0,
        "norm_eps": 1e-6,
        "attention_head_dim": None,
    },
    "classes": _ONE_LEVEL
    | {"num_class_embeds": 5, "time_embedding_dim": 12, "act_fn": "gelu", "add_attention": False},
    "learned-variance": _ONE_LEVEL
    | {"out_channels": 6, "resnet_time_scale_shift": "scale_shift", "act_fn": "swish"},
    "middle": _ONE_LEVEL
    | {
        "mid_block_scale_factor": 1.5,
        "attn_norm_num_groups": 2,
        "attention_head_dim": 2,
        "norm_eps": 0.1,
        "center_input_sample": True,
        "act_fn": "mish",
    },
    "no-middle": _ONE_LEVEL
    | {
        "mid_block_type": None,
        "block_out_channels": [9],
        "norm_num_groups": 3,
        "layers_per_block": 2,
        "act_fn": "relu",
        "dropout": 0.1,
    },
    "resnet-resampling": {
        "sample_size": [8, 12],
        "in_channels": 1,
        "out_channels": 1,
        "block_out_channels": [8, 16, 8],
        "down_block_types": ["AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
        "downsample_type": "resnet",
        "upsample_type": "resnet",
    },
}
CASES = {case: _BASE | changes for case, changes in _CHANGES.items()}


def seeded_weights(shapes):
    """Weights of ordinary size for these names and shapes, none of them zero."""
    random = np.random.RandomState(0)
    tensors = {}
    for name, shape in sorted(shapes.items()):
        spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2
        mean = len(shape) == 1 and name.endswith("weight")
        tensors[name] = random.normal(mean, spread, shape).astype(np.float32)
    return tensors


def inputs(case):
    """The (x, t, cond) on which the case's output was recorded. Channels come last."""
    config = CASES[case]
    shape = (2, *np.broadcast_to(config["sample_size"], 2), config["in_channels"])
    x = np.random.RandomState(1).normal(size=shape).astype(np.float32)
    cond = np.array([4, 0]) if "num_class_embeds" in config else None
    return x, np.array([-0.5, 937.25], np.float32), cond


def output(case):
    """PyTorch's output on `inputs(case)`."""
    with np.load(REFERENCE) as reference:
        return reference[f"{case}.output"]


def weights(case):
    """The case's tensors, under diffusers' names."""
    with np.load(REFERENCE) as reference:
        return seeded_weights(json.loads(reference[f"{case}.shapes"].item()))


def write_unet(folder, case="default", *, tensors=None, **changes):
    """Write the case as `save_pretrained` would, with any `changes` to its config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CASES[case] | changes))
    tensors = weights(case) if tensors is None else tensors
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors")
    return folder
