"""A draft head's programs compile for GPUs that are not here, at real widths."""

import json

import pytest
from msgspec import structs

from jaxllm.models.decoder import Model
from jaxllm.runtime.compile.inspection import inspect
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.compile.xla import xla_options
from jaxllm.runtime.drafting.build import draft_layout, draft_module, draft_programs
from jaxllm.runtime.planning.activations import activation_bytes
from jaxllm.types.step import Speculation
from tests.gpu_targets import TARGETS, programs_for
from tests.layouts import config_of
from tests.runtime.test_gpu_programs import LLAMA_8B

pytest.importorskip("triton", reason="Triton is for Linux only")
pytestmark = pytest.mark.slow


def head_programs(folder, capability, devices, speculation, **more):
    options = {
        "max_model_len": 8192,
        "packed_weights": "on" if capability == 90 else "off",
        "speculative_config": speculation | {"num_speculative_tokens": 3},
    } | more
    plain, head = programs_for(folder, capability, devices, **options), config_of(folder, **options)
    capacity = structs.replace(
        plain.capacity, speculation=Speculation(3, taps=head.draft.model.taps)
    )
    target = Programs(Model(plain.layout), plain.layout, capacity, 8192)
    layout = draft_layout(head.draft.model, plain.layout)
    return target, draft_programs(draft_module(layout), layout, target, 8192)


def kernels(programs, name, target):
    found = inspect(programs.trace(name).lower().compile(xla_options(on_gpu=True)))
    shared = TARGETS[programs.layout.gpu.compute_capability][1]
    assert all(kernel.shared_bytes <= shared for kernel in found.kernels), name
    assert found.temporary_bytes <= activation_bytes(target.layout, target.capacity), name
    return " ".join(kernel.name for kernel in found.kernels)


@pytest.mark.parametrize(("capability", "devices"), [(90, 1), (80, 2), (89, 1), (100, 1)])
def test_eagle3_drafts_with_the_kernels_and_takes_in_a_step_without_attention(
    tmp_path, capability, devices
):
    (tmp_path / "config.json").write_text(
        json.dumps(LLAMA_8B | {"num_hidden_layers": 4, "max_position_embeddings": 8192})
    )
    (head := tmp_path / "head").mkdir()
    own = LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    (head / "config.json").write_text(json.dumps(own))
    target, programs = head_programs(tmp_path, capability, devices, {"model": str(head)})
    for name in ("draft_1", "draft_32"):
        found = kernels(programs, name, target)
        linear = "packed" if capability == 90 else "fused_linear"
        assert all(each in found for each in (linear, "attention", "sample_rows")), found
    for name in ("accept_4", "accept_8192"):
        found = kernels(programs, name, target)
        assert "rope_cache" in found and "attention" not in found
    for name in ("locate_1", "place_tokens_4", "place_samples_4", "set_pages"):
        assert not kernels(programs, name, target)
    assert "attention" in kernels(target, "forward_4", target)
    assert "sample_rows" in kernels(target, "sample_full_1024", target)


@pytest.mark.parametrize(
    "model", ["qwen3.5-9b", "glm-4.7-flash", "deepseek-v3.2", "nemotron-3-super-120b-a12b"]
)
def test_mtp_drafts_with_the_kernels_and_takes_in_a_step_without_attention(configs, model):
    target, programs = head_programs(
        configs / model, 90, 1 + 7 * ("3.2" in model), {"method": "mtp"}
    )
    drafting, accepting = (kernels(programs, name, target) for name in ("draft_1", "accept_2048"))
    assert "sample_rows" in drafting and "tasks" in drafting and "tasks" not in accepting


@pytest.mark.parametrize(("sequences", "rows"), [(32, 128), (100, 256), (512, 512)])
def test_one_pass_of_the_output_head_verifies_a_small_batchs_drafts(configs, sequences, rows):
    target, programs = head_programs(
        configs / "qwen3.5-9b", 90, 1, {"method": "mtp"}, max_num_seqs=sequences
    )
    assert f"sample_{rows}" in target.names and f"place_samples_{rows}" in programs.names
    assert target.row_buckets[-1] == rows
    drafting = max(int(name[6:]) for name in programs.names if name.startswith("draft_"))
    assert sequences <= drafting < 2 * sequences
