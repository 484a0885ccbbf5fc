"""Writes a model as a self-contained checkpoint with Orbax weights."""

import json
import shutil
from dataclasses import replace
from math import prod
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxllm
from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.check import check_tensors
from jaxllm.checkpoints.export import exported
from jaxllm.checkpoints.orbax.write import write_orbax
from jaxllm.checkpoints.staging import staged
from jaxllm.config import files
from jaxllm.config.engine import EngineConfig
from jaxllm.config.options import EngineOptions
from jaxllm.config.settings import Settings
from jaxllm.config.tokenizer_settings import TOKENIZER_CONFIG, settings_for_copy
from jaxllm.hub.fetch import fetch_tokenizer, fetch_weights
from jaxllm.hub.manifest import WEIGHTS, File, Manifest
from jaxllm.models.decoder import Model
from jaxllm.models.overrides import overridden
from jaxllm.models.resolve import resolve
from jaxllm.parallel.mesh import make_mesh
from jaxllm.parallel.sharding import Layout
from jaxllm.progress import log, muted, phase
from jaxllm.quantization.parse import ON_LOAD
from jaxllm.types.errors import ConfigError


def convert(options: EngineOptions, out: str) -> int:
    """Convert, and return the bytes written. Refuses the same weights as a start does."""
    with staged(out) as folder:
        # Nothing runs, so these types only keep the log free of advice about others.
        config = resolve(replace(options, dtype="float32", kv_cache_dtype="bfloat16"))
        if config.pooling is not None:
            raise ConfigError(
                f"{options.model!r} embeds or classifies, and only a model that generates can be "
                "converted. Serve it as it is."
            )
        small_files = _small_files(config)
        tensors = exported(_checked_checkpoint(config))
        size = sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())
        _require_space(folder, size + sum(map(len, small_files.values())), out)
        with phase(f"Writing {tqdm.format_sizeof(size, 'B')} of weights", size, "B") as advance:
            arrays = write_orbax(folder / WEIGHTS, tensors, advance)
        for name, content in small_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        written = {name: File.measure(folder, name) for name in _names_in(folder, "**/*")}
        author = f"jaxllm {jaxllm.__version__}"
        Manifest(written_by=author, arrays=arrays, files=written).write(folder)
    return sum(file.size for file in written.values())


def _small_files(config: EngineConfig) -> dict[str, bytes]:
    options, paths, changed = config.options, {}, {"config.json": _settings(config)}
    if not options.skip_tokenizer_init:
        folder = fetch_tokenizer(options)
        needed = files.tokenizer_files(files.list_with_templates(folder), str(folder))
        paths = {name: folder / name for name in needed}
        # The config.json that is written may no longer show where the tokenizer came from.
        if settings := settings_for_copy(folder, changed["config.json"]):
            changed[TOKENIZER_CONFIG] = settings
    present = _names_in(config.folder, "*")
    paths |= {name: config.folder / name for name in files.CONFIG_FILES if name in present}
    try:
        contents = {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return contents | {
        name: json.dumps(settings.values, indent=2).encode() for name, settings in changed.items()
    }


def _settings(config: EngineConfig) -> Settings:
    """Return config.json, with what the options have changed."""
    stored = Settings.read(config.folder / "config.json")
    with muted(log.name, lambda _: True):  # `resolve` has given these warnings
        settings = overridden(stored, config.options.hf_overrides or {})
    flag, quantization = config.options.quantization, config.model.quantization
    if flag and quantization and quantization.on_load:
        return settings.updated({"quantization_config": ON_LOAD[flag]})
    return settings


def _checked_checkpoint(config: EngineConfig) -> ModelCheckpoint:
    checkpoint = ModelCheckpoint(fetch_weights(config.options), config.model)
    mesh = make_mesh(jax.local_devices(backend="cpu")[:1])
    layout = Layout(checkpoint.model, mesh, np.dtype(np.float32), gpu=None)
    with muted(log.name, lambda text: text.startswith("Widening")):  # only a start does that
        check_tensors(checkpoint, Model(layout), layout)
    return checkpoint


def _require_space(folder: Path, size: int, out: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        needed, left = (tqdm.format_sizeof(each, "B") for each in (size, free))
        raise ConfigError(
            f"{out} needs {needed}, and its disk has {left} free. Free some space, or name a "
            "folder on another disk."
        )


def _names_in(folder: Path, pattern: str) -> list[str]:
    paths = sorted(path for path in folder.glob(pattern) if path.is_file())
    return [path.relative_to(folder).as_posix() for path in paths]
