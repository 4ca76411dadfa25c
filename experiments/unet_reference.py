"""Record what diffusers' UNet2DModel computes, so that the tests need no PyTorch.

With torch and diffusers installed, from the repository's root:

    python -m experiments.unet_reference
"""

import json

import numpy as np
import torch
from diffusers import UNet2DModel

from tests.nn import checkpoints


def record(case: str) -> dict[str, np.ndarray]:
    net = UNet2DModel.from_config(checkpoints.CASES[case]).eval()
    shapes = {name: list(tensor.shape) for name, tensor in net.state_dict().items()}
    weights = checkpoints.seeded_weights(shapes)
    net.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    x, t, cond = (a if a is None else torch.tensor(a) for a in checkpoints.inputs(case))
    with torch.no_grad():
        output = net(x.permute(0, 3, 1, 2), t, cond).sample.permute(0, 2, 3, 1)
    return {
        f"{case}.shapes": np.array(json.dumps(shapes).encode()),
        f"{case}.output": output.numpy(),
    }


if __name__ == "__main__":
    arrays = {name: value for case in checkpoints.CASES for name, value in record(case).items()}
    np.savez_compressed(checkpoints.REFERENCE, **arrays)
