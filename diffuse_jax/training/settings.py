"""The settings of a training run, which are also the `train` section of a config."""

import dataclasses
import math
from typing import Any

from diffuse_jax.errors import UsageError, check_count, unknown

# Changing these leaves the weights at every step as they were, to rounding, so a resumed run may.
_FREE = (
    *("steps", "checkpoint_every", "keep", "log_every", "evaluate_every", "tensorboard"),
    *("accumulate", "parallel"),
)
CHOICES = {
    "decay": ("cosine", "linear", "inverse-sqrt"),
    "weighting": ("target", "simple", "elbo", "min-snr", "edm"),
    "times": ("uniform", "log-normal"),
    "precision": ("float32", "bfloat16"),
    "parallel": ("data", "sharded", "pmap"),
}


@dataclasses.dataclass
class TrainSettings:
    """No setting depends on `steps`, so a finished run can be extended by raising it."""

    steps: int = 10_000
    batch_size: int = 128
    flip: bool = False
    label_dropout: float = 0.1

    weighting: str = "target"
    min_snr_gamma: float = 5.0
    variance_weight: float = 1.0
    times: str = "uniform"
    log_noise_mean: float = -1.2
    log_noise_std: float = 1.2
    stratified: bool = False

    learning_rate: float = 1e-3
    warmup_steps: int = 100
    decay: str = "cosine"
    decay_steps: int | None = None
    betas: list[float] = dataclasses.field(default_factory=lambda: [0.9, 0.999])
    weight_decay: float = 0.0
    clip_norm: float | None = 1.0
    ema: list[float] = dataclasses.field(default_factory=lambda: [0.999])

    precision: str = "float32"
    accumulate: int = 1
    parallel: str = "data"

    checkpoint_every: int = 1000
    keep: int | None = 3
    log_every: int = 50
    evaluate_every: int | None = 1000
    tensorboard: bool = True

    def check(self) -> None:
        for name in ("steps", "checkpoint_every", "log_every", "accumulate"):
            check_count(f"train.{name}", getattr(self, name))
        check_count("train.batch_size", self.batch_size, 1, 2**24)
        check_count("train.warmup_steps", self.warmup_steps, 0)
        for name, low in {
            "keep": 1,
            "evaluate_every": 1,
            "decay_steps": self.warmup_steps + 1,
        }.items():
            if getattr(self, name) is not None:
                check_count(f"train.{name}", getattr(self, name), low)
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(f"train.{name}", getattr(self, name), choices)
        rules = {
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "0 or more"),
            "variance_weight": (0 <= self.variance_weight < math.inf, "0 or more"),
            "clip_norm": (self.clip_norm is None or self.clip_norm > 0, "above 0, or null"),
            "min_snr_gamma": (0 < self.min_snr_gamma < math.inf, "above 0"),
            "log_noise_mean": (math.isfinite(self.log_noise_mean), "finite"),
            "log_noise_std": (0 < self.log_noise_std < math.inf, "above 0"),
            "label_dropout": (0 <= self.label_dropout <= 1, "from 0 to 1"),
            "ema": (_are_rates(self.ema), "a list of rates between 0 and 1"),
            "betas": (_are_betas(self.betas), "two rates, 0 or more and below 1"),
            "accumulate": (self.batch_size % self.accumulate == 0, "a divisor of train.batch_size"),
            "decay_steps": (
                self.decay_steps is not None or self.decay == "cosine",
                f"set for train.decay={self.decay}",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise UsageError(f"train.{name} must be {rule}, got {getattr(self, name)!r}.")

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share."""
        return {k: v for k, v in dataclasses.asdict(self).items() if k not in _FREE}


def _are_betas(betas: Any) -> bool:
    pair = isinstance(betas, list | tuple) and len(betas) == 2
    return pair and _are_rates([beta for beta in betas if beta != 0])


def _are_rates(rates: Any) -> bool:
    return isinstance(rates, list | tuple) and all(
        isinstance(r, float) and 0 < r < 1 for r in rates
    )
