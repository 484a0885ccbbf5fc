"""Which of a model's files are needed, and what is wrong when they are not there."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from jaxllm.config.settings import Settings
from jaxllm.types.errors import ConfigError

MODELOPT_CONFIG = "hf_quant_config.json"
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    MODELOPT_CONFIG,
    PROCESSOR_CONFIG,
    IMAGE_PROCESSOR_CONFIG,
)
WEIGHT_INDEX = "model.safetensors.index.json"
MORE_TEMPLATES = "additional_chat_templates/"

# Each holds a vocabulary. The first is complete, and makes the others needless.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def list_folder(folder: Path) -> set[str]:
    try:
        return {entry.name for entry in folder.iterdir()}
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def require_config(names: Collection[str], model: str) -> None:
    if "config.json" in names:
        return
    if "adapter_config.json" in names:
        raise ConfigError(
            f"{model!r} is a PEFT adapter, not a whole model. Pass its base model, and give the "
            "adapter to --lora, to --lora-modules or to a LoRARequest. Or merge the two with "
            "PEFT's merge_and_unload(), and pass the saved folder."
        )
    refuse_other_formats(names, model)
    raise ConfigError(
        f"{model!r} has no config.json, so it is not a model in the Hugging Face format. "
        "Pass a model id, or the folder that holds config.json."
    )


def refuse_other_formats(names: Collection[str], model: str) -> None:
    """Refuse a model whose only weights are GGUF files or pickles."""
    if WEIGHT_INDEX in names or _unindexed_weights(names):
        return
    for name in sorted(names):
        if name.endswith(".gguf"):
            raise ConfigError(
                f"{model!r} has GGUF weights ({name!r}), which jaxllm does not read. "
                "Use the original model, with safetensors weights."
            )
        if name.endswith(_PICKLES) and "model" in name:
            raise ConfigError(
                f"{model!r} has only pickled weights ({name!r}), which are refused because loading "
                "a pickle can run code. Use a safetensors copy: if you trust the model, load it "
                "in transformers and call save_pretrained()."
            )


def tokenizer_files(names: Collection[str], model: str) -> list[str]:
    if not any(name in names for name in _VOCABULARIES):
        raise ConfigError(
            f"{model!r} has no tokenizer (no tokenizer.json). Name one with --tokenizer, or pass "
            "--skip-tokenizer-init to work with token ids."
        )
    vocabulary = _VOCABULARIES[:1] if _VOCABULARIES[0] in names else (*_VOCABULARIES, "merges.txt")
    wanted = (*vocabulary, *_TOKENIZER_SETTINGS)
    return sorted(name for name in names if name in wanted or name.startswith(MORE_TEMPLATES))


def weight_files(names: Collection[str], folder: Path, model: str) -> list[str]:
    """The files that hold the weights. If `names` has an index, it must be in `folder`."""
    if WEIGHT_INDEX in names:
        return _indexed_weights(Settings.read(folder / WEIGHT_INDEX))
    refuse_other_formats(names, model)
    if files := _unindexed_weights(names):
        return files
    raise ConfigError(
        f"{model!r} has no weights (no model.safetensors or {WEIGHT_INDEX}). Add them, or pass "
        "--load-format dummy to run with random ones."
    )


def _indexed_weights(index: Settings) -> list[str]:
    weight_map = index.section("weight_map")
    shards = sorted({weight_map.text(tensor) for tensor in weight_map.values})
    if not shards:
        raise index.invalid("weight_map", "the file of each tensor")
    for shard in shards:
        path = PurePosixPath(shard)
        outside = path.is_absolute() or ".." in path.parts
        if outside or path.suffix != ".safetensors" or not shard.isprintable():
            raise ConfigError(
                f"{index.file} names {shard!r}, which is not a safetensors file in the model's "
                "folder. Download the model again."
            )
    return shards


def _unindexed_weights(names: Collection[str]) -> list[str]:
    if "model.safetensors" in names:
        return ["model.safetensors"]
    # Mistral's own copy of the weights, an adapter, and macOS's "._" companions are not shards.
    others = ("consolidated", "adapter_model", ".")
    return sorted(
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith(others)
    )
