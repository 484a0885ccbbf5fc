"""A checkpoint holds exactly the model's tensors, or is refused before anything compiles."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, ConfigError
from jaxllm.checkpoints.dummy import dummy_weights
from jaxllm.models.decoder import Model
from jaxllm.parallel.weight import named_weights
from tests.layouts import layout_of
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import reference_model

QUERIES, EMBEDDING = "model.layers.1.self_attn.q_proj.weight", "model.embed_tokens.weight"


def altered(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    tensors |= change(tensors)
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {QUERIES: None}, f"lacks '{QUERIES}'"),
        (lambda t: {"model.extra.bias": t[QUERIES][0]}, "holds 'model.extra.bias'"),
        (lambda t: {QUERIES: t[QUERIES][:-1]}, r"q_proj.weight.*\[143, 72\].*\[144, 72\]"),
        (lambda t: {QUERIES: t[QUERIES].astype(np.int8)}, "q_proj.weight.*INT8"),
        (lambda t: {EMBEDDING: None, "embed_tokens.weight": t[EMBEDDING]}, "bare model"),
        (lambda t: {"lm_head.weight": -t[EMBEDDING]}, "tie_word_embeddings"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tiny, tmp_path, monkeypatch, change, message):
    monkeypatch.setattr("jaxllm.runtime.start.Compiler", lambda *_, **__: pytest.fail("compiled"))
    with pytest.raises(ConfigError, match=message):
        LLM(altered(tiny(tie_word_embeddings=True), tmp_path, change))


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_harmless_extras_and_wider_types_load(tiny, tmp_path, keep_embedding):
    def change(tensors):
        return {
            EMBEDDING: tensors[EMBEDDING] if keep_embedding else None,
            "lm_head.weight": tensors[EMBEDDING].copy(),
            "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(12, np.float32),
            QUERIES: tensors[QUERIES].astype(np.float64),
        }

    source = tiny(tie_word_embeddings=True)
    with LLM(altered(source, tmp_path, change), dtype="float32", num_gpu_blocks_override=16) as llm:
        [output] = llm.generate(random_prompt(4), scored(2))
    assert_matches(output, reference_model(source))


def test_dummy_weights_have_the_benchmarks_distribution(tiny):
    layout = layout_of(tiny(), dtype="bfloat16")
    model = Model(layout)
    arrays = dummy_weights(model, layout, 0)
    for (_, names), array in zip(named_weights(model), arrays, strict=True):
        values = np.asarray(array, np.float64)
        mean, deviation = (1, 0) if "norm" in names[0] else (0, 0.02)
        assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=1e-3)
