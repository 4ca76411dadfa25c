"""`diffuse-jax compare`, and the comparison that ends `diffuse-jax run`."""

import argparse
import dataclasses
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from diffuse_jax.analysis import comparison
from diffuse_jax.data import Dataset, open_dataset
from diffuse_jax.errors import UsageError
from diffuse_jax.launch import common, report
from diffuse_jax.launch.config import CompareConfig
from diffuse_jax.models import Model, Units
from diffuse_jax.sampling.scan import prepare
from diffuse_jax.sampling.solution import Solution
from diffuse_jax.sampling.solve import sample
from diffuse_jax.storage.files import write_text
from diffuse_jax.storage.run import RunFolder
from diffuse_jax.training.loop import in_units

# One sampler for each formulation, whose path the report draws if it is among those compared.
_FORMULATIONS = ("sde", "ode", "ddpm", "ddim", "f-pndm")


def compare(args: argparse.Namespace, settings: CompareConfig) -> None:
    model = common.open_model(args)
    check(model, settings)
    run = RunFolder(args.model) if RunFolder(args.model).exists() else None
    data = open_dataset(args.data) if args.data else _own_data(run)
    if data is not None and data.shape != model.shape:
        raise UsageError(f"The model has shape {model.shape}, but the data {data.shape}.")
    out = args.out or (Path(args.model) if run else common.new_folder("samples", args.model))
    write_report(model, args.model, settings, args.seed, out, data, run)


def check(model: Model, settings: CompareConfig) -> None:
    settings = _complete(model, settings)
    comparison.cells(model.process, settings.samplers, settings.nfe, settings.tolerances)


def write_report(
    model: Model,
    title: str,
    config: CompareConfig,
    seed: int,
    out: Path,
    data: Dataset | None,
    run: RunFolder | None,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    settings, key, model = _complete(model, config), jax.random.key(seed), prepare(model)
    examples, labels = None, common.each_label_in_turn(model, settings.n)
    if data is not None:
        size = 2 * max(settings.n, _target_size(model))
        batch = in_units(model.units, data, data.batch(seed + 1, 0, size))
        examples = batch.x
        if batch.cond is not None and labels is not None:
            labels = batch.cond[: settings.n]  # The classes in the data's own proportions.

    def track(cells: list[comparison.Cell]) -> Iterator[comparison.Cell]:
        # An adaptive solve's calls are not known ahead, so the bar assumes a usual number.
        costs = [cell.budget or 60 for cell in cells]
        with common.progress_bar("compare", "call", total=sum(costs)) as bar:
            for cell, cost in zip(cells, costs, strict=True):
                bar.set_postfix_str(f"{cell.name} {cell.setting}", refresh=False)
                yield cell
                bar.update(cost)

    result = comparison.compare(
        model, key, **dataclasses.asdict(settings), data=examples, cond=labels, track=track
    )
    paths = _paths(model, key, result, labels)
    write_text(out / "comparison.json", json.dumps(report.rows(result), indent=1) + "\n")
    page = report.render(title, model, result, paths, data is not None, run)
    write_text(out / "report.html", page)
    print(report.summary(result), f"Wrote {out / 'report.html'}.", sep="\n")


def _complete(model: Model, settings: CompareConfig) -> Any:
    small = common.is_small(model.shape)
    defaults: dict[str, Any] = {
        "n": 2048 if small else 16,
        "batch_size": common.usual_batch(model.shape),
        "nfe": [12, 25, 50, 100] if small else [12, 20, 40],
        "reference_tolerance": 1e-5 if small else 1e-4,
    }
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return dataclasses.replace(settings, **unset)


def _target_size(model: Model) -> int:
    return 16384 if common.is_small(model.shape) else 1024


def _own_data(run: RunFolder | None) -> Dataset | None:
    if run is None or (record := run.read())["source"] is None:
        return None
    try:
        data = open_dataset(record["source"], record["identity"]["classes"] is not None)
    except UsageError as error:
        warnings.warn(f"Comparing without data; --data can give them. {error}", stacklevel=1)
        return None
    if data.fingerprint != record["identity"]["data"]:
        raise UsageError(
            f"{record['source']} has changed since this run was trained. Name the data to compare "
            "with in --data."
        )
    return data


def _paths(
    model: Model, key: jax.Array, result: comparison.Comparison, labels: np.ndarray | None
) -> dict[str, Solution]:
    groups = result.by_sampler()
    names = [name for name in _FORMULATIONS if name in groups] or list(groups)[:5]
    small = common.is_small(model.shape)
    n = min(len(result.results[0].samples), 16 if small else 1)
    cond, model = None if labels is None else labels[:n], model.replace(units=Units())
    paths = {}
    for name in common.progress_bar("trajectories", "sampler", iterable=names):
        sampler = groups[name][-1].cell.sampler
        paths[name] = sample(model, key, n, sampler, 40 if small else 20, cond=cond, full=True)
    return paths
