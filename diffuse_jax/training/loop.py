"""`dj.train`: the step in a loop over all local devices, with logs, checkpoints and resume."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from diffuse_jax.data import ArrayDataset, Batch, Dataset
from diffuse_jax.errors import UsageError, check_count, unknown
from diffuse_jax.models import Model, Units
from diffuse_jax.processes import LinearProcess
from diffuse_jax.storage import checkpoints
from diffuse_jax.storage.run import RunFolder
from diffuse_jax.storage.spec import ModelSpec, identify
from diffuse_jax.training.losses import denoising_loss, sliced_score_loss
from diffuse_jax.training.monitor import Monitor
from diffuse_jax.training.settings import TrainSettings
from diffuse_jax.training.step import Loss, TrainState, init_state, make_train_step


def train(
    model: Model | ModelSpec,
    data: Any,
    *,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    on_start: Callable[[int], Any] | None = None,
    on_step: Callable[[int, float], Any] | None = None,
    **options: Any,
) -> Model:
    """Train, and return the model with the weights of its first EMA rate.

    Args:
        model: A `ModelSpec`, from which `dj.load` can rebuild it, or any `Model`.
        data: A `Dataset`, or an array with one example a row.
        out: A run folder to write. If it holds this run already, training resumes.
        optimizer: Replaces AdamW with clipping and the schedule of the options.
        loss: Replaces the denoising loss.
        on_start: Called with the step that training starts from, once the folder is accepted.
        on_step: Called with each step's number and loss.
        **options: The fields of `TrainSettings`.
    """
    settings = _settings(options)
    if isinstance(data, tuple):
        raise UsageError("For examples with labels, pass dj.data.ArrayDataset(x, labels).")
    data = data if isinstance(data, Dataset) else ArrayDataset(data)
    init_key, key = jax.random.split(jax.random.key(check_count("seed", seed, 0)))
    spec = model if isinstance(model, ModelSpec) else None
    model = _fit_to_data(model.build(init_key) if isinstance(model, ModelSpec) else model, data)
    whole, by_example = _shardings(settings.batch_size)
    optimizer = optimizer or default_optimizer(settings)
    usual = denoising_loss if isinstance(model.process, LinearProcess) else sliced_score_loss
    loss = loss or functools.partial(usual, label_dropout=settings.label_dropout)
    train_step = jax.jit(
        make_train_step(model, optimizer, loss),
        in_shardings=(whole, by_example, whole),
        out_shardings=whole,
        donate_argnums=0,
    )
    state = jax.jit(init_state, static_argnums=(1, 2), out_shardings=whole)(
        model, optimizer, tuple(settings.ema)
    )
    key = jax.device_put(key, whole)

    with contextlib.ExitStack() as stack:
        run = writer = None
        if out is not None:
            run = RunFolder(out)
            stack.enter_context(
                run.claim(_identity(model, spec, data, seed, settings), data.source)
            )
            state = _resume(run, state, settings.steps, whole)
            writer = stack.enter_context(checkpoints.Writer(run.checkpoints, settings.keep))
        start = int(state.step)
        if on_start is not None:
            on_start(start)
        monitor = Monitor(run, settings, on_step)
        for step in range(start + 1, settings.steps + 1):
            batch = in_units(model.units, data, data.batch(seed, step - 1, settings.batch_size))
            state, metrics = train_step(state, batch, key)
            save = step == settings.steps or step % settings.checkpoint_every == 0
            monitor.add(step, metrics, flush=save)
            # While steps fail, a new checkpoint could push the last good one out.
            if writer is not None and save and (step == settings.steps or not monitor.failures):
                writer.save(step, _items(state))
    if skipped := int(state.step - state.updates):
        warnings.warn(
            f"{skipped} of {settings.steps} steps were not finite and were skipped.", stacklevel=2
        )
    weights = state.ema[str(settings.ema[0])] if settings.ema else state.params
    return model.with_weights(jax.device_put(jax.device_get(weights)))


def default_optimizer(settings: TrainSettings) -> optax.GradientTransformation:
    """Clipped AdamW. The rate rises linearly, then stays or falls as a cosine to 5% of itself."""
    peak, warmup = settings.learning_rate, settings.warmup_steps
    start = peak / (warmup + 1)
    if settings.decay_steps is None:
        schedule = optax.linear_schedule(start, peak, max(warmup, 1))
    else:
        schedule = optax.warmup_cosine_decay_schedule(
            start, peak, warmup, settings.decay_steps, 0.05 * peak
        )
    return optax.chain(
        optax.clip_by_global_norm(settings.clip_norm),
        optax.adamw(schedule, weight_decay=settings.weight_decay),
    )


def _settings(options: dict[str, Any]) -> TrainSettings:
    known = [field.name for field in dataclasses.fields(TrainSettings)]
    for name in options.keys() - known:
        raise unknown("training setting", name, known)
    settings = TrainSettings(**{k: np.asarray(v).tolist() for k, v in options.items()})  # For JSON.
    settings.check()
    return settings


def _fit_to_data(model: Model, data: Dataset) -> Model:
    if model.shape != data.shape:
        raise UsageError(f"The model has shape {model.shape}, but the examples {data.shape}.")
    if data.classes and model.classes and data.classes > model.classes:
        raise UsageError(f"The data have {data.classes} classes, but the model {model.classes}.")
    if isinstance(model.process, LinearProcess):
        model.process.warn_if_far_from_prior()
    # A trained model keeps the units that its weights were learnt in.
    units = Units(data.shift, data.scale, data.image) if model.units == Units() else model.units
    return model.replace(classes=model.classes or data.classes, units=units)


def in_units(units: Units, data: Dataset, batch: Batch) -> Batch:
    """A batch of `data`, as the state of a model with those `units`."""
    if (units.shift, units.scale) == (data.shift, data.scale):
        return batch
    return batch._replace(x=units.from_data(Units(data.shift, data.scale).to_data(batch.x)))


def _shardings(batch_size: int) -> tuple[NamedSharding, NamedSharding]:
    devices = jax.local_devices()
    if batch_size % len(devices):
        raise UsageError(
            f"train.batch_size={batch_size} does not divide among {len(devices)} devices. Use a "
            f"multiple of {len(devices)}."
        )
    mesh = Mesh(np.array(devices), "data", axis_types=(jax.sharding.AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))


def _identity(
    model: Model, spec: ModelSpec | None, data: Dataset, seed: int, settings: TrainSettings
) -> dict[str, Any]:
    described = identify(model) | {
        "classes": model.classes,
        "units": dataclasses.asdict(model.units),
    }
    return {
        **(described if spec is None else spec.to_json()),
        "seed": seed,
        "data": data.fingerprint,
        "train": settings.identity(),
    }


def _items(state: TrainState) -> dict[str, Any]:
    rest = {"step": state.step, "updates": state.updates, "optimizer": state.optimizer}
    averages = {checkpoints.ema_item(rate): tree for rate, tree in state.ema.items()}
    return {"params": state.params, "training": rest, **averages}


def _resume(run: RunFolder, state: TrainState, steps: int, sharding: NamedSharding) -> TrainState:
    last = max(run.steps(), default=0)
    if last > steps:
        raise UsageError(
            f"{run.path} has already trained {last} steps, more than train.steps={steps}. Raise "
            "train.steps, or choose another output folder."
        )
    if last:
        items = checkpoints.restore(run.checkpoints, last, _items(state), sharding)
        ema = {rate: items[checkpoints.ema_item(rate)] for rate in state.ema}
        state = TrainState(params=items["params"], ema=ema, **items["training"])
    run.rewind_metrics(last)
    return state
