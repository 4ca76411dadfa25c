"""A comparison as one self-contained HTML page, as JSON, and as a table for the terminal."""

import base64
import io
import math
from collections.abc import Mapping
from typing import Any

import jax
import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from diffuse_jax.analysis import figures
from diffuse_jax.analysis.comparison import Comparison
from diffuse_jax.launch import pictures
from diffuse_jax.models import Model
from diffuse_jax.sampling.solution import Solution
from diffuse_jax.storage.run import RunFolder


def rows(comparison: Comparison) -> dict[str, Any]:
    def number(value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    return {
        "floors": comparison.floors,
        "results": [
            {
                "sampler": result.cell.name,
                "setting": result.cell.setting,
                "nfe": result.nfe,
                "error": number(result.error),
                "sliced_wasserstein": number(result.distance),
            }
            for result in comparison.results
        ],
    }


def summary(comparison: Comparison) -> str:
    """Each sampler at its largest budget."""
    lines = [f"{'sampler':<22}{'calls':>6}{'ODE error':>11}{'sliced Wasserstein':>20}"]
    for name, (*_, best) in comparison.by_sampler().items():
        error = "-" if best.error is None else f"{best.error:.1e}"
        lines.append(f"{name:<22}{best.nfe:>6}{error:>11}{best.distance:>20.3f}")
    chance = f"{min(comparison.floors):.3f} to {max(comparison.floors):.3f}"
    return "\n".join([*lines, f"{'a perfect sampler':<39}{chance:>20}"])


def render(
    title: str,
    model: Model,
    comparison: Comparison,
    paths: Mapping[str, Solution],
    has_data: bool,
    run: RunFolder | None,
) -> str:
    target = "data" if has_data else "converged ODE samples from other noise"
    n = len(comparison.results[0].samples)
    sets = {target: comparison.target[:n]} | {
        f"{name}, {best.nfe} calls": best.samples
        for name, (*_, best) in comparison.by_sampler().items()
    }
    draw = _draw_images if model.decode or pictures.is_picture(model.shape) else _draw_points
    samples, trajectories = draw(model, sets, paths, comparison.target)
    config = run and run.path / "config.yaml"
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template("report.html.j2").render(
        title=title,
        model=model,
        device=jax.devices()[0].device_kind,
        n=n,
        target=target,
        comparison=comparison,
        errors=_embed(figures.errors(comparison)),
        samples=samples,
        trajectories=trajectories,
        loss=run and _embed(figures.loss(run.metrics())),
        config=config.read_text("utf-8") if config and config.exists() else None,
    )


def _draw_points(model: Model, sets: Any, paths: Any, like: np.ndarray) -> tuple[Any, Any]:
    sets, like = ({k: model.units.to_data(x) for k, x in sets.items()}, model.units.to_data(like))
    lines = {
        name: (path.times, *jax.tree.map(model.units.to_data, (path.states, path.x0)))
        for name, path in paths.items()
    }
    return {"": _embed(figures.samples(sets, like))}, {
        "": _embed(figures.trajectories(lines, like))
    }


def _draw_images(model: Model, sets: Any, paths: Any, like: np.ndarray) -> tuple[Any, Any]:
    def strip(x: Any, columns: int) -> str:
        if model.decode or model.units.image:
            x = pictures.to_uint8(np.asarray(model.pictures(model.units.to_data(x))))
        else:
            x = pictures.stretch(x, like)
        return _embed(pictures.mosaic(x, columns, width=0))

    def film(path: Solution) -> str:
        shown = np.linspace(0, len(path.states) - 2, 15).round().astype(int)
        series = [np.asarray(s)[shown, 0] for s in (path.states, path.x0) if s is not None]
        return strip(np.concatenate([np.append(s, path.x[:1], axis=0) for s in series]), 16)

    samples = {name: strip(x[:16], 16) for name, x in sets.items()}
    return samples, {f"{name}: x above, x̂₀ below": film(path) for name, path in paths.items()}


def _embed(picture: Figure | Image.Image) -> str:
    buffer = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(buffer, format="png", dpi=140, metadata={"Software": None})
    else:
        picture.save(buffer, format="png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
