"""A converted checkpoint gives the devices what its source gives them, and Orbax restores it."""

import json
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

from jaxllm import LLM, ConfigError, LoRARequest
from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.convert import convert
from jaxllm.checkpoints.load import load_weights
from jaxllm.checkpoints.orbax import read as orbax_read
from jaxllm.checkpoints.orbax import write as orbax_write
from jaxllm.checkpoints.orbax.read import converted_tensors
from jaxllm.config.options import EngineOptions
from jaxllm.hub.fetch import fetch_tokenizer, fetch_weights
from jaxllm.hub.manifest import FORMAT_VERSION
from jaxllm.models.decoder import Model
from jaxllm.models.resolve import resolve
from jaxllm.quantization import rounded
from tests.checkpoints.support import fuse, loaded
from tests.checkpoints.test_fp8_load import assert_same, in_fp8
from tests.config.fake_hub import REPO
from tests.config.test_hub import hub  # noqa: F401
from tests.layouts import config_of, layout_of
from tests.matching import TOLERANCE, assert_matches, random_prompt, scored
from tests.tiny_adapters import LINEARS, reference_with_adapter, write_adapter
from tests.tiny_fp8 import USUALLY_IGNORED, alter_tensors, renamed, write_fp8
from tests.tiny_models import FAMILIES, reference_model, write_tokenizer

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

FROZEN = Path(__file__).with_name("frozen")
SMALL = {"dtype": "float32", "num_gpu_blocks_override": 32, "max_model_len": 64, "max_num_seqs": 2}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """With many chunks in a file and several files in a tensor, as a real model has."""
    monkeypatch.setattr(orbax_write, "CHUNK_COLUMNS", 25)
    monkeypatch.setattr(orbax_write, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(orbax_write, "SHARD_BYTES", 70_000)
    monkeypatch.setattr(rounded, "ROUNDED_ELEMENTS", 5200)

    def run(source, name="converted", **options):
        convert(EngineOptions(model=source, **options), str(tmp_path / name))
        return tmp_path / name

    return run


def assert_same_leaves(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_alike_on_any_mesh(tiny, converted, family):
    source = tiny(family)
    out, config = converted(source), config_of(source)
    for size, spread in [(1, False), (3, False), (8, bool(config.model.moe))]:
        ours, theirs = (loaded(each, size, enable_expert_parallel=spread) for each in (out, source))
        assert_same_leaves(ours, theirs)
    assert replace(config_of(out), folder=source, options=config.options) == config


@pytest.mark.parametrize(
    "family", ["granitemoe", slow("llama4"), slow("qwen3_moe"), slow("gemma3")]
)
def test_fp8_is_what_quantizing_on_load_gives(tiny, converted, family):
    source = tiny(family)
    out = converted(source, quantization="fp8")
    theirs = loaded(source, quantization="fp8")
    assert in_fp8(theirs)
    assert_same_leaves(loaded(out), theirs)
    assert config_of(out, quantization="fp8").model == config_of(out).model


@pytest.mark.slow
def test_a_converted_checkpoint_converts_again(tiny, converted):
    out = converted(converted(tiny("mixtral"), "first"), quantization="fp8")
    assert_same_leaves(loaded(out), loaded(tiny("mixtral"), quantization="fp8"))


@pytest.mark.parametrize(
    ("weights", "inputs", "ignore"),
    [
        ("tensor", "static", USUALLY_IGNORED),
        slow((32, 16), "dynamic", USUALLY_IGNORED),
        slow("channel", "dynamic", ("re:.*0.self_attn.k_proj", r"re:.*1.*experts.3.down")),
    ],
)
def test_an_fp8_source_keeps_all_its_scales(tiny, converted, tmp_path, weights, inputs, ignore):
    source = write_fp8(tiny("mixtral"), tmp_path / "fp8", weights, inputs, ignore=ignore).folder
    scales = {"0.self_attn.kv_scale": 3.0, "1.self_attn.v_proj.v_scale": 5.0}
    alter_tensors(
        source, lambda _: {f"model.layers.{k}": torch.tensor(v) for k, v in scales.items()}
    )
    ours, theirs = (loaded(each, 3, kv_cache_dtype="fp8") for each in (converted(source), source))
    assert_same_leaves(ours, theirs)
    assert ours["model.layers.1.self_attn.cache_scales"].tolist() == [1, 5]


@pytest.mark.slow
def test_fused_fp8_experts_convert(tiny, converted, tmp_path):
    source = write_fp8(tiny("scout"), tmp_path / "fp8").folder
    separate = loaded(source, 2)
    alter_tensors(source, fuse({"weight": "", "weight_scale": ".weight_scale"}, inputs_first=True))
    assert_same(loaded(converted(source), 2), separate)


def test_a_tied_pair_is_stored_once(tiny, converted, tmp_path):
    tied = tiny(tie_word_embeddings=True)
    source = shutil.copytree(tied, tmp_path / "source")
    alter_tensors(source, lambda tensors: {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    both = converted(source, "both")
    alter_tensors(source, lambda t: renamed(t, "model.embed_tokens.weight", "lm_head.weight"))
    for out in (both, converted(source, "head")):
        assert len(converted_tensors(out)) == len(load_file(tied / "model.safetensors"))
        assert_same_leaves(loaded(out), loaded(tied))


def test_plain_orbax_restores_it_also_onto_a_mesh(tiny, converted):
    import orbax.checkpoint as ocp

    stored = load_file(tiny("mixtral") / "model.safetensors")
    weights = converted(tiny("mixtral"), quantization="fp8") / "weights"
    with ocp.StandardCheckpointer() as checkpointer:
        tree = checkpointer.restore(weights)
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        split = jax.NamedSharding(mesh, jax.P("x"))
        name = "model.layers.1.mlp.experts.up_proj.weight"
        like = jax.ShapeDtypeStruct(tree[name].shape, tree[name].dtype, sharding=split)
        sharded = checkpointer.restore(weights, tree | {name: like})[name]
    np.testing.assert_array_equal(tree["lm_head.weight"], stored["lm_head.weight"])
    assert (sharded.sharding, sharded.dtype.name) == (split, "float8_e4m3fn")
    np.testing.assert_allclose(
        np.asarray(sharded)[5].astype(np.float32) * tree[f"{name}_scale"][5],
        stored["model.layers.1.block_sparse_moe.experts.5.w3.weight"],
        rtol=2**-4,
        atol=1e-5,
    )


def test_a_stage_and_a_device_read_only_their_own_chunks(tiny, converted, monkeypatch):
    out, read, checked = converted(tiny()), [], orbax_read._checked

    def spy(file, *place):
        read.append((str(file.name), (values := checked(file, *place)).nbytes))
        return values

    monkeypatch.setattr(orbax_read, "_checked", spy)
    layout = replace(layout_of(out), stage=range(1, 2))
    list(load_weights(ModelCheckpoint(out, layout.model), Model(layout), layout))
    assert not [name for name, _ in read if "layers.0" in name or "embed" in name]
    head = converted_tensors(out)["lm_head.weight"]
    for index in [(slice(20, 40),), (slice(None), slice(24, 48))]:
        read.clear()
        wanted = head.read(index).nbytes
        assert wanted < sum(size for _, size in read) < 1.2 * wanted


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"tensor_parallel_size": 4}, {"pipeline_parallel_size": 2}])
def test_it_runs_with_an_adapter_and_new_weights(tiny, converted, tmp_path, mesh):
    source, prompt = tiny(), random_prompt(9)
    adapter = write_adapter(tmp_path / "lora", source, target_modules=[*LINEARS, "lm_head"])
    with LLM(converted(source), enable_lora=True, **SMALL | mesh) as llm:
        [adapted] = llm.generate(prompt, scored(4), lora_request=LoRARequest("a", 1, adapter))
        llm.update_weights(load_file(source / "model.safetensors"))
        [plain] = llm.chat([{"role": "user", "content": "Hi"}], scored(4))
    assert_matches(adapted, reference_with_adapter(source, adapter))
    assert_matches(plain, reference_model(source))


def test_it_holds_the_overrides_the_tokenizer_and_every_template(tiny, converted, tmp_path):
    write_tokenizer(other := tmp_path / "other")
    (other / "additional_chat_templates").mkdir()
    (other / "additional_chat_templates/tool_use.jinja").write_text("tools")
    out = converted(tiny(), tokenizer=str(other), hf_overrides={"max_position_embeddings": 99})
    assert config_of(out).max_model_len == 99
    for file in other.rglob("*.*"):
        assert (out / file.relative_to(other)).read_bytes() == file.read_bytes()
    with pytest.raises(ConfigError, match="has no tokenizer"):
        fetch_tokenizer(EngineOptions(model=converted(tiny(), "bare", skip_tokenizer_init=True)))


@pytest.mark.slow
def test_it_loads_from_the_hub(tiny, converted, hub):  # noqa: F811
    out = converted(tiny())
    files = [file for file in out.rglob("*") if file.is_file()]
    hub.push({str(file.relative_to(out)): file.read_bytes() for file in files})
    options = resolve(EngineOptions(model=REPO)).options
    assert sorted(hub.downloads) == [
        "config.json",
        "generation_config.json",
        "jaxllm_manifest.json",
    ]
    assert_same_leaves(loaded(fetch_weights(options)), loaded(tiny()))


@pytest.mark.slow
def test_a_start_imports_neither_orbax_nor_tensorstore(tiny, converted):
    code = f"""if True:
        import sys, jaxllm
        jaxllm.LLM({str(converted(tiny()))!r}, **{SMALL})
        assert not {{"orbax.checkpoint", "tensorstore"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def thawed(name, folder):
    with tarfile.open(FROZEN / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "model"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_is_frozen_and_still_loads(tmp_path, version):
    gemma = loaded(thawed(f"v{version}-gemma3", tmp_path / "gemma"), kv_cache_dtype="fp8")
    assert gemma["model.layers.1.self_attn.cache_scales"].tolist() == [2, 5]
    assert len(in_fp8(loaded(thawed(f"v{version}-llama4_vision", tmp_path / "llama")))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v1-llama4_vision", "v1-gemma3"])
def test_a_frozen_checkpoint_still_answers_as_transformers_did(tmp_path, name):
    with LLM(thawed(name, tmp_path), **SMALL) as llm:
        expected = json.loads((tmp_path / "expected.json").read_text())
        image = {"image": Image.open(tmp_path / "image.png")}
        [output] = llm.generate(
            {"prompt": expected["prompt"], "multi_modal_data": image}, scored(6)
        )
    [answer] = output.outputs
    assert list(answer.token_ids) == expected["token_ids"]
    ours = [
        row[token].logprob for row, token in zip(answer.logprobs, answer.token_ids, strict=True)
    ]
    assert ours == pytest.approx(expected["logprobs"], abs=TOLERANCE)
