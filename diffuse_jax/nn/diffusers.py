"""Import of diffusers' `UNet2DModel`, in its DDPM form, with no PyTorch."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from diffuse_jax.errors import UsageError, check_count
from diffuse_jax.nn.blocks import Design
from diffuse_jax.nn.checks import check_choice, check_counts, check_optional_count
from diffuse_jax.nn.embedding import Sinusoids
from diffuse_jax.nn.layers import ACTIVATIONS
from diffuse_jax.nn.pure import Apply, Params, split
from diffuse_jax.nn.unet import Backbone

CONFIG = "config.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"

# What diffusers assumes for a key that the file lacks.
_DEFAULTS: dict[str, Any] = {
    "sample_size": None,
    "in_channels": 3,
    "out_channels": 3,
    "center_input_sample": False,
    "time_embedding_dim": None,
    "freq_shift": 0,
    "flip_sin_to_cos": True,
    "down_block_types": ["DownBlock2D"] + 3 * ["AttnDownBlock2D"],
    "up_block_types": 3 * ["AttnUpBlock2D"] + ["UpBlock2D"],
    "block_out_channels": [224, 448, 672, 896],
    "layers_per_block": 2,
    "mid_block_scale_factor": 1,
    "downsample_padding": 1,
    "act_fn": "silu",
    "attention_head_dim": 8,
    "norm_num_groups": 32,
    "attn_norm_num_groups": None,
    "norm_eps": 1e-5,
    "add_attention": True,
    "num_class_embeds": None,
    "dropout": 0.0,
    "num_train_timesteps": None,
}
# Options with few supported values. The first is diffusers' default.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "_class_name": ("UNet2DModel",),
    "time_embedding_type": ("positional",),
    "class_embed_type": (None,),
    "mid_block_type": ("UNetMidBlock2D", None),
    "resnet_time_scale_shift": ("default", "scale_shift"),
    "downsample_type": ("conv", "resnet"),
    "upsample_type": ("conv", "resnet"),
    "downsample_padding": (1, 0),
    "center_input_sample": (False, True),
    "flip_sin_to_cos": (True, False),
    "add_attention": (True, False),
}
# Our parameter names to diffusers' tensor names, applied in order.
_RENAMES = {
    r"^embedding\.time(\d)": r"time_embedding.linear_\1",
    r"^embedding\.labels": "class_embedding.weight",
    r"^stem": "conv_in",
    r"^norm": "conv_norm_out",
    r"^head": "conv_out",
    r"^middle": "mid_block",
    r"^(down|up)\.(\d+)\.resample\.(kernel|bias)": r"\1.\2.resample.conv.\3",
    r"^(down|up)\.(\d+)\.resample": r"\1.\2.\1samplers.0",
    r"^(down|up)\.": r"\1_blocks.",
    r"\.blocks\.": ".resnets.",
    r"\.attention\.": ".attentions.",
    r"\.context\.": ".time_emb_proj.",
    r"\.shortcut\.": ".conv_shortcut.",
    r"\.norm\.": ".group_norm.",
    r"\.(q)uery\.|\.(k)ey\.|\.(v)alue\.": r".to_\1\2\3.",
    r"\.out\.": ".to_out.0.",
    r"\.(kernel|scale)$": ".weight",
}
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class Imported(NamedTuple):
    """A network as `split` gives it, with one example's (H, W, C) and the number of classes."""

    apply: Apply
    params: Params
    shape: tuple[int, ...]
    classes: int | None


def load_unet(folder: Path) -> Imported:
    """Read a folder that holds a `UNet2DModel`'s config and weights. Weights become float32."""
    config, weights = Path(folder) / CONFIG, Path(folder) / WEIGHTS
    try:
        design = _design(_read_config(config))
        apply, abstract = split(nnx.eval_shape(lambda: Backbone(design, nnx.Rngs(0))))
    except UsageError as error:
        raise UsageError(f"Cannot import {config}: {error}") from None
    if not weights.is_file():
        raise UsageError(
            f"{weights} is missing. Other formats are not read: "
            "load the model in diffusers and write it again with save_pretrained."
        )
    try:
        with safe_open(weights, framework="numpy") as file:
            params = _read_params(file, abstract, len(design.channels))
    except (SafetensorError, OSError) as error:
        raise UsageError(f"Cannot read {weights} ({error}). Download or save it again.") from None
    except UsageError as error:
        raise UsageError(
            f"{weights} does not fit its config: {error}. Take both files from the same model."
        ) from None
    return Imported(apply, params, design.shape, design.classes)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        given = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{error}. The folder needs a UNet2DModel's config.") from None
    if not isinstance(given, dict):
        raise UsageError("It holds no JSON object. The folder needs a UNet2DModel's config.")
    defaults = _DEFAULTS | {name: choices[0] for name, choices in _CHOICES.items()}
    config = defaults | given
    for name, choices in _CHOICES.items():
        if config[name] not in choices:
            supported = " or ".join(map(repr, choices))
            raise UsageError(f"{name}={config[name]!r} is not supported, only {supported}.")
    if extra := sorted(name for name in given.keys() - defaults if not name.startswith("_")):
        raise UsageError(f"Unsupported options: {', '.join(extra)}. Delete any that are unused.")
    return config


def _number(config: dict[str, Any], name: str, low: float, high: float = math.inf) -> float:
    value = config[name]
    if not isinstance(value, int | float) or not low < value < high:
        raise UsageError(f"{name} must be a number between {low} and {high}, got {value!r}.")
    return float(value)


def _attention_levels(config: dict[str, Any], way: str, levels: int) -> tuple[int, ...]:
    name, plain = f"{way}_block_types", f"{way.title()}Block2D"
    if not isinstance(config[name], list) or len(config[name]) != levels:
        raise UsageError(f"{name} must list {levels} blocks, as block_out_channels does.")
    kinds = [check_choice(f"{name} entry", kind, (plain, f"Attn{plain}")) for kind in config[name]]
    by_level = kinds if way == "down" else kinds[::-1]
    return tuple(level for level, kind in enumerate(by_level) if kind != plain)


def _design(config: dict[str, Any]) -> Design:
    def count(name: str) -> int:
        return check_count(name, config[name])

    def optional(name: str) -> int | None:
        return check_optional_count(name, config[name])

    size = config["sample_size"]
    size = check_counts("sample_size", size if isinstance(size, list) else [size, size])
    if len(size) != 2:
        raise UsageError(f"sample_size must be a number or [height, width], got {list(size)}.")
    channels = check_counts("block_out_channels", config["block_out_channels"])
    groups, attention_groups = count("norm_num_groups"), optional("attn_norm_num_groups")
    if not channels or any(width % groups for width in channels):
        raise UsageError("block_out_channels must list multiples of norm_num_groups.")
    if channels[-1] % (attention_groups or 1):
        raise UsageError("attn_norm_num_groups must divide the last of block_out_channels.")
    down, up = (_attention_levels(config, way, len(channels)) for way in ("down", "up"))
    scale_shift = config["resnet_time_scale_shift"] == "scale_shift"
    activation = "silu" if config["act_fn"] == "swish" else config["act_fn"]
    shift = _number(config, "freq_shift", -math.inf, channels[0] // 2)
    return Design(
        shape=(*size, count("in_channels")),
        out_channels=count("out_channels"),
        classes=optional("num_class_embeds"),
        channels=channels,
        blocks=count("layers_per_block"),
        attention_down=down,
        attention_up=up,
        groups=groups,
        head_dim=optional("attention_head_dim"),
        activation=check_choice("act_fn", activation, ACTIVATIONS),
        scale_shift=scale_shift,
        sinusoids=Sinusoids(channels[0], shift, bool(config["flip_sin_to_cos"])),
        embedding_dim=optional("time_embedding_dim") or 4 * channels[0],
        middle_attention=bool(config["add_attention"]),
        # With scale_shift, diffusers leaves the middle attention unnormalised by default.
        middle_attention_groups=attention_groups or (None if scale_shift else groups),
        dropout=_number(config, "dropout", 0, 1) if config["dropout"] else 0.0,
        unlabelled=False,
        centre_input=bool(config["center_input_sample"]),
        norm_eps=_number(config, "norm_eps", 0),
        middle=config["mid_block_type"] is not None,
        middle_divisor=_number(config, "mid_block_scale_factor", 0),
        down_padding=(int(config["downsample_padding"]), 1),
        # Only diffusers' attention blocks heed these two options.
        residual_down=down if config["downsample_type"] == "resnet" else (),
        residual_up=up if config["upsample_type"] == "resnet" else (),
    )


def _tensor_name(path: tuple[str, ...], levels: int) -> str:
    if path[0] == "up":  # diffusers counts these from the bottom
        path = ("up", str(levels - 1 - int(path[1])), *path[2:])
    name = ".".join(path)
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _read_params(file: Any, abstract: Params, levels: int) -> Params:
    shapes = {path: leaf.shape for path, leaf in flatten_dict(abstract).items()}
    paths = {_tensor_name(path, levels): path for path in shapes}
    stored: dict[str, str] = {}
    for name in file.keys():  # noqa: SIM118 (the file is not iterable)
        modern = ".".join(_OLD_NAMES.get(part, part) for part in name.split("."))
        if stored.setdefault(modern, name) != name:
            raise UsageError(f"{name} and {stored[modern]} are two names of one tensor")
    faults = {
        "missing": sorted(paths.keys() - stored.keys()),
        "unexpected": sorted(stored[name] for name in stored.keys() - paths.keys()),
    }
    if any(faults.values()):
        raise UsageError("; ".join(_listing(*fault) for fault in faults.items() if fault[1]))
    return unflatten_dict(
        {path: _read_tensor(file, stored[name], path, shapes[path]) for name, path in paths.items()}
    )


def _listing(fault: str, names: list[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return f"{fault} tensors {', '.join(names[:most])}{rest}"


def _read_tensor(file: Any, name: str, path: tuple[str, ...], shape: tuple[int, ...]) -> jax.Array:
    # PyTorch's kernels are (out, in, ...), ours (..., in, out); its shortcuts are 1×1 convolutions.
    is_kernel = path[-1] == "kernel"
    expected = (shape[-1], shape[-2], *shape[:-2]) if is_kernel else shape
    if path[-2:] == ("shortcut", "kernel"):
        expected = (*expected, 1, 1)
    header = file.get_slice(name)
    if tuple(header.get_shape()) != expected:
        raise UsageError(f"{name} has shape {tuple(header.get_shape())}, not {expected}")
    if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
        raise UsageError(f"{name} has type {header.get_dtype()}, not a float of 16 bits or more")
    tensor = file.get_tensor(name)
    if is_kernel:
        tensor = np.moveaxis(tensor, (0, 1), (-1, -2)).reshape(shape)
    return jax.device_put(np.ascontiguousarray(tensor, np.float32))
