"""The `diffuse-jax` command. JAX is imported only once the arguments and the config are good."""

import argparse
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffuse_jax.errors import RunError, UsageError, check_count
from diffuse_jax.launch import host

_NEEDS = {
    "rescale": ["guidance"],
    "interval": ["guidance"],
    "input": ["mask", "strength"],
    "mask": ["input"],
    "strength": ["input"],
    "resample": ["mask"],
    "jump": ["resample"],
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, extra = parser.parse_known_args(argv)
    # argparse stops collecting positional arguments at the first option.
    if extra and (not hasattr(args, "overrides") or any(a.startswith("-") for a in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    args.overrides = [*getattr(args, "overrides", ()), *extra]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.command(args)
    except (UsageError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="diffuse-jax", description="Train diffusion models, sample them, and compare samplers."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")

    def command(name: str, function: Any, summary: str, out: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(command=function)
        sub.add_argument("--out", type=Path, metavar="DIR", help=f"output folder (default: {out})")
        sub.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module or .py file that registers your own network, process or sampler",
        )
        return sub

    def model_arguments(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("model", metavar="MODEL", help="a run folder, diffusers folder or hub id")
        sub.add_argument("--seed", type=int, default=0, help="default: 0")
        sub.add_argument("--ema", type=_ema, default=True, help="an EMA rate of the run, or none")
        sub.add_argument("--decoder", help="a registered function that turns latents into pictures")
        limit = sub.add_mutually_exclusive_group()
        limit.add_argument("--clip", action="store_true", help="clip each x0 estimate to [-1, 1]")
        limit.add_argument("--threshold", type=float, metavar="Q", help="dynamic thresholding")
        guidance = sub.add_argument_group("classifier-free guidance")
        guidance.add_argument("--guidance", type=float, metavar="SCALE", help="1 is none")
        guidance.add_argument("--rescale", type=float, metavar="SHARE", help="default: 0")
        guidance.add_argument("--interval", type=float, nargs=2, metavar="T", help="default: all")

    def sampler_arguments(sub: argparse.ArgumentParser) -> None:
        sub.add_argument("--sampler", help="a name, with any options: f-pndm, ddim:eta=0.5, ...")
        sub.add_argument("--steps", type=int, help="the number of intervals (default: 50)")
        sub.add_argument("--grid", help="uniform, quadratic, log-snr, karras, leading, ...")
        sub.add_argument("--batch-size", type=int, help="default: 16 images or 4096 small examples")
        sub.add_argument("--label", type=int, help="a class, or -1 for none")
        sub.add_argument("--overwrite", action="store_true", help="replace other results in --out")

    for name, summary in (
        ("run", "train, compare samplers and write report.html"),
        ("train", "train; the same command again resumes"),
    ):
        sub = command(name, _train, summary, "runs/CONFIG")
        sub.add_argument(
            "config", metavar="CONFIG", help="a YAML file, or a preset: quickstart, ..."
        )
        sub.add_argument(
            "overrides", nargs="*", metavar="key=value", help="such as train.steps=500"
        )

    sub = command("sample", _sample, "write samples.npz and grid.png", "a new one in samples/")
    model_arguments(sub)
    sub.add_argument("--n", type=int, help="how many (default: 16 images or 4096 small examples)")
    sampler_arguments(sub)
    sub.add_argument("--nfe", type=int, help="a budget of network calls, in place of --steps")
    start = sub.add_argument_group("starting from data")
    start.add_argument("--input", type=Path, metavar="FILE", help="an image, .npy or .npz")
    job = start.add_mutually_exclusive_group()
    job.add_argument("--mask", type=Path, metavar="FILE", help="inpaint: keep what is white or 1")
    job.add_argument("--strength", type=float, help="edit: the share of noise to add, from 0 to 1")
    job.add_argument("--latents", type=Path, metavar="FILE", help="solve from what invert wrote")
    start.add_argument("--resample", type=int, help="with --mask, take each step that many times")
    start.add_argument("--jump", type=int, help="resample runs of that many steps (default: 1)")

    sub = command("invert", _sample, "find the noise that gives some data", "a new one in samples/")
    model_arguments(sub)
    sub.add_argument("input", type=Path, metavar="INPUT", help="an image, .npy or .npz")
    sampler_arguments(sub)

    sub = command("compare", _compare, "compare samplers and write report.html", "the run folder")
    model_arguments(sub)
    sub.add_argument("overrides", nargs="*", metavar="key=value", help="such as compare.n=64")
    sub.add_argument("--data", help="data to measure against (default: the run's own)")
    return parser


def _train(args: argparse.Namespace) -> None:
    from diffuse_jax.launch.config import load_config

    config = load_config(args.config, args.overrides)
    path = Path(args.config)
    in_a_run = path.name == "config.yaml" and path.with_name("run.json").exists()
    out = args.out or (path.parent if in_a_run else Path("runs", path.stem))
    _start(args, "train").train(config, out, report=args.name == "run")


def _sample(args: argparse.Namespace) -> None:
    for name in ("n", "steps", "nfe", "batch_size", "resample", "jump"):
        if getattr(args, name, None) is not None:
            check_count(f"--{name.replace('_', '-')}", getattr(args, name))
    getattr(_start(args, args.name), args.name)(args)


def _compare(args: argparse.Namespace) -> None:
    from diffuse_jax.launch.config import override_comparison

    settings = override_comparison(args.overrides, Path(args.model, "config.yaml"))
    _start(args, "compare").compare(args, settings)


def _start(args: argparse.Namespace, command: str) -> Any:
    """Set up the process, import the user's modules, and give the command's own."""
    check_count("--seed", getattr(args, "seed", 0), 0)
    for option, needed in _NEEDS.items():
        given = [getattr(args, name, None) is not None for name in (option, *needed)]
        if given[0] and not any(given[1:]) and (option, args.name) != ("input", "invert"):
            raise UsageError(f"--{option} needs {' or '.join(f'--{name}' for name in needed)}.")
    host.configure()
    for module in args.modules:
        _import(module)
    return importlib.import_module(f"diffuse_jax.launch.{command}")


def _import(module: str) -> None:
    """A file by its path, whatever its name, or else a module that Python or this folder has."""
    if module.endswith(".py"):
        path = Path(module).resolve()
        spec: Any = importlib.util.spec_from_file_location(f"_imported_{path.stem}", path)
        sys.path.append(str(path.parent))
        sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        return
    sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(module.lstrip("."))
    except ModuleNotFoundError as error:
        raise UsageError(f"--import {module}: {error}. Check the name and folder.") from error


def _ema(text: str) -> float | bool:
    return False if text.lower() == "none" else float(text)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
