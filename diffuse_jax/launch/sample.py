"""`diffuse-jax sample`."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from diffuse_jax.errors import RunError, UsageError
from diffuse_jax.launch import common, pictures
from diffuse_jax.models import Model
from diffuse_jax.sampling import solve
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.scan import prepare
from diffuse_jax.sampling.schedule import DEFAULT_SAMPLER, schedule
from diffuse_jax.storage.files import read_json, replacing, write_text
from diffuse_jax.storage.run import differences

MAX_BYTES = 2**34


def sample(args: argparse.Namespace) -> None:
    model = common.open_model(args)
    n = args.n or common.usual_batch(model.shape)
    size = min(n, args.batch_size or common.usual_batch(model.shape))
    dtype = np.dtype(np.uint8 if model.units.image else np.float32)
    if n * int(np.prod(model.shape)) * dtype.itemsize > MAX_BYTES:
        raise UsageError(f"{n:,} samples pass the limit of 16 GiB. Split them over several seeds.")
    sampler = args.sampler or DEFAULT_SAMPLER
    method, _ = schedule(model.process, sampler, args.steps, args.nfe, None, args.grid)
    batches = -(-n // size)
    labels = _labels(model, args.label, batches * size)
    out = args.out or common.new_folder("samples", args.model)
    settings = {"model": args.model, "weights": _fingerprint(model), "n": n, "sampler": sampler}
    settings |= {k: getattr(args, k) for k in ("steps", "nfe", "grid", "seed", "label", "clip")}
    _claim(out, settings, args.overwrite)

    model, key = prepare(model), jax.random.key(args.seed)
    samples = np.empty((n, *model.shape), dtype)
    total = batches * method.nfe if isinstance(method, Plan) else None
    with common.progress_bar("sample", "call", total=total) as bar:
        for done, first in enumerate(range(0, n, size), 1):
            x = solve.sample(
                model,
                key,
                size,
                sampler,
                args.steps,
                nfe=args.nfe,
                grid=args.grid,
                cond=None if labels is None else labels[first : first + size],
                first=first,
                progress=bar.update,
            )
            x = np.asarray(x)[: n - first]
            if not np.isfinite(x).all():
                raise RunError("The samples are not finite. Take more steps, or check the model.")
            samples[first : first + size] = pictures.to_uint8(x) if model.units.image else x
            bar.total = total or bar.n * batches // done

    with replacing(out / "samples.npz") as file:
        np.savez(file, samples, *(() if labels is None else (labels[:n],)))
    write_text(out / "settings.json", json.dumps(settings, indent=1) + "\n")
    pictures.save_overview(samples, out / "grid.png")
    print(f"Wrote {n} samples to {out / 'samples.npz'} and {out / 'grid.png'}.")


def _labels(model: Model, label: int | None, n: int) -> np.ndarray | None:
    if label is None:
        return common.each_label_in_turn(model, n)
    if model.classes is None:
        raise UsageError("--label needs a model trained with data.conditional=true.")
    model.check_cond(label, 1)
    return np.full(n, label, np.int32)


def _fingerprint(model: Model) -> str:
    """Tells a run from the same run trained further. A few values of each array are enough."""
    values = (np.asarray(leaf).ravel()[:64].tobytes() for leaf in jax.tree.leaves(model))
    return hashlib.sha256(b"".join(values)).hexdigest()[:16]


def _claim(out: Path, settings: dict[str, Any], overwrite: bool) -> None:
    """Samples can cost hours, so only the same ones are replaced unasked."""
    if (out / "samples.npz").exists() and not overwrite:
        record = out / "settings.json"
        changes = differences(read_json(record), settings) if record.exists() else ["unknown"]
        if changes:
            raise UsageError(
                f"{out} holds samples with other settings ({'; '.join(changes)}). Choose another "
                "--out, or add --overwrite."
            )
    out.mkdir(parents=True, exist_ok=True)
