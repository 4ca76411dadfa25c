"""What the PyTorch side shares."""

from typing import Any

import numpy as np
import torch

from experiments.benchmark.timing import ON_GPU, PRECISION

DEVICE, DTYPE = "cuda" if ON_GPU else "cpu", getattr(torch, PRECISION)
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.allow_tf32 = True  # As JAX does by default.


def to_torch(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().to(DEVICE)


def variants(network: Any, eager: bool, **options: Any) -> dict[str, Any]:
    if ON_GPU:
        network = network.to(memory_format=torch.channels_last)
        options["triton.cudagraphs"] = True
    compiled = {} if eager else {"compiled": torch.compile(network, dynamic=False, options=options)}
    return {"eager": network, **compiled}
