"""Kills a training run at random moments, and compares its end with an unbroken run's.

    python -m experiments.reliability

Saves come so often that many of the kills fall inside one. A limit on the size of files then stands
in for a full disk.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import diffuse_jax as dj
from diffuse_jax.storage import RunFolder, checkpoints


def start(out: Path, steps: int, every: int, **options: Any) -> subprocess.Popen[str]:
    command = [sys.executable, "-u", "-m", "diffuse_jax", "train", "quickstart", "--out", str(out)]
    command += [f"data.source={out.parent / 'points.npz'}", "data.conditional=true"]
    command += [
        "network.dropout=0.1",
        "train.ema=[0.999,0.9]",
        "train.keep=2",
        "train.log_every=10",
    ]
    command += [f"train.steps={steps}", f"train.checkpoint_every={every}"]
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def everything(run: Path) -> list[np.ndarray]:
    """Every array of the last checkpoint, the optimiser's included."""
    folder = RunFolder(run)
    with checkpoints.ocp.StandardCheckpointer() as reader:
        last = folder.checkpoints / str(folder.steps()[-1])
        return jax.tree.leaves([reader.restore(p) for p in sorted(last.iterdir()) if p.is_dir()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    args, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        broken, whole = Path(folder, "broken"), Path(folder, "whole")
        np.savez(Path(folder, "points.npz"), *dj.data.open_dataset("ring", True).batch(0, 0, 1000))
        run, in_saves = RunFolder(broken), 0
        for kill in range(args.kills):
            before, process = run.steps(), start(broken, 10**6, 25)
            assert process.stdout.readline(), process.communicate()
            # One kill in five falls in the start-up, and the others once steps are being saved.
            while kill % 5 != 4 and run.steps() == before and process.poll() is None:
                time.sleep(0.05)
            time.sleep(rng.uniform(0, 1))
            assert process.poll() is None, process.communicate()
            process.kill()
            process.communicate()
            in_saves += any(run.checkpoints.glob("*tmp*"))
        saved = run.steps()
        print(f"{args.kills} kills, {in_saves} of them inside a save, reached step {saved[-1]}.")

        def small_disk() -> None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

        process = start(broken, saved[-1] + 50, 25, preexec_fn=small_disk)
        message = process.communicate()[1].split("error:")[-1]
        print(f"With no room, it exits with {process.returncode} and says:{message}")
        assert (process.returncode, run.steps()[-1]) == (1, saved[-1])

        for out in (broken, whole):
            process = start(out, saved[-1] + 110, 10**6)
            assert not (process.communicate() and process.returncode)
        pairs = list(zip(everything(broken), everything(whole), strict=True))
        logs = [[row["step"] for row in RunFolder(out).metrics()] for out in (broken, whole)]
        equal = sum(np.array_equal(*pair) for pair in pairs)
        print(f"{equal} of {len(pairs)} arrays are equal bit for bit.")
        print(f"The logs have the same steps: {logs[0] == logs[1]}.")
        sys.exit(equal != len(pairs))


if __name__ == "__main__":
    main()
