"""How much one step may hold, by the options or else by the device."""

from msgspec import structs

from jaxllm.config.draft_head import DraftHeadConfig
from jaxllm.config.engine import EngineConfig
from jaxllm.config.latent import PagedLatent
from jaxllm.config.layers import PagedKV
from jaxllm.config.model import ModelConfig
from jaxllm.config.vision import PATCHES_PER_STEP, SquareTower, VisionConfig
from jaxllm.layers.groups import windows_of
from jaxllm.layers.kv_cache import cache_groups, tokens_in_a_row
from jaxllm.parallel.sharding import Layout
from jaxllm.runtime.compile.buckets import token_buckets
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity, DraftCosts, Speculation, StepCosts, TileCapacity

LARGE_GPU_BYTES = 70 << 30
# These GPUs read so many bytes in about 3 ms, and the host takes about 1 ms for a step.
FAST_GPUS, QUICK_WEIGHT_BYTES = (90, 100, 103), 8 << 30
QUICK_TOKENS = 32  # up to here, a step takes about as long as reading the weights
# A GPU reads a weight in the time that it takes to multiply it by about so many tokens.
TOKENS_PER_READ = 200
HEAD_PASS_OVERHEAD = 0.02  # of a step: the launch and the sampler of a draft head's pass
LONE_TOKEN_TIME = 0.87  # one token has kernels of its own, except under batch invariance
MULTIPLIES_PER_HOST_STEP = 300 * 10**9  # what an H100 does in the host's millisecond for a step


def batch_limits(config: EngineConfig, stages: list[Layout], memory: Memory) -> Capacity:
    """Return the engine's capacity, with no pages yet."""
    options, layout = config.options, stages[0]
    starts = tuple(stage.layers.start for stage in stages)
    groups = cache_groups(layout, config.max_model_len, starts)
    sequences, tokens = (32, 256)
    if layout.gpu:
        sequences, tokens = (1024, 8192) if memory.total >= LARGE_GPU_BYTES else (256, 2048)
    if is_encoder := layout.model.is_encoder:
        tokens = max(tokens, config.max_model_len)
        if (options.max_num_batched_tokens or tokens) < config.max_model_len:
            raise ConfigError(
                f"--max-num-batched-tokens is {options.max_num_batched_tokens}, but an encoder "
                f"takes a text of up to {config.max_model_len} tokens in one step. Raise it, or "
                "lower --max-model-len."
            )
    if (ranks := layout.ranks) > 1:  # every device holds all ranks' activations and logits
        sequences = min(sequences, max(128, 2048 // ranks))
        tokens = min(tokens, max(2048, 16384 // ranks))
    vision = layout.model.vision
    whole = vision.max_tile_tokens if vision and vision.bidirectional else 0
    tokens = options.max_num_batched_tokens or max(
        tokens, (options.max_num_seqs or sequences) + whole
    )
    if tokens < whole:
        raise ConfigError(
            f"--max-num-batched-tokens is {tokens}, but the {whole} tokens of an image must share "
            "a step. Raise it, or turn images off with --limit-mm-per-prompt '{\"image\": 0}'."
        )
    # So that an image always fits beside the next token of every other sequence.
    sequences = options.max_num_seqs or min(sequences, tokens - max(0, whole - 1))
    if sequences > tokens:
        raise ConfigError(
            f"--max-num-seqs is {sequences}, but a step of --max-num-batched-tokens {tokens} has "
            f"room for only {tokens} sequences. Lower the first, or raise the second."
        )
    return Capacity(
        num_pages=0,
        page_size=tokens_in_a_row(layout, options.block_size),
        max_num_seqs=ranks * sequences,
        max_num_batched_tokens=ranks * tokens,
        ranks=ranks,
        max_loras=layout.lora.slots if layout.lora else 0,
        windows=windows_of(groups),
        stage_starts=starts,
        speculation=_speculation(config),
        tiles=tile_capacity(vision, tokens) if vision else None,
        step_costs=_step_costs(layout, tokens) if layout.gpu and not is_encoder else None,
        whole_prompts=is_encoder,
        routes=config.routes,
    )


def quick_tokens(layout: Layout, weight_bytes: int) -> int:
    """Return `Capacity.quick_tokens` for a device that holds so many bytes of weights."""
    is_fast = layout.gpu is not None and layout.gpu.compute_capability in FAST_GPUS
    return QUICK_TOKENS if is_fast and weight_bytes < QUICK_WEIGHT_BYTES else 0


def _speculation(config: EngineConfig) -> Speculation | None:
    if (options := config.options.speculative) is None:
        return None
    if not (config.draft and isinstance(head := config.draft.model, DraftHeadConfig)):
        return options.speculation
    costs = _draft_costs(config.model, head, is_invariant=config.options.batch_invariant)
    return structs.replace(options.speculation, taps=head.taps, costs=costs)


def _draft_costs(model: ModelConfig, head: DraftHeadConfig, *, is_invariant: bool) -> DraftCosts:
    (read, multiplied), output = _count_weights(model), model.vocab_size * model.hidden_size
    own = _count_weights(head)[1] + (head.draft_vocab_size or head.vocab_size) * head.hidden_size
    per_value = TOKENS_PER_READ / multiplied  # the time to read one of 16 bits
    paged = (model.layers[index].mixer.state for index in model.paged_layers)
    context = sum(
        (1 if isinstance(each, PagedLatent) else 2) * each.num_heads * each.head_dim
        for each in paged
        if isinstance(each, PagedKV) and each.window is None
    )
    state = sum(s.value_heads * s.key_dim * s.value_dim for s in model.recurrent_layers.values())
    chance = model.moe.experts_per_token / model.moe.num_experts if model.moe else 1.0
    return DraftCosts(
        one_pass=own / (multiplied + output) + HEAD_PASS_OVERHEAD,
        lone_token=1.0 if is_invariant else LONE_TOKEN_TIME,
        per_token=output / multiplied + 2 * state * per_value,  # states are in float32
        per_context_token=context * per_value / (1 + model.fp8_cache),
        expert_share=(read - output - multiplied) / (1 - chance) / read if chance < 1 else 0.0,
        expert_chance=chance,
    )


def _step_costs(layout: Layout, tokens: int) -> StepCosts:
    read, multiplied = _count_weights(layout.model)
    for_devices = TOKENS_PER_READ * read // multiplied
    for_host = MULTIPLIES_PER_HOST_STEP * layout.mesh.size // multiplied
    return StepCosts(tuple(token_buckets(tokens, on_gpu=True)), max(for_devices, for_host))


def _count_weights(model: ModelConfig) -> tuple[int, int]:
    """Count the weights that a step reads, and those that multiply each token of a prompt."""
    every = [each for block in model.layers for each in block.projections(model.hidden_size)]
    read = sum(each.matrices * each.inputs * each.outputs for each in every)
    multiplied = sum(each.active * each.inputs * each.outputs for each in every)
    return read + model.vocab_size * model.hidden_size * model.has_lm_head, multiplied


def tile_capacity(vision: VisionConfig, step_tokens: int) -> TileCapacity:
    """Return room for twice the tiles that a step can touch, or for the largest and a step more."""
    size, largest = vision.slot_tokens, vision.max_tile_tokens
    step_slots = -(-step_tokens // size) + 1
    patches = vision.num_patches if isinstance(vision, SquareTower) else size * vision.merged**2
    return TileCapacity(
        slots=step_slots + max(step_slots, -(-largest // size)),
        tokens=size,
        per_step=PATCHES_PER_STEP // patches * size,
        whole=largest if vision.bidirectional else 0,
    )
