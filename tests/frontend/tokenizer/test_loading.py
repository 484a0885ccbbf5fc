"""Each way to store a tokenizer gives the ids of the library that wrote it."""

import base64
import io
import json
import shutil
import sys
import tempfile

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from jaxllm import ConfigError
from jaxllm.checkpoints.convert import convert
from jaxllm.config.options import EngineOptions
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.frontend.tokenizer.detokenizer import Detokenizer
from jaxllm.hub.fetch import fetch_tokenizer
from tests.config.fake_hub import REPO
from tests.config.test_engine import logged  # noqa: F401
from tests.config.test_hub import hub  # noqa: F401
from tests.frontend.support import frontend_of, write_sentencepiece_tokenizer
from tests.frontend.tokenizer.test_tokenizer import edit_json

# ruff: noqa: F811

TEXTS = ["Hello world", "'The'", " In   1984,\r\n\t東京 🦒", "e\u0301 <unk> HelloWorld 2023"]
PLAIN_TEXTS = ["Hello world", "the cat said 東京"]
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def bare(model_copy):
    """A model with no tokenizer."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model_copy / name).unlink()
    return model_copy


@pytest.fixture(params=["folder", "hub", "converted"])
def published(request, tmp_path):
    """Return a function from a folder to the name by which a user would have that model."""

    def publish(folder):
        if request.param == "hub":
            files = {file.name: file.read_bytes() for file in folder.iterdir()}
            request.getfixturevalue("hub").push(files)
            return REPO
        if request.param == "converted":
            convert(EngineOptions(model=folder), str(tmp_path / "converted"))
            return tmp_path / "converted"
        return folder

    return publish


@pytest.fixture(scope="module")
def smol_file(smol):
    return fetch_tokenizer(EngineOptions(model=smol)) / "tokenizer.json"


def load(model):
    return Tokenizer(EngineOptions(model=model))


def configure(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def ids_of(tokenizer, texts=TEXTS, *, special=True):
    return [tokenizer.encode(text, add_special_tokens=special) for text in texts]


def streamed(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer.pieces, [], skip_special_tokens=False)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.finish()


def assert_follows_its_file(tokenizer, file):
    reference = tokenizers.Tokenizer.from_file(str(file))
    for token_ids, expected in zip(ids_of(tokenizer), ids_of(reference), strict=True):
        assert token_ids == expected.ids
        text = reference.decode(token_ids, skip_special_tokens=False)
        assert tokenizer.decode(token_ids) == text


def test_a_byte_level_tokenizer_is_not_read_as_sentencepiece(smol_file, bare, published):
    shutil.copy(smol_file, bare)
    configure(bare, tokenizer_class="LlamaTokenizerFast", legacy=True)
    tokenizer = load(published(bare))
    assert tokenizer.encode("Hello world", add_special_tokens=True) == [19556, 905]
    assert streamed(tokenizer, [19556, 905]) == "Hello world"
    assert_follows_its_file(tokenizer, smol_file)


@pytest.mark.parametrize("byte_level", [True, False])
@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [
        ("llama", "GPT2Tokenizer"),
        ("llama", "LlamaTokenizer"),
        ("qwen2", "PreTrainedTokenizerFast"),
        ("qwen3", None),
        ("gemma3_text", "GemmaTokenizerFast"),
    ],
)
def test_no_class_changes_the_steps_of_tokenizer_json(
    model_copy, model_type, class_name, byte_level
):
    file = model_copy / "tokenizer.json"
    if byte_level:
        edit_json(file, normalizer={"type": "Lowercase"})
    else:
        write_sentencepiece_tokenizer(model_copy)
    edit_json(model_copy / "config.json", model_type=model_type)
    configure(model_copy, tokenizer_class=class_name)
    assert_follows_its_file(load(model_copy), file)


def write_sentencepiece_model(folder, **options):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["Hello world, said the cat to the other cat in the world"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    ("model_type", "class_name", "add_dummy_prefix"),
    [
        ("llama", "LlamaTokenizer", True),
        ("llama", "LlamaTokenizer", False),
        ("llama", None, True),
        ("mistral", "LlamaTokenizer", True),
        ("gemma3_text", "GemmaTokenizer", False),
    ],
)
def test_tokenizer_model_alone_gives_sentencepieces_ids(
    bare, model_type, class_name, add_dummy_prefix
):
    reference = write_sentencepiece_model(bare, add_dummy_prefix=add_dummy_prefix)
    edit_json(bare / "config.json", model_type=model_type)
    configure(bare, tokenizer_class=class_name, add_bos_token=True, bos_token="<s>")
    tokenizer = load(bare)
    assert ids_of(tokenizer, PLAIN_TEXTS) == reference.encode(PLAIN_TEXTS, add_bos=True)
    assert [streamed(tokenizer, ids) for ids in reference.encode(PLAIN_TEXTS)] == PLAIN_TEXTS


def test_merges_follow_sentencepieces_scores(bare):
    from sentencepiece import SentencePieceProcessor
    from transformers.convert_slow_tokenizer import import_protobuf

    write_sentencepiece_model(bare, remove_extra_whitespaces=False)
    model = import_protobuf().ModelProto.FromString((bare / "tokenizer.model").read_bytes())
    # As in Llama 2's and Mistral's, a run of spaces has an early id and the lowest score.
    model.pieces.insert(259, type(model.pieces[0])(piece="▁▁", score=-1e9))
    (bare / "tokenizer.model").write_bytes(model.SerializeToString())
    reference = SentencePieceProcessor(model_proto=model.SerializeToString())
    texts = ["cat" + " " * count + "the" for count in range(1, 6)]
    configure(bare, tokenizer_class="LlamaTokenizer")
    assert ids_of(load(bare), texts) == reference.encode(texts)


def test_an_install_brings_what_tokenizer_model_needs(request):
    import tomllib

    project = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"]
    assert {"sentencepiece", "protobuf"} <= {each.split(">")[0] for each in project["dependencies"]}


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_settings_apply_as_in_transformers(bare, settings):
    from transformers import AutoTokenizer

    write_sentencepiece_model(bare)
    configure(bare, tokenizer_class="LlamaTokenizer", **settings)
    older = AutoTokenizer.from_pretrained(bare).backend_tokenizer
    older.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    older.pre_tokenizer = None
    older.save(str(bare / "tokenizer.json"))
    texts = [*TEXTS, "<s>Hello</s>the cat"]
    assert ids_of(load(bare), texts) == ids_of(AutoTokenizer.from_pretrained(bare), texts)


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("model_type", "class_name", "applies"),
    [
        ("llama", "GPT2Tokenizer", True),
        ("qwen2", "Qwen2Tokenizer", True),
        ("llama", "PreTrainedTokenizerFast", False),
        ("llama", "LlamaTokenizerFast", False),
    ],
)
def test_add_prefix_space_outranks_the_file_where_a_fitting_class_applies_it(
    model_copy, model_type, class_name, applies, in_file
):
    file = model_copy / "tokenizer.json"
    written = tokenizers.Tokenizer.from_file(str(file))
    written.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=in_file)
    written.save(str(file))
    edit_json(model_copy / "config.json", model_type=model_type)
    configure(model_copy, tokenizer_class=class_name, add_prefix_space=not in_file)
    tokenizer = load(model_copy)
    [token_ids] = ids_of(tokenizer, ["a b"], special=False)
    assert tokenizer.decode(token_ids) == (" a b" if in_file != applies else "a b")


@pytest.mark.parametrize("key", ["add_bos_token", "add_eos_token"])
@pytest.mark.parametrize("value", [False, True])
def test_tokenizer_json_decides_bos_and_eos_as_in_transformers(model_copy, key, value):
    from transformers import AutoTokenizer

    if value:
        edit_json(model_copy / "tokenizer.json", post_processor=None)
    edit_json(model_copy / "tokenizer_config.json", **{key: value})
    assert ids_of(load(model_copy)) == ids_of(AutoTokenizer.from_pretrained(model_copy))


def test_a_tokenizer_loads_with_no_temporary_folder(model_copy, tmp_path, monkeypatch):
    expected = ids_of(load(model_copy))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert ids_of(load(model_copy)) == expected
    monkeypatch.setattr("jaxllm.frontend.tokenizer.loading._SHARED_MEMORY", tempfile.tempdir)
    with pytest.raises(ConfigError, match="Set TMPDIR"):
        load(model_copy)


def write_tekken(folder, special_tokens):
    pieces = [bytes([byte]) for byte in range(256)] + [b"He", b"ll", b"Hell", b"Hello", b" w"]
    tekken = {
        "config": {
            "pattern": r"\p{L}+| ?\S+|\s+",
            "default_vocab_size": 290,
            "default_num_special_tokens": 30,
        },
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
    }
    if special_tokens:
        listed = [{"rank": rank, "token_str": token} for rank, token in enumerate(special_tokens)]
        tekken["special_tokens"] = listed
    (folder / "tekken.json").write_text(json.dumps(tekken))
    edit_json(folder / "config.json", model_type="mistral", bos_token_id=1, eos_token_id=2)


def test_tekken_json_alone_gives_transformers_ids(bare, published):
    from transformers import AutoTokenizer

    write_tekken(bare, ["<unk>", "<s>", "</s>", "[INST]"])
    texts = [*TEXTS, "<s>[INST]Hello"]
    expected = ids_of(AutoTokenizer.from_pretrained(bare), texts)
    frontend = frontend_of(published(bare))
    assert list(map(frontend.encode, texts)) == expected
    assert frontend.render_chat([{"role": "user", "content": "Hi"}]).token_ids[0] == 1


def test_an_older_tekken_json_needs_no_further_package(bare, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    write_tekken(bare, None)
    assert ids_of(load(bare), ["<s>[INST]Hello[/INST][TOOL_CALLS]"]) == [[1, 3, 289, 4, 9]]


def write_faulty_mistral(folder, *more_tokens):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, "he", "The", *more_tokens, *(f"<{index}>" for index in range(100_000))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("h", "e"), ("T", "he")]))
    split = pre_tokenizers.Split(Regex(LLAMA_3_PATTERN), "isolated")
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, in_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    edit_json(folder / "config.json", model_type="mistral", transformers_version="4.43.0")


def cut(tokenizer):
    return [tokenizer.decode([each]) for each in ids_of(tokenizer, ["'The'"])[0]]


def test_mistrals_split_pattern_is_fixed(bare, published, caplog, monkeypatch):
    from transformers.utils import logging

    monkeypatch.setattr(logging.get_logger("transformers"), "handlers", [caplog.handler])
    write_faulty_mistral(bare)
    assert cut(load(published(bare))) == ["'", "The", "'"]
    assert "regex" not in caplog.text


def test_the_fixed_pattern_is_that_of_transformers(bare):
    from transformers import AutoTokenizer

    write_faulty_mistral(bare)
    reference = AutoTokenizer.from_pretrained(bare, fix_mistral_regex=True)
    ours, theirs = (each.backend_tokenizer for each in (load(bare).pretrained, reference))
    assert ours.pre_tokenizer.__getstate__() == theirs.pre_tokenizer.__getstate__()


def test_a_converted_model_keeps_the_fix_of_another_models_tokenizer(bare, tiny, tmp_path):
    write_faulty_mistral(bare)
    convert(EngineOptions(model=tiny(), tokenizer=bare), str(tmp_path / "converted"))
    assert cut(load(tmp_path / "converted")) == ["'", "The", "'"]


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [({"model_type": "llama", "transformers_version": None}, []), ({}, ["<|begin_of_text|>"])],
)
def test_llama_3_keeps_its_own_split_pattern(bare, changes, tokens):
    write_faulty_mistral(bare, *tokens)
    edit_json(bare / "config.json", **changes)
    assert cut(load(bare)) == ["'", "T", "he", "'"]


def test_dropout_left_on_from_training_does_not_change_ids(smol_file, bare):
    definition = json.loads(smol_file.read_bytes())
    definition["model"]["dropout"] = 0.9
    (bare / "tokenizer.json").write_text(json.dumps(definition))
    assert_follows_its_file(load(bare), smol_file)


@pytest.mark.parametrize("special", [False, True])
def test_an_added_token_keeps_its_letters(model_copy, special):
    file = model_copy / "tokenizer.json"
    written = tokenizers.Tokenizer.from_file(str(file))
    written.add_tokens([tokenizers.AddedToken(each, special=special) for each in ("Größe", "čaj")])
    written.save(str(file))
    tokenizer, text = load(model_copy), "é Größe 東 čaj"
    [token_ids] = ids_of(tokenizer, [text], special=False)
    assert {259, 260} < set(token_ids)
    assert tokenizer.decode(token_ids) == streamed(tokenizer, token_ids) == text
    assert tokenizer.decode(token_ids[:2] * 999) == "é" * 999


def test_an_added_token_that_would_get_another_id_is_refused(model_copy):
    added = {"300": {"content": "<|end|>", "special": True}}
    edit_json(model_copy / "tokenizer_config.json", added_tokens_decoder=added)
    with pytest.raises(ConfigError, match=r"'<\|end\|>' the id 300, but it would get 259"):
        load(model_copy)


def test_a_tokenizer_that_was_saved_without_its_spaces_is_refused(model_copy):
    from transformers import LlamaTokenizer

    LlamaTokenizer.from_pretrained(model_copy).save_pretrained(model_copy)
    with pytest.raises(ConfigError, match=r"drop every space.*--tokenizer"):
        load(model_copy)


def test_a_setting_that_tokenizer_json_contradicts_gets_a_warning(model_copy, logged):
    edit_json(model_copy / "tokenizer_config.json", add_bos_token=True)
    load(model_copy)
    assert not logged.messages
    edit_json(model_copy / "tokenizer_config.json", add_prefix_space=True)
    edit_json(model_copy / "tokenizer.json", post_processor=None)
    load(model_copy)
    assert [line.split()[0] for line in logged.messages] == ["add_bos_token", "add_prefix_space"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", '{"é": 1}'.encode("cp1252"), r"tokenizer\.json is not UTF-8"),
    ],
)
def test_a_vocabulary_that_cannot_be_read_gets_its_cause(bare, name, data, cause):
    (bare / name).write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        load(bare)


def test_the_users_tokenizer_can_be_saved(bare, tmp_path):
    write_sentencepiece_model(bare)
    tokenizer = load(bare)
    tokenizer.public.save_pretrained(tmp_path / "saved")
    assert ids_of(load(tmp_path / "saved")) == ids_of(tokenizer)
