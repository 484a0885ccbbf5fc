"""The PEFT reader, against what peft itself computes and writes."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

from jaxllm.checkpoints.lora import peft, peft_config, peft_tables
from jaxllm.checkpoints.lora.peft import Adaptable, read_adapter
from jaxllm.checkpoints.safetensors import Checkpoint
from jaxllm.hub.adapter_files import stamp
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import AdapterRef
from tests.configs.adapters import ADAPTERS
from tests.tiny_adapters import LINEARS, reference_with_adapter, write_adapter
from tests.tiny_models import reference_model, write_checkpoint

TABLES = ["embed_tokens", "lm_head"]
V_PROJ = "base_model.model.model.layers.0.self_attn.v_proj"
HEAD_TABLE = "base_model.model.lm_head.base_layer.weight"


class Model:
    def __init__(self, folder, family="llama", **settings):
        self.folder = write_checkpoint(folder, family, **settings)
        self.checkpoint = Checkpoint(folder)
        self.modules = {}
        for name, module in reference_model(folder).named_modules():
            if isinstance(module, torch.nn.Linear):
                self.modules[name] = module.in_features, module.out_features
            elif isinstance(module, torch.nn.Embedding):
                self.modules[name] = module.num_embeddings, module.embedding_dim

    def read(self, adapter, max_rank=16, dummy=False):
        ref = adapter if isinstance(adapter, AdapterRef) else reference_to(adapter)
        return read_adapter(
            ref, Adaptable(self.modules), max_rank, None if dummy else self.checkpoint
        )

    def refuses(self, adapter, *words, **options):
        with pytest.raises(RequestError) as caught:
            self.read(adapter, **options)
        for word in ("'team/sql'", *words):
            assert word in str(caught.value)

    def assert_reads_like_peft(self, folder):
        """Each layer adds to its base layer's output what peft's adds, and no other is adapted."""
        updates = self.read(folder)
        layers = {
            name: layer
            for name, layer in reference_with_adapter(
                self.folder, folder
            ).base_model.model.named_modules()
            if isinstance(layer, LoraLayer)
        }
        assert updates.keys() == layers.keys()
        for name, (a, b, scale) in updates.items():
            layer, width = layers[name], self.modules[name][0]
            inputs = torch.arange(width) if layer.lora_embedding_A else torch.eye(width)
            expected = (layer(inputs) - layer.base_layer(inputs)).numpy().T
            assert np.abs(expected).max() > 0.01
            np.testing.assert_allclose(
                scale * b.astype(float) @ a.astype(float), expected, atol=1e-5
            )
        return updates


def reference_to(folder):
    return AdapterRef(name="team/sql", folder=str(folder), stamp=stamp(folder), serial=1)


def configure(folder, **values):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def edit_tensors(folder, edit):
    file = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    save_file(tensors, file)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return write_adapter(folder, model.folder, target_modules=LINEARS + TABLES)


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": LINEARS + TABLES},
        {"target_modules": "all-linear", "exclude_modules": ["o_proj"], "r": 1, "lora_alpha": 0.5},
        {"target_modules": ["v_proj"], "layers_to_transform": [1], "bias": "all"},
        {"target_modules": r".*\.0\.mlp\.(up|down)_proj", "fan_in_fan_out": True},
        *({"init_lora_weights": way} for way in (False, "gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_updates_are_those_of_peft(model, tmp_path, settings, safe_serialization):
    write_adapter(tmp_path, model.folder, safe_serialization=safe_serialization, **settings)
    model.assert_reads_like_peft(tmp_path)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_rslora_and_patterns_scale_like_peft(model, tmp_path, use_rslora):
    write_adapter(
        tmp_path,
        model.folder,
        target_modules=LINEARS + TABLES,
        use_rslora=use_rslora,
        # Two that overlap, a part of a word, an anchor, an alternative, and a whole name.
        rank_pattern={"0.mlp.up_proj": 2, "up_proj": 3, "proj": 4, "^lm_head": 5, "[qk]_proj": 16},
        alpha_pattern={"^layers.*": 1, r"layers\.\d{1}\.mlp.*": 3, "model.embed_tokens|v_proj": 5},
    )
    updates = model.assert_reads_like_peft(tmp_path)
    assert {len(update.a) for update in updates.values()} == {2, 3, 5, 8, 16}


@pytest.mark.parametrize("ensure_weight_tying", [False, True])
@pytest.mark.parametrize(
    "targets", [["embed_tokens"], ["lm_head"], TABLES, r"model\.embed_tokens"], ids=str
)
def test_tied_models_are_adapted_as_by_peft(tied, tmp_path, targets, ensure_weight_tying):
    write_adapter(
        tmp_path, tied.folder, target_modules=targets, ensure_weight_tying=ensure_weight_tying
    )
    tied.assert_reads_like_peft(tmp_path)


@pytest.mark.parametrize("target", TABLES)
@pytest.mark.parametrize("kind", ["model", "tied"])
def test_a_tied_pair_that_is_stored_once_serves_both_tables(request, tmp_path, kind, target):
    base = request.getfixturevalue(kind)
    write_adapter(tmp_path, base.folder, target_modules=[target])
    configure(tmp_path, ensure_weight_tying=True, alpha_pattern={"lm_head": 5})
    assert len(base.assert_reads_like_peft(tmp_path)) == (2 if kind == "tied" else 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_the_stored_float_type_is_kept(model, adapter, dtype):
    def cast(tensors):
        for name in [name for name in tensors if "lora_" in name]:
            tensors[name] = tensors[name].to(getattr(torch, dtype))

    edit_tensors(adapter, cast)
    updates = model.assert_reads_like_peft(adapter)
    assert {update.a.dtype.name for update in updates.values()} == {dtype}


def test_configs_from_real_tools_are_read(model, tmp_path):
    for real in ADAPTERS.values():
        write_adapter(tmp_path, model.folder, r=real["r"], target_modules=real["target_modules"])
        (tmp_path / "adapter_config.json").write_text(json.dumps(real))
        model.assert_reads_like_peft(tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        {"enable_lora": None, "merge_weights": True, "fan_in_fan_out": None},
        {"new_option": False, "new_config": {}, "unsloth_training_method": "qlora"},
        {"modules_to_save": [], "eva_config": {"rho": 2}, "rank_pattern": {"unused": 0}},
    ],
    ids=str,
)
def test_options_without_effect_are_accepted(model, adapter, values):
    before = model.read(adapter)
    configure(adapter, **values)
    np.testing.assert_equal(model.read(adapter), before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(model, adapter, encoding):
    before, file = model.read(adapter), adapter / "adapter_config.json"
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    np.testing.assert_equal(model.read(adapter), before)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["norm"]},
        {"lora_bias": True},
        {"trainable_token_indices": [3]},
        {"layer_replication": [(0, 2), (0, 1)]},
        {"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
    ],
    ids=str,
)
def test_variants_that_peft_writes_are_refused_by_name(model, tmp_path, settings):
    write_adapter(tmp_path, model.folder, **settings)
    model.refuses(tmp_path, next(iter(settings)), "merge_and_unload")


def test_trained_biases_are_refused(tmp_path):
    qwen = Model(tmp_path / "model", "qwen2")
    qwen.refuses(write_adapter(tmp_path / "a", qwen.folder, bias="all"), "k_proj", "bias")


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"target_parameters": "experts"}, "target_parameters"),
        ({"init_lora_weights": "next_years_idea"}, "init_lora_weights"),
        ({"r": 4}, "rank 8, but adapter_config.json says 4"),
        ({"r": 0}, "says 0"),
        ({"r": "8"}, "r is '8'"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": 10**400}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"rank_pattern": ["q_proj"]}, "rank_pattern"),
        ({"rank_pattern": {"q_proj": 1.5}}, "rank_pattern['q_proj']"),
        ({"alpha_pattern": {"q_proj": None}}, "alpha_pattern['q_proj']"),
        ({"alpha_pattern": {"*.q_proj": 2}}, "'*.q_proj' in alpha_pattern"),
        ({"alpha_pattern": {"(" * 4000 + ")" * 4000: 2}}, "regular expression"),
        ({"alpha_pattern": {"(a{999}){999}": 2}}, "repeats"),
        ({"revision": "x" * peft_config.MAX_FILE_BYTES}, "MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_configs_are_refused_by_name(model, adapter, values, word):
    configure(adapter, **values)
    model.refuses(adapter, word)


def test_a_pattern_that_backtracks_for_hours_is_cut_short(model, adapter, monkeypatch):
    monkeypatch.setattr("jaxllm.config.patterns.MAX_PATTERN_SECONDS", 0.1)
    configure(adapter, alpha_pattern={r"((.|.|.)+)+\1\d{9}": 2})
    model.refuses(adapter, "Simplify")


def test_a_rank_above_the_maximum_is_refused_with_both_numbers(model, tmp_path):
    write_adapter(tmp_path, model.folder, rank_pattern={"k_proj": 20, "1.mlp.up_proj": 32})
    model.refuses(tmp_path, "rank is 32", "--max-lora-rank is 16", "--max-lora-rank 32")
    assert model.read(tmp_path, max_rank=32)


@pytest.mark.parametrize(
    ("shape", "word"),
    [({"intermediate_size": 96}, "gate_proj"), ({"num_hidden_layers": 3}, "layers.2")],
)
def test_an_adapter_for_another_model_names_that_model(model, tmp_path, shape, word):
    other = write_checkpoint(tmp_path / "other", **shape)
    model.refuses(write_adapter(tmp_path / "adapter", other), word, str(other))


@pytest.mark.parametrize(
    ("name", "tensor", "word"),
    [
        (f"{V_PROJ}.lora_A.weight", None, "v_proj.lora_B.weight but no lora_A"),
        (f"{V_PROJ}.lora_B.weight", None, "v_proj.lora_A.weight but no lora_B"),
        (f"{V_PROJ}.lora_A.weight", torch.zeros(0), "DeepSpeed"),
        (f"{V_PROJ}.lora_A.weight", torch.zeros(()), "shape []"),
        (f"{V_PROJ}.lora_B.weight", torch.zeros(48, 4), "needs [48, 8]"),
        (f"{V_PROJ}.lora_A.weight", torch.zeros(8, 72, dtype=torch.int8), "int8"),
        (f"{V_PROJ}.lora_magnitude_vector", torch.ones(48), "lora_magnitude_vector"),
        (f"{V_PROJ}.base_layer.weight", torch.ones(48, 72), "v_proj.base_layer.weight"),
        (f"{V_PROJ}2.lora_A.weight", torch.ones(8, 72), "v_proj2"),
        ("lm_head.lora_A.weight", torch.ones(8, 72), "twice"),
        (f"{V_PROJ}.lora_A.default.weight", torch.ones(8, 72), "save_pretrained"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_no_tensor_is_dropped(model, adapter, name, tensor, word):
    edit_tensors(
        adapter, lambda all: all.pop(name) if tensor is None else all.update({name: tensor})
    )
    model.refuses(adapter, word)


def test_an_adapter_with_no_tensors_is_refused(model, adapter):
    edit_tensors(adapter, dict.clear)
    model.refuses(adapter, "no LoRA weights")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_values_that_are_not_finite_are_refused(model, adapter, dtype):
    def put(value):
        matrix = torch.zeros(48, 8, dtype=dtype)
        matrix[-1, -1] = value
        edit_tensors(adapter, lambda tensors: tensors.update({f"{V_PROJ}.lora_B.weight": matrix}))

    put(torch.finfo(dtype).min)
    assert model.read(adapter)
    for value in (torch.nan, torch.inf, -torch.inf):
        put(value)
        model.refuses(adapter, "v_proj", "NaN")


@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("saved", [torch.float32, torch.bfloat16])
def test_saved_tables_must_be_casts_of_the_models(model, adapter, loaded, saved, monkeypatch):
    monkeypatch.setattr(peft_tables, "BLOCK_ELEMENTS", 1000)
    edit_tensors(
        adapter, lambda all: all.update({HEAD_TABLE: all[HEAD_TABLE].to(loaded).to(saved)})
    )
    assert model.read(adapter)
    edit_tensors(adapter, lambda tensors: tensors[HEAD_TABLE][-1, -1].mul_(1.02))
    for _ in range(2):
        model.refuses(adapter, "lm_head.weight", "differs")
    assert model.read(adapter, dummy=True)


def test_tables_are_compared_once_for_each_load(model, adapter, monkeypatch):
    model.read(adapter)
    monkeypatch.delattr(peft_tables, "_is_copy")
    assert model.read(adapter)


@pytest.mark.parametrize("dummy", [False, True])
def test_a_resized_vocabulary_is_refused(model, tmp_path, dummy):
    def resize(adapted):
        adapted.resize_token_embeddings(261, mean_resizing=False)

    write_adapter(tmp_path, model.folder, edit=resize)
    model.refuses(tmp_path, "261 tokens", "259", dummy=dummy)


def test_a_truncated_file_is_refused(model, adapter):
    file = adapter / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    model.refuses(adapter, "truncated")


@pytest.mark.parametrize("change", [configure, shutil.rmtree, lambda at: edit_tensors(at, len)])
def test_files_that_changed_since_the_load_are_not_read(model, adapter, change):
    loaded = reference_to(adapter)
    change(adapter)
    model.refuses(loaded, "Load it again", "--max-cpu-loras")


def test_files_that_change_while_they_are_read_are_refused(model, adapter, monkeypatch):
    def read_header(file, read=peft.read_header):
        configure(adapter, lora_alpha=1000)
        return read(file)

    monkeypatch.setattr(peft, "read_header", read_header)
    model.refuses(adapter, "Load it again")
