"""Typed YAML configs with dotted overrides. Nothing here imports JAX, so errors come at once."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from diffuse_jax.errors import UsageError, check_count, unknown
from diffuse_jax.training.settings import TrainSettings

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the presets inside the package, and a checkout beside it.
PRESETS = next(p for p in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if p.is_dir())
_PARTS = {"process": "vp", "network": "auto"}


@dataclasses.dataclass
class DataConfig:
    source: str = "???"
    conditional: bool = False


@dataclasses.dataclass
class CompareConfig:
    """None takes a value that suits the size of the examples."""

    samplers: list[str] = dataclasses.field(
        default_factory=lambda: [
            *("sde", "euler-maruyama", "ode", "ddpm", "ddpm:variance=large", "ddim"),
            *("f-pndm", "s-pndm", "plms", "prk", "fon", "ipndm", "unipc"),
        ]
    )
    nfe: list[int] | None = None
    tolerances: list[float] = dataclasses.field(default_factory=lambda: [1e-1, 1e-2, 1e-3])
    reference_tolerance: float | None = None
    n: int | None = None
    batch_size: int | None = None

    def check(self) -> None:
        for name in ("n", "batch_size"):
            if getattr(self, name) is not None:
                check_count(f"compare.{name}", getattr(self, name), 1, 1_000_000)
        for budget in self.nfe or ():
            check_count("Each of compare.nfe", budget)
        if not all(t is None or t > 0 for t in (*self.tolerances, self.reference_tolerance)):
            raise UsageError("compare.tolerances and compare.reference_tolerance must be above 0.")


@dataclasses.dataclass
class Config:
    seed: int = 0
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    process: dict[str, Any] = dataclasses.field(default_factory=dict)
    network: dict[str, Any] = dataclasses.field(default_factory=dict)
    predicts: str = "v"
    train: TrainSettings = dataclasses.field(default_factory=TrainSettings)
    compare: CompareConfig = dataclasses.field(default_factory=CompareConfig)

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(dataclasses.asdict(self))


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """The file or preset `source`, with `key.subkey=value` overrides, checked."""
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in preset_names():
            raise UsageError(f"{source} is not a file. {unknown('preset', source, preset_names())}")
        path = PRESETS / f"{source}.yaml"
    config = _merge(_read(path), overrides)
    check_count("seed", config.seed, 0)
    config.train.check()
    return config


def override_comparison(overrides: Sequence[str], stored: Path | None) -> CompareConfig:
    """The `compare` section of the `stored` config, or the default one, with overrides."""
    for override in overrides:
        if not override.startswith("compare."):
            raise UsageError(f"Only compare.* keys apply here, such as compare.n=64: {override}")
    section = _read(stored).get("compare", {}) if stored and stored.is_file() else {}
    return _merge(OmegaConf.create({"data": {"source": ""}, "compare": section}), overrides).compare


def _read(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:  # From bytes, YAML finds the encoding itself.
            content = OmegaConf.load(file)
    except (yaml.YAMLError, OSError, OmegaConfBaseException) as error:
        raise UsageError(f"{path} is not a valid YAML config: {error}") from error
    if not isinstance(content, DictConfig):
        raise UsageError(f"{path} must hold keys and values, such as 'seed: 0'.")
    return content


def _merge(base: DictConfig, overrides: Sequence[str]) -> Config:
    for override in overrides:
        if "=" not in override:
            raise UsageError(f"Write overrides as key=value, as in train.steps=500: {override!r}.")
    try:
        layers = [base, *(OmegaConf.from_dotlist([override]) for override in overrides)]
        for layer in layers:
            _normalise(layer)
            _check_keys(Config, OmegaConf.to_container(layer))
        changes: Any = OmegaConf.merge({}, *layers[1:])
        for part, default in _PARTS.items():
            section = base.get(part, {})
            old = section.get("name", default)
            # The options of one process or network mean nothing to another.
            keep = old == "auto" or changes.get(part, {}).get("name", old) == old
            base[part] = {"name": old, **(section if keep else {})}
        config: Any = OmegaConf.to_object(OmegaConf.merge(Config, base, changes))
    except MissingMandatoryValue as error:
        key = error.full_key
        raise UsageError(f"{key} is not set. Add {key}=... to the command.") from error
    except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
        where = getattr(error, "full_key", None) or "the config"
        raise UsageError(f"Bad value in {where}: {str(error).splitlines()[0]}.") from error
    config.compare.check()
    return config


def _normalise(layer: DictConfig) -> None:
    """`process: vp` is short for `process: {name: vp}`, and an empty section sets nothing."""
    for key, value in list(layer.items_ex(resolve=False)):
        if value is None and key in ("data", "train", "compare", *_PARTS):
            del layer[key]
        elif key in _PARTS and not isinstance(value, DictConfig):
            layer[key] = {"name": value}
        elif key == "train" and isinstance(value, DictConfig):
            for name, number in value.items_ex(resolve=False):
                if isinstance(number, float) and number.is_integer():  # As in steps: 1e5.
                    value[name] = int(number)


def _check_keys(schema: Any, values: Any, prefix: str = "") -> None:
    fields = {field.name: field.type for field in dataclasses.fields(schema)}
    if not isinstance(values, dict):
        raise UsageError(f"{prefix[:-1]} is a section with the keys {', '.join(fields)}.")
    for key, value in values.items():
        if key not in fields:
            raise unknown("config key", f"{prefix}{key}", [prefix + name for name in fields])
        if dataclasses.is_dataclass(fields[key]):
            _check_keys(fields[key], value, f"{prefix}{key}.")
        elif "list[" in str(fields[key]) and not (
            isinstance(value, list | None) or "${" in str(value)
        ):
            raise UsageError(f"{prefix}{key} is a list. Give all of it, in brackets: [1, 2].")
