"""DINOv2 folders and images, and what transformers computes from them.

`experiments/dinov2_reference.py` records the outputs, and the tiny model's tensor shapes.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

from tests.nn.checkpoints import seeded_weights

REFERENCE = Path(__file__).with_name("dinov2_reference.npz")

# The giant's feed-forward layer. Its 4 × 4 positions shrink one way and grow the other, and the
# patch divides neither side of the crop, which is wider than some resized images.
TINY = {
    "model_type": "dinov2",
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 12,
    "patch_size": 3,
    "use_swiglu_ffn": True,
}
TINY_PROCESSOR = {"size": {"shortest_edge": 13}, "crop_size": {"height": 10, "width": 16}}
OTHER_PROCESSOR = {
    "size": {"height": 9, "width": 7},
    "resample": 2,
    "do_center_crop": False,
    "do_normalize": False,
}


def images():
    """Batches of one: small, grey and tall, and large and wide."""
    random = np.random.RandomState(0)
    shapes = [(32, 32, 3), (45, 28, 1), (301, 463, 3)]
    return [random.randint(0, 256, (1, *shape), np.uint8) for shape in shapes]


def small():
    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download("facebook/dinov2-small", allow_patterns=patterns))


def recorded(name):
    with np.load(REFERENCE) as reference:
        return reference[name]


def tiny_weights():
    return seeded_weights(json.loads(recorded("tiny.shapes").item()))


def write_tiny(folder, *, tensors=None, processor=TINY_PROCESSOR, **changes):
    """Write the tiny model as `save_pretrained` would, with any `changes` to its config."""
    (folder / "config.json").write_text(json.dumps(TINY | changes))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    save_file(tiny_weights() if tensors is None else tensors, folder / "model.safetensors")
    return folder
