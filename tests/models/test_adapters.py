"""Each request in a mixed batch matches peft with its own adapter, however the model is split."""

import functools
import shutil

import jax
import pytest

from jaxllm import LLM, LoRARequest
from jaxllm.types.errors import GenerationError, RequestError
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_adapters import LINEARS, reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

LIMITS = {"max_num_batched_tokens": 16, "max_num_seqs": 4, "num_gpu_blocks_override": 48}
SETTINGS = {
    "everything": {"target_modules": [*LINEARS, "embed_tokens", "lm_head"]},
    "rank-8": {},
    "rank-4": {"r": 4, "lora_alpha": 3},
    "rank-2": {"r": 2, "lora_alpha": 32},
    "rank-1": {"r": 1},
    "rank-32": {"r": 32},
    "rank-256": {"r": 256, "target_modules": ["q_proj", "down_proj"]},
    "rslora-16": {"r": 16, "lora_alpha": 16, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\.up_proj": 21},
        "alpha_pattern": {"up_proj": 5, "o_proj": 40},
    },
    "first-v": {"r": 2, "target_modules": ["v_proj"], "layers_to_transform": [0]},
    "up": {"target_modules": ["up_proj"]},
    "k-v": {"target_modules": ["k_proj", "v_proj"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "rank-16": {"r": 16, "lora_alpha": 5},
}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    @functools.cache
    def written(base, name):
        if name is None:
            return None
        number = list(SETTINGS).index(name) + 1
        folder = write_adapter(tmp_path_factory.mktemp(name), base, seed=number, **SETTINGS[name])
        return LoRARequest(name, number, str(folder))

    return written


@functools.cache
def reference(base, path):
    return reference_with_adapter(base, path) if path else reference_model(base)


def engine(base, **options):
    if options.get("tensor_parallel_size", 1) > jax.device_count():
        pytest.skip("needs more devices")
    return LLM(base, **{"enable_lora": True, "dtype": "float32"} | LIMITS | options)


def check(llm, base, requests, prompts=None, **sampling):
    prompts = prompts or [random_prompt(3 + 6 * (i % 4), seed=i) for i in range(len(requests))]
    outputs = llm.generate(prompts, scored(5, **sampling), lora_request=requests)
    for output, request in zip(outputs, requests, strict=True):
        assert_matches(output, reference(base, request and request.lora_path))
    return outputs


def test_the_comparison_tells_the_smallest_adapter_from_the_base_model(tiny, adapter):
    with engine(tiny(), enable_lora=False) as llm:
        [output] = llm.generate(random_prompt(9), scored(5))
    with pytest.raises(AssertionError):
        assert_matches(output, reference(tiny(), adapter(tiny(), "first-v").lora_path))


QUICK = {(1, False, 8)}
# Every pair of a size, a number of slots and a way of sharding.
LAYOUTS = [
    pytest.param(*layout, marks=[] if layout in QUICK else pytest.mark.slow)
    for row, size in enumerate((1, 2, 3, 4, 8))
    for column, slots in enumerate((1, 2, 8))
    for layout in [(size, (row + column) % 2 == 1, slots)]
]


@pytest.mark.parametrize(("size", "fully_sharded", "slots"), LAYOUTS)
def test_a_mixed_batch_in_every_layout(tiny, adapter, size, fully_sharded, slots):
    names = ["everything", None, "patterns", "rslora-16", "everything", None]
    options = {"tensor_parallel_size": size, "fully_sharded_loras": fully_sharded}
    with engine(tiny(), max_loras=slots, max_lora_rank=24, **options) as llm:
        check(llm, tiny(), [adapter(tiny(), name) for name in names], prompt_logprobs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("max_rank", "names"),
    [(8, ["rank-8", "rank-4", "rank-1"]), (16, ["rank-8"])],
)
def test_fully_sharded_below_one_rank_a_device(tiny, adapter, max_rank, names):
    options = {"tensor_parallel_size": 8, "fully_sharded_loras": True, "max_loras": 3}
    with engine(tiny(), max_lora_rank=max_rank, **options) as llm:
        check(llm, tiny(), [adapter(tiny(), name) for name in names])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "slot_counts"),
    [(4, [2]), (4, [1, 4]), (1, [1, 2, 4])],
)
def test_enabling_adapters_changes_no_bit_of_the_base_model(tiny, size, slot_counts):
    def answers(**options):
        base = tiny(tie_word_embeddings=True)
        with engine(base, tensor_parallel_size=size, **options) as llm:
            return llm.generate([random_prompt(9), random_prompt(4)], scored(4))

    plain = [output.outputs for output in answers(enable_lora=False)]
    for slots in slot_counts:
        assert [output.outputs for output in answers(max_loras=slots)] == plain


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3])
def test_a_tied_head_and_embedding_have_adapters_of_their_own(tiny, adapter, size):
    base = tiny(tie_word_embeddings=True)
    with engine(base, max_loras=4, tensor_parallel_size=size) as llm:
        names = ["embedding", "head", "everything", None]
        check(llm, base, [adapter(base, name) for name in names])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kv_heads", "size", "fully_sharded"),
    [
        ("qwen2", 2, 8, False),
        ("qwen2", 1, 4, True),
        ("qwen3", 1, 8, False),
        ("qwen3", 2, 4, True),
    ],
)
def test_adapters_on_copied_kv_heads(tiny, adapter, family, kv_heads, size, fully_sharded):
    base = tiny(family, num_attention_heads=8, num_key_value_heads=kv_heads)
    with engine(base, tensor_parallel_size=size, fully_sharded_loras=fully_sharded) as llm:
        check(llm, base, [adapter(base, "k-v"), None])


@pytest.mark.slow
def test_a_slot_keeps_nothing_of_its_last_adapter(tiny, adapter):
    with engine(tiny(), max_lora_rank=256) as llm:
        for name in ("rank-256", "everything", "first-v", "up"):
            check(llm, tiny(), [adapter(tiny(), name)])


@pytest.fixture(scope="module")
def two_slots(tiny):
    with engine(tiny(), max_loras=2) as llm:
        yield llm


@pytest.mark.slow
def test_mixed_ranks_and_one_too_high(tiny, adapter, two_slots):
    names = [None, "rank-2", "rank-8", "rslora-16"]
    check(two_slots, tiny(), [adapter(tiny(), name) for name in names])
    with pytest.raises(RequestError, match=r"32.*16"):
        check(two_slots, tiny(), [adapter(tiny(), "rank-32")])


@pytest.mark.slow
def test_the_highest_rank_comes_last_and_all_share_a_step(tiny, adapter):
    requests = [adapter(tiny(), name) for name in (None, "rank-2", "rank-8", "rank-16")]
    with engine(tiny(), max_loras=3) as llm:
        for count in (3, 4, 4):  # the last batch waits for no adapter to load
            check(llm, tiny(), requests[:count], [random_prompt(4)] * count)


def test_a_cached_prefix_never_crosses_adapters(tiny, adapter, two_slots):
    cached = [
        check(two_slots, tiny(), [adapter(tiny(), name)], [random_prompt(64)])[0].num_cached_tokens
        for name in (None, "k-v", "rank-4", "k-v")
    ]
    assert cached == [0, 0, 0, 48]


def test_more_adapters_than_slots_and_two_broken_ones(tiny, adapter, two_slots, tmp_path):
    good = [adapter(tiny(), name) for name in ("rank-1", "up", "k-v", "head", "rank-4", None)]
    weights = shutil.copytree(good[0].lora_path, tmp_path / "cut") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    broken = [
        LoRARequest(name, 90 + i, str(tmp_path / name)) for i, name in enumerate(["no", "cut"])
    ]
    with pytest.raises(GenerationError) as failure:
        two_slots.generate([random_prompt(7)] * 8, scored(5), lora_request=broken + good)
    assert failure.value.outputs[:2] == [None, None]
    for output, request in zip(failure.value.outputs[2:], good, strict=True):
        assert_matches(output, reference(tiny(), request and request.lora_path))


def test_an_adapter_that_overflows_the_type_is_refused(tiny, tmp_path):
    def inflate(model):
        model.base_model.model.model.layers[1].mlp.up_proj.lora_B["default"].weight.mul_(1e7)

    request = LoRARequest("loud", 1, str(write_adapter(tmp_path, tiny(), edit=inflate)))
    with (
        engine(tiny(), dtype="float16") as llm,
        pytest.raises(RequestError, match=r"1\.mlp\.up_proj"),
    ):
        llm.generate("a", lora_request=request)
