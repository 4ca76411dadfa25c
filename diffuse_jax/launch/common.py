"""What the commands share."""

import argparse
import itertools
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from diffuse_jax.errors import UsageError
from diffuse_jax.models import DECODERS, Model
from diffuse_jax.models.guidance import classifier_free
from diffuse_jax.models.wrappers import clip, threshold
from diffuse_jax.storage.load import load


def progress_bar(description: str, unit: str, **options: Any) -> Any:
    """A bar with the time remaining. In a log file, it prints a line now and then."""
    interval = 0.2 if sys.stderr.isatty() else 20.0
    return tqdm(desc=description, unit=unit, mininterval=interval, maxinterval=60, **options)


def open_model(args: argparse.Namespace) -> Model:
    model = load(args.model, ema=args.ema)
    if args.decoder is not None:
        model = model.replace(decode=DECODERS[args.decoder])
    if args.guidance is not None:
        options: Any = {
            "rescale": args.rescale or 0.0,
            "interval": args.interval or (0.0, math.inf),
        }
        model = classifier_free(model, args.guidance, **options)
    if args.threshold is not None:
        model = threshold(model, args.threshold)
    return clip(model) if args.clip else model


def is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) <= 64


def usual_batch(shape: tuple[int, ...]) -> int:
    return 4096 if is_small(shape) else 16


def each_label_in_turn(model: Model, n: int) -> np.ndarray | None:
    return None if model.classes is None else np.arange(n, dtype=np.int32) % model.classes


def chosen_label(model: Model, args: argparse.Namespace) -> np.ndarray | None:
    """--label as one row of a condition."""
    if args.label is None:
        if args.guidance is not None and (args.input or getattr(args, "latents", None)):
            raise UsageError("Guidance needs a class to guide towards. Add --label.")
        return None
    if model.classes is None:
        raise UsageError("--label needs a model trained with data.conditional=true.")
    return np.asarray(model.check_cond(args.label, 1))


def new_folder(parent: str, model: str) -> Path:
    """The first of parent/NAME, parent/NAME-2, ... that does not exist."""
    name = Path(model).resolve().name
    paths = (Path(parent, name if i == 1 else f"{name}-{i}") for i in itertools.count(1))
    return next(path for path in paths if not path.exists())
