"""The arguments of every command."""

import argparse
from pathlib import Path

METRICS = ("frechet", "kernel", "precision-recall", "neighbours")
Parser = argparse.ArgumentParser


def build_parser() -> Parser:
    parser = Parser(
        prog="diffuse-jax", description="Train diffusion models, sample them, and compare samplers."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")
    fresh = "a new one in samples/"
    for name, summary, out, *parts in (
        ("run", "train, compare samplers and write report.html", "runs/CONFIG", _config),
        ("train", "train; the same command again resumes", "runs/CONFIG", _config),
        ("sweep", "train each combination of values", "runs/CONFIG-sweep", _config, _sweep),
        ("sample", "write samples.npz and grid.png", fresh, _model, _sampler, _sample),
        ("invert", "find the noise that gives some data", fresh, _model, _sampler, _invert),
        ("tune", "fit a sampler to a model", "where --sampler tuned looks", _model, _tune),
        ("compare", "compare samplers and write report.html", "the run folder", _model, _compare),
        (
            "evaluate",
            "score samples, or a model's likelihood",
            "a new one in evaluations/",
            _evaluate,
        ),
    ):
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--out", type=Path, metavar="DIR", help=f"output folder (default: {out})")
        sub.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module or .py file that registers your own network, process or sampler",
        )
        for add in parts:
            add(sub)
    return parser


def _config(sub: Parser) -> None:
    sub.add_argument("config", metavar="CONFIG", help="a YAML file, or a preset: quickstart, ...")
    sub.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.steps=500")


def _sweep(sub: Parser) -> None:
    sub.epilog = 'Give the values as "sweep.seed=[0,1]" "sweep.train.learning_rate=[1e-3,3e-4]".'
    only = sub.add_mutually_exclusive_group()
    only.add_argument("--index", type=int, help="do only this run, counting from 0")
    only.add_argument("--list", action="store_true", help="print the runs and do nothing")


def _model(sub: Parser) -> None:
    sub.add_argument("model", metavar="MODEL", help="a run folder, diffusers folder or hub id")
    sub.add_argument("--seed", type=int, default=0, help="default: 0")
    sub.add_argument("--ema", type=_ema, default=True, help="an EMA rate of the run, or none")
    sub.add_argument("--decoder", help="a registered function that turns latents into pictures")
    sub.add_argument("--precision", choices=("float32", "bfloat16"), help="of the network")
    limit = sub.add_mutually_exclusive_group()
    limit.add_argument("--clip", action="store_true", help="clip each x0 estimate to [-1, 1]")
    limit.add_argument("--threshold", type=float, metavar="Q", help="dynamic thresholding")
    guidance = sub.add_argument_group("classifier-free guidance")
    guidance.add_argument("--guidance", type=float, metavar="SCALE", help="1 is none")
    guidance.add_argument("--rescale", type=float, metavar="SHARE", help="default: 0")
    guidance.add_argument("--interval", type=float, nargs=2, metavar="T", help="default: all")


def _sampler(sub: Parser) -> None:
    sub.add_argument("--sampler", help="f-pndm, ddim:eta=0.5, tuned, a plan's file, ...")
    sub.add_argument("--steps", type=int, help="the number of intervals (default: 50)")
    sub.add_argument("--grid", help="uniform, quadratic, log-snr, karras, leading, ...")
    sub.add_argument("--batch-size", type=int, help="default: 16 images or 4096 points a device")
    sub.add_argument("--label", type=int, help="a class, or -1 for none")
    sub.add_argument("--overwrite", action="store_true", help="replace other results in --out")


def _sample(sub: Parser) -> None:
    sub.add_argument("--n", type=int, help="how many (default: 16 images or 4096 points)")
    sub.add_argument("--nfe", type=int, help="a budget of network calls, in place of --steps")
    sub.add_argument("--png", action="store_const", const=True, help="write PNG files, not a .npz")
    start = sub.add_argument_group("starting from data")
    start.add_argument("--input", type=Path, metavar="FILE", help="an image, .npy or .npz")
    job = start.add_mutually_exclusive_group()
    job.add_argument("--mask", type=Path, metavar="FILE", help="inpaint: keep what is white or 1")
    job.add_argument("--strength", type=float, help="edit: the share of noise to add, from 0 to 1")
    job.add_argument("--latents", type=Path, metavar="FILE", help="solve from what invert wrote")
    start.add_argument("--resample", type=int, help="with --mask, take each step that many times")
    start.add_argument("--jump", type=int, help="resample runs of that many steps (default: 1)")
    hosts = sub.add_argument_group("several hosts, with one shared --out")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="of process 0, or auto")
    hosts.add_argument("--processes", type=int, metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I")


def _invert(sub: Parser) -> None:
    sub.add_argument("input", type=Path, metavar="INPUT", help="an image, .npy or .npz")


def _tune(sub: Parser) -> None:
    sub.add_argument(
        "--nfe", type=int, nargs="+", required=True, help="one or more budgets of calls"
    )
    sub.add_argument(
        "--n", type=int, help="trajectories to fit on (default: 96 images or 6144 points)"
    )
    sub.add_argument("--batch-size", type=int, help="default: 16 images or 4096 points")
    sub.add_argument("--label", type=int, help="fit for one class, or -1 for none (default: all)")
    sub.add_argument("--overwrite", action="store_true", help="fit again where a plan is saved")


def _compare(sub: Parser) -> None:
    sub.add_argument("overrides", nargs="*", metavar="key=value", help="such as compare.n=64")
    sub.add_argument("--config", help="a YAML file, or a preset: ddim-table, pndm-table")
    sub.add_argument("--data", help="data to measure against (default: the run's own)")


def _ema(text: str) -> float | bool:
    return False if text.lower() == "none" else float(text)


def _evaluate(sub: Parser) -> None:
    sub.add_argument(
        "subject",
        metavar="SAMPLES|MODEL",
        help="samples: a .npz, .npy or folder; a model: a run folder, diffusers folder or hub id",
    )
    sub.add_argument("--reference", required=True, metavar="DATA", help="data, or saved statistics")
    sub.add_argument(
        "--n", type=int, help="score the first N (default: all samples; 256 examples for a model)"
    )
    sub.add_argument("--batch-size", type=int, help="default: 16 for a network on images")
    sub.add_argument("--overwrite", action="store_true", help="replace earlier results")

    data = sub.add_argument_group("reading data")
    data.add_argument("--split", help="of the reference (default: train; test for a model)")
    data.add_argument("--column", help="where a table or a .npz file has the reference's examples")
    data.add_argument("--size", type=int, nargs="+", metavar="N", help="resize and crop all images")
    data.add_argument("--channels", type=int, choices=(1, 3), help="make all images grey or RGB")

    samples = sub.add_argument_group("scoring samples")
    samples.add_argument("--features", help="pixels (default), dinov2, inception or your own")
    samples.add_argument("--weights", help="DINOv2's hub id or folder, or Inception's file")
    samples.add_argument("--metrics", nargs="+", choices=METRICS, help="default: all")
    samples.add_argument("--reference-n", type=int, metavar="N", help="use its first N examples")
    samples.add_argument("--save-reference", type=Path, metavar="FILE", help="for --reference")

    model = sub.add_argument_group("a model's bits per dimension")
    model.add_argument("--seed", type=int, default=0, help="default: 0")
    model.add_argument("--tolerance", type=float, help="of the ODE solver (default: 1e-4)")
    model.add_argument("--unconditional", action="store_true", help="give the model no labels")
