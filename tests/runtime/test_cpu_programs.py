"""The memory that is set aside for a CPU's programs, against what XLA gives them."""

import pytest

from jaxllm.models.decoder import Model
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.compile.xla import compile_program, xla_options
from jaxllm.runtime.planning.activations import activation_bytes
from jaxllm.types.step import Capacity, TileCapacity
from tests.layouts import layout_of

# With a small vocabulary, the room for logits hides nothing.
DEEP = {"num_hidden_layers": 4, "vocab_size": 1024, "bos_token_id": 0, "eos_token_id": 1}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "program", "options"),
    [
        ("smollm3-3b", "forward_1", {"dtype": "bfloat16", "hf_overrides": DEEP}),
        ("smollm3-3b", "sample_1", {"dtype": "bfloat16"}),
        ("smollm3-3b", "score", {"dtype": "float16"}),
        *(
            pytest.param(model, program, {"dtype": "float16"} | options, marks=slow)
            for model, program, options in [
                ("smollm3-3b", "forward_256", {"hf_overrides": DEEP}),
                ("smollm3-3b", "forward_256", {"hf_overrides": DEEP, "quantization": "fp8"}),
                ("smollm3-3b", "forward_256", {"hf_overrides": DEEP, "tensor_parallel_size": 2}),
                ("smollm3-3b", "forward_lora_256", {"hf_overrides": DEEP, "enable_lora": True}),
                ("qwen2.5-7b-awq", "forward_256", {"hf_overrides": DEEP}),
                ("qwen3-235b-a22b-nvfp4", "forward_256", {"hf_overrides": DEEP}),
                ("glm-4.5-air", "forward_256", {"hf_overrides": DEEP}),
                ("gemma-3-4b", "encode_1", {"dtype": "bfloat16"}),
            ]
        ),
    ],
)
def test_weights_that_a_cpu_widens_fit_the_activation_memory(configs, model, program, options):
    layout = layout_of(configs / model, max_model_len=512, **options)
    capacity = Capacity(
        num_pages=4096,
        page_size=16,
        max_num_seqs=32,
        max_num_batched_tokens=256,
        max_loras=layout.lora.slots if layout.lora else 0,
        tiles=TileCapacity(slots=1, tokens=256, per_step=256, whole=256),
    )
    lowered = Programs(Model(layout), layout, capacity, 512).trace(program).lower()
    used = compile_program(lowered, xla_options(on_gpu=False)).memory_analysis().temp_size_in_bytes
    assert used <= activation_bytes(layout, capacity)
