"""The settings of a training run, which are also the `train` section of a config."""

import dataclasses
import math
from typing import Any

from diffuse_jax.errors import UsageError, check_count

# Changing these leaves the weights at every step as they were, so a resumed run may.
_FREE = ("steps", "checkpoint_every", "keep", "log_every")


@dataclasses.dataclass
class TrainSettings:
    """No setting depends on `steps`, so a finished run can be extended by raising it."""

    steps: int = 10_000
    batch_size: int = 128
    learning_rate: float = 1e-3
    warmup_steps: int = 100
    decay_steps: int | None = None
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    ema: list[float] = dataclasses.field(default_factory=lambda: [0.999])
    label_dropout: float = 0.1
    checkpoint_every: int = 1000
    keep: int | None = 3
    log_every: int = 50

    def check(self) -> None:
        for name in ("steps", "checkpoint_every", "log_every"):
            check_count(f"train.{name}", getattr(self, name))
        check_count("train.batch_size", self.batch_size, 1, 2**24)
        check_count("train.warmup_steps", self.warmup_steps, 0)
        if self.keep is not None:
            check_count("train.keep", self.keep)
        if self.decay_steps is not None:
            check_count("train.decay_steps", self.decay_steps, self.warmup_steps + 1)
        rates = self.ema if isinstance(self.ema, list | tuple) else [math.nan]
        rules = {
            "learning_rate": (0 < self.learning_rate < math.inf, "above 0"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "0 or more"),
            "clip_norm": (self.clip_norm > 0, "above 0"),
            "label_dropout": (0 <= self.label_dropout <= 1, "from 0 to 1"),
            "ema": (
                all(isinstance(rate, float) and 0 < rate < 1 for rate in rates),
                "a list of rates between 0 and 1",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise UsageError(f"train.{name} must be {rule}, got {getattr(self, name)!r}.")

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share."""
        return {k: v for k, v in dataclasses.asdict(self).items() if k not in _FREE}
