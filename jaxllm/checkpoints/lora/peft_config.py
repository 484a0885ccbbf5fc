"""adapter_config.json: each module's rank and scale, and a refusal of what is not plain LoRA."""

import math
import reprlib
from collections.abc import Callable, Iterable
from pathlib import Path

import regex

from jaxllm.config.patterns import Patterns
from jaxllm.config.settings import Settings
from jaxllm.types.errors import ConfigError

MAX_FILE_BYTES = 4 << 20
MAX_RANK = 1 << 20
MAX_ALPHA = 1e30

_DEFAULTS = {"r": 8, "lora_alpha": 8}  # PEFT's, if absent; a null is an error
_APPLIED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("init_lora_weights", "ensure_weight_tying", "target_parameters", "peft_version"),
}
_WITHOUT_EFFECT = {
    # Where it came from.
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type"),
    # What was trained. The tensors say the same, and each of them is applied or refused.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    # How it was trained. Whether an initialization matters is up to init_lora_weights.
    *("inference_mode", "lora_dropout", "merge_weights", "runtime_config", "qalora_group_size"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    # Kinds of layer that these models lack.
    *("fan_in_fan_out", "megatron_config", "megatron_core"),
}
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that replace the model's",
    "lora_bias": "a bias after lora_B",
    "trainable_token_indices": "retrained rows of the embedding",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing between adapters",
    "kasa_config": "KaSA",
}
# The others subtract the adapter's first value from the base weights.
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_TABLES = ("embed_tokens", "lm_head")

MERGE_IT = "Merge it into the model with PEFT's merge_and_unload(), and serve that."


class PeftConfig:
    """A checked adapter_config.json, from a file or from memory."""

    def __init__(self, source: Path | Settings) -> None:
        self._settings = settings = source if isinstance(source, Settings) else _read(source)
        _refuse_variants(settings)
        self._patterns = Patterns(settings.file, "rank_pattern, alpha_pattern and target_modules")
        self._stabilized = settings.flag("use_rslora")
        self._ranks = self._by_pattern("rank_pattern", "r", _rank)
        self._alphas = self._by_pattern("alpha_pattern", "lora_alpha", _alpha)
        self._parameters = set(settings.names("target_parameters"))

    @property
    def base_model(self) -> str | None:
        name = self._settings.get("base_model_name_or_path")
        return name if isinstance(name, str) else None

    @property
    def ties_tables(self) -> bool:
        """Whether PEFT would give the embedding and the head of a tied model one pair."""
        if not self._settings.flag("ensure_weight_tying"):
            return False
        targets = self._settings.get("target_modules")
        if isinstance(targets, str):
            return any(map(self._patterns.compile(targets, "target_modules", whole=True), _TABLES))
        names = self._settings.names("target_modules")
        return any(name.rpartition(".")[2] in _TABLES for name in names)

    @property
    def declared_ranks(self) -> list[int]:
        """All ranks in the config. Only the weights show which of them are used."""
        patterned = self._settings.section("rank_pattern").values.values()
        return [int(rank) for rank in (self._settings.get("r", _DEFAULTS["r"]), *patterned)]

    @property
    def stacks_inputs_first(self) -> bool:
        """Whether the PEFT that saved it took a stack of experts for [experts, in, out]."""
        version = regex.findall(r"\d{1,9}", str(self._settings.get("peft_version", "")))
        return tuple(map(int, version[:3])) < (0, 19, 1)

    def targets(self, names: Iterable[str]) -> bool:
        """Whether `target_parameters` has a weight that goes by any of these names."""
        return any(f".{name}".endswith(f".{end}") for name in names for end in self._parameters)

    def pattern_name(self, module: str) -> str:
        """Return the name that patterns must match: the weight's, if that was targeted."""
        parts = f"{module}.weight".split(".")
        targeted = any(".".join(parts[start:]) in self._parameters for start in range(len(parts)))
        return f"{module}.weight" if targeted else module

    def rank(self, module: str) -> int:
        return self._ranks(module)

    def scale(self, module: str, rank: int) -> float:
        return self._alphas(module) / (math.sqrt(rank) if self._stabilized else rank)

    def _by_pattern[T](
        self, key: str, default_key: str, read: Callable[[Settings, str], T]
    ) -> Callable[[str], T]:
        """Return a look-up by module. The first pattern that matches its last parts wins."""
        file = self._settings.file
        default = read(Settings(_DEFAULTS | self._settings.values, file), default_key)
        entries = []
        for text, value in self._settings.section(key).values.items():
            label = f"{key}[{reprlib.repr(text)}]"
            value = read(Settings({label: value}, file), label)
            entries.append((self._patterns.compile(text, key, r"(.*\.)?({})", whole=True), value))
        return lambda module: next((value for fits, value in entries if fits(module)), default)


def _read(file: Path) -> Settings:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB, so it is damaged.")
    return Settings.read(file)


def _rank(settings: Settings, key: str) -> int:
    # EVA gives rank 0 to the modules that it leaves out.
    return settings.count(key, least=0, most=MAX_RANK)


def _alpha(settings: Settings, key: str) -> float:
    value = settings.get(key)
    if type(value) not in (int, float) or not abs(value) <= MAX_ALPHA:
        raise settings.invalid(key, "a number")
    return float(value)


def _refuse_variants(settings: Settings) -> None:
    if (kind := settings.text("peft_type", "LORA")).upper() != "LORA":
        raise settings.unsupported(f"a peft_type of {reprlib.repr(kind)}, not 'LORA'", MERGE_IT)
    for key, value in settings.values.items():
        if not value or key in _APPLIED or key in _WITHOUT_EFFECT or key.startswith("unsloth_"):
            continue
        if key in _REFUSED:
            raise settings.unsupported(f"{_REFUSED[key]} ({key}: {reprlib.repr(value)})", MERGE_IT)
        raise ConfigError(
            f"{settings.file} sets {key[:100]!r} to {reprlib.repr(value)}, an option that jaxllm "
            f"does not apply. If it has no effect on inference, delete it. Otherwise: {MERGE_IT}"
        )
    start = settings.get("init_lora_weights", True)
    if str(start).lower() not in _PLAIN_INITIALIZATIONS:
        raise settings.unsupported(
            f"an adapter for altered base weights (init_lora_weights: {reprlib.repr(start)})",
            "Convert it with save_pretrained(path_initial_model_for_weight_conversion=...). "
            f"Or: {MERGE_IT}",
        )
