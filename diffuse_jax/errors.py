"""Refusals: errors that the user can mend, whose message names the cause and the remedy."""

import difflib
from collections.abc import Iterable
from numbers import Integral


class UsageError(ValueError):
    """Bad input. The command line prints the message without a traceback."""


class RunError(RuntimeError):
    """Work that started and cannot finish, such as a diverged run or a failed save."""


def unknown(kind: str, name: object, known: Iterable[str], meant: str | None = None) -> UsageError:
    """The refusal of a name, with the nearest known one."""
    known = sorted(known)
    close = [meant] if meant else difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(known) or 'none'}.")


def check_count(name: str, value: object, low: int = 1, high: int = 2**31 - 1) -> int:
    """`value` as an int, if it is a whole number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise UsageError(f"{name} must be a whole number from {low} to {high:,}, got {value!r}.")
    return int(value)
