"""Turns a folder's tokenizer files into a transformers tokenizer that gives the model's own ids.

transformers' classes take only the vocabulary from tokenizer.json, and build the other steps as
their own model has them. Many checkpoints name a class that does not fit, so here the file decides.
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxllm.config import files
from jaxllm.config.settings import LFS_POINTER, Settings, lfs_pointer_error
from jaxllm.config.text import read_text
from jaxllm.config.tokenizer_settings import (
    FIX_MISTRAL_REGEX,
    TOKENIZER_CONFIG,
    needs_mistral_regex_fix,
)
from jaxllm.frontend.tokenizer import kimi, tekken
from jaxllm.progress import log, muted
from jaxllm.types.errors import ConfigError

_ADVICE = (
    "Name a model that has the same tokenizer with --tokenizer, or send token ids with "
    "--skip-tokenizer-init."
)
_SHARED_MEMORY = "/dev/shm"  # which a container can write to even if its root is read-only
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_SPACE_MARK = "▁"  # SentencePiece's
_SPACE_BYTE = "Ġ"  # as a byte-level vocabulary writes it


def load_tokenizer(folder: Path, name: str) -> Any:
    """Load the tokenizer in `folder`. `name` is what the user called it."""
    with _temporary_folder() as copy:
        try:
            tokenizer = _load(folder, Path(copy), name)
        except Exception as error:  # the Rust back end raises nothing more precise
            cause = str(error).rstrip(".")
            if "trust_remote_code" in cause:
                cause = "it needs code from the model's repository, which jaxllm never runs"
            elif not isinstance(error, ConfigError):
                cause = f"{type(error).__name__}: {cause}"
            raise ConfigError(
                f"Cannot load the tokenizer of {name!r} from {folder} ({cause}). {_ADVICE}"
            ) from error
    tokenizer.name_or_path = name
    return tokenizer


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    for parent in (None, _SHARED_MEMORY):
        with suppress(OSError):
            return tempfile.TemporaryDirectory(dir=parent)
    raise ConfigError("Loading a tokenizer needs a folder to write to. Set TMPDIR to one.")


def _load(folder: Path, copy: Path, name: str) -> Any:
    with muted("transformers", lambda text: "PyTorch" in text):  # advice to install it
        import transformers

    model = Settings.read_optional(folder / "config.json")
    settings = Settings.read_optional(folder / TOKENIZER_CONFIG)
    class_name = settings.get("tokenizer_class", model.get("tokenizer_class"))
    settings = settings.updated({"tokenizer_class": class_name})
    _copy_as_utf8(folder, copy, name)
    if kimi.is_named_by(settings):
        settings = _without_code(copy, settings)
    elif (copy / files.TIKTOKEN).exists():
        raise ConfigError(f"{files.TIKTOKEN} does not say how to split a text, and is not Kimi's")
    # The rest of config.json would only make transformers check the model, and warn of it.
    outline = {"model_type": model.get("model_type", ""), "tokenizer_class": class_name}
    outline["transformers_version"] = transformers.__version__
    (copy / "config.json").write_text(json.dumps(outline))
    tokenizer = _from_vocabulary(copy, settings)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"it is a {type(tokenizer).__name__}, which does not run on the tokenizers library"
        )
    backend = tokenizer.backend_tokenizer
    if getattr(backend.model, "dropout", None):  # left on from training, it makes ids random
        backend.model.dropout = None
    if needs_mistral_regex_fix(folder):
        stated = settings.flag(FIX_MISTRAL_REGEX)
        tekken.fix_split_pattern(backend, whatever_the_vocabulary=stated)
    _name_missing_roles(tokenizer, model)
    _require_spaces(backend)
    _warn_of_unused_settings(tokenizer, settings)
    return tokenizer


def _copy_as_utf8(folder: Path, copy: Path, name: str) -> None:
    """Copy the tokenizer's files as UTF-8.

    transformers reads no other encoding, and would pick up files that a download leaves out.
    """
    (copy / files.MORE_TEMPLATES).mkdir()
    for file in files.tokenizer_files(files.list_with_templates(folder), name):
        if file == files.SENTENCEPIECE_MODEL:
            (copy / file).symlink_to(folder.absolute() / file)
            continue
        text = read_text(folder / file)
        if text.startswith(LFS_POINTER):
            raise lfs_pointer_error(folder / file)
        (copy / file).write_text(text, encoding="utf-8")


def _without_code(copy: Path, settings: Settings) -> Settings:
    """Make the copy of Kimi's files a plain tokenizer, and return its settings."""
    if (copy / files.TIKTOKEN).exists():
        kimi.write_full_tokenizer(copy, settings)
    plain = {k: v for k, v in settings.values.items() if k not in ("auto_map", "tokenizer_class")}
    (copy / TOKENIZER_CONFIG).write_text(json.dumps(plain))
    return Settings(plain, settings.file)


def _from_vocabulary(folder: Path, settings: Settings) -> Any:
    from transformers import TokenizersBackend

    if (folder / files.FULL_TOKENIZER).exists():
        return _from_full_tokenizer(folder, settings)
    if (folder / files.TEKKEN).exists():
        tekken.add_implied_special_tokens(folder / files.TEKKEN)
        tokenizer = TokenizersBackend.from_pretrained(folder)
    elif (folder / files.SENTENCEPIECE_MODEL).exists():
        tokenizer = _from_sentencepiece(folder, settings)
    else:
        tokenizer = _from_named_class(folder)
    _require_declared_ids(tokenizer, _declared_ids(folder, settings))
    return tokenizer


def _from_full_tokenizer(folder: Path, settings: Settings) -> Any:
    from transformers import LlamaTokenizer, TokenizersBackend

    definition = json.loads((folder / files.FULL_TOKENIZER).read_bytes())
    # Llama's class applies `legacy` and `add_prefix_space`, which are not in the file.
    suits_llama = settings.get("tokenizer_class") in _LLAMA_CLASSES and _is_llama_2s(definition)
    tokenizer = None
    if suits_llama or settings.get("auto_map"):  # this refuses a class that needs remote code
        tokenizer = _from_named_class(folder)
    if not (suits_llama and isinstance(tokenizer, LlamaTokenizer)):
        tokenizer = _with_prefix_space(TokenizersBackend.from_pretrained(folder), folder, settings)
    in_file = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
    _require_declared_ids(tokenizer, _declared_ids(folder, settings) | in_file)
    return tokenizer


def _with_prefix_space(as_in_file: Any, folder: Path, settings: Settings) -> Any:
    """Apply an `add_prefix_space` that contradicts the file, if the named class fits and can."""
    wanted = settings.flag("add_prefix_space", in_file := _adds_prefix_space(as_in_file))
    if wanted == in_file:
        return as_in_file
    named = _from_named_class(folder)
    fits = type(getattr(named, "decoder", None)) is type(as_in_file.decoder)
    return named if fits and _adds_prefix_space(named) == wanted else as_in_file


def _adds_prefix_space(tokenizer: Any) -> bool:
    tokens = tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).tokens
    return any(token.startswith((_SPACE_MARK, _SPACE_BYTE)) for token in tokens)


def _is_llama_2s(definition: dict[str, Any]) -> bool:
    """Whether tokenizer.json has the steps of Llama 2's, in their older or their newer form."""
    model, normalizer, splitter = map(definition.get, ("model", "normalizer", "pre_tokenizer"))
    if not model or model.get("type") != "BPE" or not model.get("byte_fallback"):
        return False
    if splitter is None:
        steps = (normalizer or {}).get("normalizers", [])
        return [step["type"] for step in steps] == ["Prepend", "Replace"]
    marks_first_word = splitter["type"] == "Metaspace" and splitter.get("prepend_scheme") != "never"
    return normalizer is None and marks_first_word and not splitter.get("split", True)


def _from_sentencepiece(folder: Path, settings: Settings) -> Any:
    from sentencepiece import SentencePieceProcessor
    from transformers import LlamaTokenizer

    try:
        model = SentencePieceProcessor(model_file=str(folder / files.SENTENCEPIECE_MODEL))
    except (RuntimeError, OSError):
        raise ConfigError(
            f"{files.SENTENCEPIECE_MODEL} is damaged or is not a SentencePiece model, and there "
            f"is no {files.FULL_TOKENIZER}"
        ) from None
    # No class of transformers reads this from the file. Llama's can be told.
    marks_first_word = model.normalize("a").startswith(_SPACE_MARK)
    class_name = settings.get("tokenizer_class")
    if class_name in _LLAMA_CLASSES or (class_name is None and marks_first_word):
        add_prefix_space = settings.flag("add_prefix_space", marks_first_word)
        tokenizer = LlamaTokenizer.from_pretrained(folder, add_prefix_space=add_prefix_space)
    else:
        tokenizer = _from_named_class(folder)
    if hasattr(tokenizer, "backend_tokenizer"):
        _merge_by_score(tokenizer.backend_tokenizer, model)
    return tokenizer


def _merge_by_score(backend: Any, sentencepiece: Any) -> None:
    """Order BPE merges by score. By id, as in transformers, runs of spaces are split wrongly."""
    from tokenizers.models import BPE
    from transformers.convert_slow_tokenizer import generate_merges

    if not isinstance(by_id := backend.model, BPE):
        return
    vocabulary = backend.get_vocab(with_added_tokens=False)
    in_order = sorted(vocabulary, key=vocabulary.get)  # so that ties fall the same way each time
    scores = {piece: sentencepiece.get_score(vocabulary[piece]) for piece in in_order}
    backend.model = BPE(
        vocabulary,
        generate_merges(vocabulary, scores),
        unk_token=by_id.unk_token,
        fuse_unk=by_id.fuse_unk,
        byte_fallback=by_id.byte_fallback,
    )


def _from_named_class(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _declared_ids(folder: Path, settings: Settings) -> dict[str, int]:
    if added := settings.section("added_tokens_decoder").values:
        return {token["content"]: int(token_id) for token_id, token in added.items()}
    return Settings.read_optional(folder / "added_tokens.json").values


def _require_declared_ids(tokenizer: Any, declared: dict[str, int]) -> None:
    """Refuse added tokens whose ids change, as the tokenizers library numbers them in order."""
    for token, token_id in declared.items():
        given = tokenizer.convert_tokens_to_ids(token)
        if given is not None and given != token_id and given >= tokenizer.vocab_size:
            raise ConfigError(
                f"its files give the added token {token!r} the id {token_id}, but it would get "
                f"{given}, because that id is taken or those before it have a gap"
            )


def _name_missing_roles(tokenizer: Any, model: Settings) -> None:
    """Set `bos_token` and `eos_token` from config.json if unset, as chat templates need them."""
    for role in ("bos_token", "eos_token"):
        token_id = model.get(f"{role}_id")
        if role not in tokenizer.init_kwargs and type(token_id) is int:
            token = tokenizer.added_tokens_decoder.get(token_id)
            setattr(tokenizer, role, token and token.content)


def _require_spaces(backend: Any) -> None:
    is_byte_level = backend.token_to_id(_SPACE_BYTE) is not None
    lacks_mark = backend.token_to_id(_SPACE_MARK) is None
    if is_byte_level and lacks_mark and type(backend.pre_tokenizer).__name__ == "Metaspace":
        raise ConfigError(
            "it has a byte-level vocabulary with SentencePiece's steps, so it would drop every "
            "space. transformers 5 saves such a file after loading it with the wrong class"
        )


def _warn_of_unused_settings(tokenizer: Any, settings: Settings) -> None:
    """Warn of settings that have no effect, as transformers and so vLLM ignore them too."""
    added = [None, *tokenizer.backend_tokenizer.encode("").ids]
    is_applied = {
        "add_bos_token": tokenizer.bos_token_id in added,
        "add_eos_token": tokenizer.eos_token_id in added,
        "add_prefix_space": _adds_prefix_space(tokenizer),
    }
    for key in is_applied:
        if settings.get(key) and not is_applied[key]:
            log.warning(
                "%s in %s has no effect, as in vLLM: %s decides what is added to a prompt.",
                *(key, settings.file, files.FULL_TOKENIZER),
            )
