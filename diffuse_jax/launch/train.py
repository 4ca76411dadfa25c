"""`diffuse-jax train` and `diffuse-jax run`."""

import contextlib
import dataclasses
from pathlib import Path

from diffuse_jax.data import open_dataset
from diffuse_jax.launch.common import progress_bar
from diffuse_jax.launch.config import Config
from diffuse_jax.storage.files import write_text
from diffuse_jax.storage.run import RunFolder
from diffuse_jax.storage.spec import ModelSpec
from diffuse_jax.training import loop


def train(config: Config, out: Path, report: bool) -> None:
    data = open_dataset(config.data.source, config.data.conditional)
    spec = ModelSpec.for_data(data, config.process, config.network, config.predicts)
    run = RunFolder(out)
    if report:
        from diffuse_jax.launch import compare

        compare.check(spec.build(), config.compare)  # Before training, not after it.

    with contextlib.ExitStack() as stack:
        bars = []

        def on_start(step: int) -> None:
            resolved = dataclasses.replace(
                config,
                data=dataclasses.replace(config.data, source=str(data.source)),
                process=spec.process,
                network=spec.network,
            )
            write_text(run.path / "config.yaml", resolved.to_yaml())
            print(f"Training {spec.network['name']} on examples of shape {data.shape}.")
            if step:
                print(f"Resuming {out} from step {step}.")
            bar = progress_bar("train", "step", initial=step, total=config.train.steps)
            bars.append(stack.enter_context(bar))

        def on_step(step: int, loss: float) -> None:
            bars[0].set_postfix_str(f"loss {loss:.4f}", refresh=False)
            bars[0].update()

        settings = dataclasses.asdict(config.train)
        model = loop.train(
            spec, data, seed=config.seed, out=out, on_start=on_start, on_step=on_step, **settings
        )
    print(f"Trained {config.train.steps} steps in {out}.")
    if report:
        compare.write_report(model, str(out), config.compare, config.seed, out, data, run)
