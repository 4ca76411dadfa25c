"""Reads each step's metrics a little late, so that the device never waits for the host."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diffuse_jax.errors import RunError
from diffuse_jax.training.logbook import Logbook
from diffuse_jax.training.settings import TrainSettings
from diffuse_jax.training.step import Metrics

MAX_FAILURES = 10
LAG = 2


class Monitor:
    """Logs means over `log_every` steps, and stops a run whose steps keep failing."""

    def __init__(
        self,
        logbook: Logbook | None,
        settings: TrainSettings,
        on_step: Callable[[int, float], Any] | None,
    ) -> None:
        self.logbook, self.settings, self.on_step = logbook, settings, on_step
        self.pending: collections.deque[tuple[int, Metrics]] = collections.deque()
        self.window: list[dict[str, float]] = []
        self.since = time.perf_counter()
        self.failures = 0

    def add(self, step: int, metrics: Metrics, flush: bool) -> None:
        self.pending.append((step, metrics))
        while len(self.pending) > (0 if flush else LAG):
            self._read(*self.pending.popleft())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time in the block does not count against the throughput."""
        started = time.perf_counter()
        yield
        self.since += time.perf_counter() - started

    def _read(self, step: int, metrics: Metrics) -> None:
        values = {name: float(value) for name, value in metrics.items()}
        self.failures = 0 if _finite(values) else self.failures + 1
        # A run must not end on a streak either. One bad batch at the end is no streak.
        if self.failures >= (min(2, step) if step == self.settings.steps else MAX_FAILURES):
            raise RunError(
                f"The loss or its gradient was not finite in {self.failures} steps in a row, up "
                f"to step {step}. Those steps changed nothing, and any checkpoint is from before "
                "them. Check the data, or lower train.learning_rate."
            )
        self.window.append(values)
        if self.on_step is not None:
            self.on_step(step, values["loss"])
        if step % self.settings.log_every == 0 or step == self.settings.steps:
            self._log(step)

    def _log(self, step: int) -> None:
        good, now = list(filter(_finite, self.window)), time.perf_counter()
        means = {k: float(np.mean([v[k] for v in good])) if good else None for k in self.window[0]}
        speed = len(self.window) * self.settings.batch_size / (now - self.since)
        if self.logbook is not None:
            skipped = len(self.window) - len(good)
            self.logbook.log(
                step, {**means, "skipped": skipped, "examples_per_second": round(speed, 1)}
            )
        self.window, self.since = [], now


def _finite(values: dict[str, float]) -> bool:
    return all(map(math.isfinite, values.values()))
