"""`diffuse-jax invert`, and the file of latents that it writes for `diffuse-jax sample`."""

import argparse
from typing import Any

import jax
import numpy as np

from diffuse_jax.analysis.distances import rms_error
from diffuse_jax.data.files import reading
from diffuse_jax.errors import UsageError
from diffuse_jax.launch import common, inputs, pictures
from diffuse_jax.launch.results import Results
from diffuse_jax.models import Model
from diffuse_jax.sampling import solve
from diffuse_jax.sampling.plan import Plan
from diffuse_jax.sampling.scan import prepare
from diffuse_jax.sampling.schedule import default_grid, require_invertible, resolve, schedule

FORMAT = 1


def invert(args: argparse.Namespace) -> None:
    model = common.open_model(args)
    x, label = inputs.read_examples(args.input, model), common.chosen_label(model, args)
    sampler = resolve(model.process, args.sampler or "bdia")
    grid = default_grid(model.process, sampler, args.grid) or model.process.default_grid
    method, times = schedule(model.process, sampler, args.steps, None, None, grid)
    require_invertible(method)
    results = Results(args, model, "latents")

    size, steps = args.batch_size or common.usual_batch(model.shape), len(times) - 1
    total = 2 * method.nfe * -(-len(x) // size) if isinstance(method, Plan) else None
    model, state = prepare(model), model.units.from_data(x)
    with common.progress_bar("invert", "call", total=total) as bar:
        options: Any = {"grid": grid, "cond": label, "batch_size": size, "progress": bar.update}
        latents = solve.invert(model, state, sampler, steps, **options)
        back = np.asarray(solve.solve(model, latents, sampler, steps, **options))
        bar.total = bar.n

    made = {"format": FORMAT, "sampler": str(sampler), "steps": steps, "grid": grid}
    results.save(*jax.tree.leaves(latents), **made, **({} if label is None else {"label": label}))
    shown = pictures.to_uint8(back) if model.units.image else model.units.to_data(back)
    pictures.save_overview(model, shown, results.folder / "round-trip.png")
    print(f"Wrote {results.file}. The round trip's RMS error is {rms_error(back, state):.1e}.")


def read_latents(args: argparse.Namespace, model: Model) -> tuple[Any, np.ndarray | None]:
    """The latents and their label. Settings that `args` leaves open become the inversion's."""
    with reading(args.latents), np.load(args.latents) as file:
        if file.get("format") != FORMAT:
            raise UsageError(f"{args.latents} is not a file of this release's diffuse-jax invert.")
        states = tuple(model.check_batch(file[name]) for name in file.files if name[:4] == "arr_")
        for name in ("sampler", "steps", "grid"):
            made, given = file[name].item(), getattr(args, name)
            if len(states) == 2 and (given not in (None, made) or args.nfe):
                raise UsageError(f"This pair of latents retraces only its own --{name} {made}.")
            if given is None and not (name == "steps" and args.nfe):
                setattr(args, name, made)
        if args.label is None and "label" in file:
            args.label = int(file["label"][0])
    return states if len(states) == 2 else states[0], common.chosen_label(model, args)
