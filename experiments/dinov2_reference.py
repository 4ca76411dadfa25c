"""Record what transformers' DINOv2 computes, so that the tests need no PyTorch.

With torch and transformers installed, from the repository's root:

    python -m experiments.dinov2_reference
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.numpy import load_file
from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

from tests.nn import dinov2_cases as cases
from tests.nn.checkpoints import seeded_weights


def pixels(folder: Path) -> np.ndarray:
    files = [a[0, ..., 0] if a.shape[3] == 1 else a[0] for a in cases.images()]
    processor = BitImageProcessorPil.from_pretrained(folder)
    return np.stack(processor([Image.fromarray(a) for a in files]).pixel_values).transpose(
        0, 2, 3, 1
    )


def features(folder: Path) -> np.ndarray:
    net = Dinov2Model.from_pretrained(folder).eval()
    with torch.no_grad():
        return net(torch.tensor(pixels(folder)).permute(0, 3, 1, 2)).pooler_output.numpy()


def record(folder: Path) -> dict[str, np.ndarray]:
    Dinov2Model(Dinov2Config.from_dict(cases.TINY)).save_pretrained(folder)
    shapes = {name: a.shape for name, a in load_file(folder / "model.safetensors").items()}
    tensors = seeded_weights(shapes)
    return {
        "small.features": features(cases.small()),
        "tiny.shapes": np.array(json.dumps(shapes).encode()),
        "tiny.features": features(cases.write_tiny(folder, tensors=tensors)),
        "tiny.pixels": pixels(folder),
        "other.pixels": pixels(
            cases.write_tiny(folder, tensors=tensors, processor=cases.OTHER_PROCESSOR)
        ),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        np.savez_compressed(cases.REFERENCE, **record(Path(scratch)))
