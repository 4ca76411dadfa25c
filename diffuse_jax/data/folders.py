"""Folders as people keep them: which files count, and the splits and classes of images."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from diffuse_jax.data.arrays import read_npy
from diffuse_jax.data.cache import cached
from diffuse_jax.data.images import Picture, write_images
from diffuse_jax.data.request import Examples, MissingLabels, Request, split_name
from diffuse_jax.errors import UsageError

# Pillow needs a plug-in for the last three. Without it they are named, not quietly left out.
_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".jp2", ".heic", ".heif", ".jxl"),
}
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files at any depth, in the same order on every file system."""
    if (real := folder.resolve()) in above:  # A link back to a parent.
        return
    for path in sorted(folder.iterdir(), key=lambda path: _normal(path.name)):
        if not path.name.startswith(".") and path.name.lower() not in _CLUTTER:
            yield from walk(path, (*above, real)) if path.is_dir() else [path]


def nearest(folder: Path, paths: list[Path]) -> list[Path]:
    """The files of a data set that is one flat folder, which may lie deeper than `folder`."""
    paths = [path for path in paths if path.parent == folder] or paths
    if len(places := sorted({str(path.parent) for path in paths})) > 1:
        raise UsageError(f"{folder} holds several data sets. Give one of {', '.join(places)}.")
    return paths


def read_image_folder(folder: Path, paths: list[Path], request: Request) -> Examples:
    request.refuse_columns(folder)
    depth = len(folder.parts)
    # Look through folders that only wrap others, as unpacked archives do.
    while _wraps(paths, depth):
        depth += 1
    splits = {_folder(path, depth) for path in paths}
    if all(map(split_name, splits)):
        split = request.choose_split(splits, folder)
        chosen = [path for path in paths if _folder(path, depth) == split]
        depth += 1
    else:
        split, chosen = request.choose_split(["train"], folder), paths
    labels = names = None
    if request.labelled:
        if loose := next((path for path in chosen if not _folder(path, depth)), None):
            raise MissingLabels(
                f"{loose} has no class. Put each image in a subfolder named after its class, or "
                "train with data.conditional=false."
            )
        # Every split's classes count, so that a number means the same in each.
        names = tuple(sorted({_folder(path, depth) for path in paths} - {""}))
        numbers = {name: number for number, name in enumerate(names)}
        labels = [numbers[_folder(path, depth)] for path in chosen]

    def write(out: IO[bytes]) -> None:
        write_images(out, len(chosen), lambda: (Picture(path, path) for path in chosen), request)

    with cached((folder.resolve(), split, request.size, request.channels), chosen, write) as file:
        return Examples(read_npy(file), labels, names)


def _wraps(paths: list[Path], depth: int) -> bool:
    name = _folder(paths[0], depth)
    alone = all(_folder(path, depth) == name for path in paths)
    return alone and not split_name(name) and any(_folder(path, depth + 1) for path in paths)


def _folder(path: Path, depth: int) -> str:
    """The name of the file's folder at this depth, or "" if it lies higher."""
    return _normal(path.parts[depth]) if depth < len(path.parts) - 1 else ""


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents as two characters.
