"""`diffuse-jax sample`: from noise, from partly noised or masked data, or from latents."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from diffuse_jax.errors import RunError, UsageError
from diffuse_jax.launch import common, inputs, pictures
from diffuse_jax.launch.invert import adopt_settings, read_latents
from diffuse_jax.launch.results import Results
from diffuse_jax.models import Model
from diffuse_jax.sampling import editing, solve
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.scan import prepare
from diffuse_jax.sampling.schedule import schedule

MAX_BYTES = 2**34


class Job(NamedTuple):
    """`draw(model, key, rows, **options)` makes the samples with those indices."""

    draw: Callable[..., Any]
    usual_count: int
    labels: np.ndarray | None


def sample(args: argparse.Namespace) -> None:
    if args.latents:
        adopt_settings(args)
    model = common.open_model(args)
    job = _job(args, model)
    n = args.n or job.usual_count
    size = min(n, args.batch_size or common.usual_batch(model.shape))
    dtype = np.dtype(np.uint8 if model.units.image else np.float32)
    if n * int(np.prod(model.shape)) * dtype.itemsize > MAX_BYTES:
        raise UsageError(f"{n:,} samples pass the limit of 16 GiB. Split them over several seeds.")
    method, _ = schedule(model.process, args.sampler, args.steps, args.nfe, None, args.grid)
    results = Results(args, model, "samples")

    prepared, key, batches = prepare(model), jax.random.key(args.seed), -(-n // size)
    samples = np.empty((n, *model.shape), dtype)
    repeats = 1 if args.nfe else args.resample or 1
    total = batches * method.nfe * repeats if isinstance(method, Plan) else None
    with common.progress_bar("sample", "call", total=total) as bar:
        for done, first in enumerate(range(0, n, size), 1):
            rows = first + np.arange(size)
            cond = _cycle(job.labels, rows)
            x = job.draw(prepared, key, rows, cond=cond, first=first, progress=bar.update)
            x = np.asarray(x)[: n - first]
            if not np.isfinite(x).all():
                raise RunError("The samples are not finite. Take more steps, or check the model.")
            samples[first : first + size] = pictures.to_uint8(x) if model.units.image else x
            bar.total = bar.n * batches // done

    results.save(samples, *(() if job.labels is None else (_cycle(job.labels, np.arange(n)),)))
    pictures.save_overview(model, samples, results.folder / "grid.png")
    print(f"Wrote {n} samples to {results.file} and {results.folder / 'grid.png'}.")


def _job(args: argparse.Namespace, model: Model) -> Job:
    """Also fills in the sampler's settings in `args`, where the job has its own defaults."""

    def how() -> dict[str, Any]:
        names = ("sampler", "steps", "nfe", "grid")
        return {name: getattr(args, name) for name in names if getattr(args, name) is not None}

    labels = common.chosen_label(model, args)
    if args.latents:
        latents = read_latents(args.latents, model)

        def from_latents(model: Model, key: Any, rows: np.ndarray, **options: Any) -> Any:
            x = solve.solve(model, _cycle(latents, rows), key=key, **how(), **options)
            return model.units.to_data(x)

        return Job(from_latents, len(jax.tree.leaves(latents)[0]), labels)
    if args.input is None:
        return Job(
            lambda model, key, rows, **options: solve.sample(
                model, key, len(rows), **how(), **options
            ),
            common.usual_batch(model.shape),
            common.each_label_in_turn(model, model.classes or 0) if labels is None else labels,
        )

    x = inputs.read_examples(args.input, model)
    if args.mask:
        args.sampler = args.sampler or "ddpm"
        mask = np.asarray(editing.check_mask(inputs.read_mask(args.mask), x.shape))
        data: Any = x, mask
        change: Any = functools.partial(
            editing.inpaint, resample=args.resample or 1, jump=args.jump or 1
        )
    else:
        if args.nfe is not None:
            raise UsageError("--strength goes with --steps, not --nfe.")
        data, change = (x,), functools.partial(editing.edit, strength=args.strength)
    return Job(
        lambda model, key, rows, **options: change(
            model, key, *_cycle(data, rows), **how(), **options
        ),
        len(x),
        labels,
    )


def _cycle(tree: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda array: array[rows % len(array)], tree)
