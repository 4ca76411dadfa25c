"""Refusals that the networks share: of options when built, of inputs when called."""

from collections.abc import Iterable, Sequence
from numbers import Real

import jax

from diffuse_jax.errors import UsageError, check_count, unknown


def check_counts(name: str, values: object, low: int = 1, high: int = 2**31 - 1) -> tuple[int, ...]:
    """`values` as a tuple of ints, if it is a sequence of whole numbers in [low, high]."""
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise UsageError(f"{name} must be a list of whole numbers, got {values!r}.")
    return tuple(check_count(f"Each entry of {name}", value, low, high) for value in values)


def check_optional_count(name: str, value: object) -> int | None:
    return None if value is None else check_count(name, value)


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise unknown(name, value, choices)
    return value


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, got {value!r}.")
    return value


def check_dropout(rate: object) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < 1:
        raise UsageError(f"dropout must be a number from 0 up to but not 1, got {rate!r}.")
    return float(rate)


def check_batch(shape: tuple[int, ...], x: jax.Array, **per_example: jax.Array | None) -> None:
    """Refuse an `x` that is no batch of `shape`, or an argument without one entry an example."""
    if x.ndim == 0 or x.shape[1:] != shape:
        raise UsageError(
            f"This network takes a batch of examples of shape {shape}, got x of shape {x.shape}. "
            "Put the batch first and the channels last."
        )
    for name, value in per_example.items():
        if value is not None and getattr(value, "shape", ()) != x.shape[:1]:
            raise UsageError(
                f"{name} must be an array of shape {x.shape[:1]}, one entry for each example, "
                f"got {getattr(value, 'shape', type(value).__name__)}."
            )
