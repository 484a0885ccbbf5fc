"""How much memory a program needs beside the weights and the state."""

from jaxllm.config.encoder import GeluMLP
from jaxllm.config.layers import MLP, Attention, GatedAttention, GatedDeltaNet
from jaxllm.config.mamba import Mamba2
from jaxllm.config.quantization import GroupScheme
from jaxllm.layers.attention import head_axes
from jaxllm.layers.delta_net import delta_axes
from jaxllm.layers.mamba import mamba_axes
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.runtime.compile.programs import MAX_SCORED_ROWS
from jaxllm.runtime.planning.latent import latent_attention_bytes
from jaxllm.runtime.step.encoders import encoder_for
from jaxllm.runtime.step.schedules import heads_of
from jaxllm.types.step import Capacity, mask_size
from pallas_kernels.attention.dense.reference import QUERY_BLOCK
from pallas_kernels.attention.schedule import ScheduleFormat
from pallas_kernels.delta_rule.schedule import BLOCK
from pallas_kernels.mixed_input import MIN_WIDENED_TOKENS
from pallas_kernels.target import MOSAIC_TOKENS

_GPU_SLACK_BYTES = 1 << 27


def activation_bytes(layout: Layout, capacity: Capacity, max_model_len: int | None = None) -> int:
    """Return an upper bound on a program's activation memory.

    It cannot be measured first, because the size of the cache is compiled into the programs.
    """
    model, size = layout.model, layout.local_size
    mlps: list[MLP | GeluMLP | None] = [*model.specs(MLP), *model.specs(GeluMLP)]
    mlps += [model.moe.shared_expert] if model.moe else []
    inner = max((size(Axis(mlp.intermediate_size, "tensor")) for mlp in mlps if mlp), default=0)
    attentions = model.specs(Attention)
    queries, keys = (max((size(head_axes(a)[n]) for a in attentions), default=0) for n in (0, 1))
    width = 4 * size(Axis.HIDDEN) + 3 * inner + 3 * queries + 2 * keys
    width += 2 * queries * bool(model.specs(GatedAttention))
    width += 6 * (model.stream_width - model.hidden_size)  # layer inputs are made in float32
    projected, scratch = _recurrent_widths(layout)
    width += projected + scratch + _reordered_copies(layout) * max(inner, queries, projected // 2)
    itemsize = layout.dtype.itemsize if layout.gpu else 4  # a CPU widens 16-bit arithmetic
    body = capacity.max_num_batched_tokens * (width * itemsize + _expert_bytes(layout, itemsize))
    widens = itemsize > layout.dtype.itemsize
    if not layout.gpu:  # it copies out an expert, and widens a layer's matrices
        rows = 3 * size(Axis.EXPERT) if model.moe else 0
        if widens or model.quantization:
            rows = 2 * (rows + 3 * inner + 2 * queries + 2 * keys + 2 * projected)
        body += rows * size(Axis.HIDDEN) * itemsize
    else:  # attention's partial results, and its copy of an FP8 cache's contexts
        tokens, sequences = capacity.max_num_batched_tokens, capacity.max_num_seqs
        mosaic = layout.gpu.mosaic and tokens >= MOSAIC_TOKENS
        kinds = {heads_of(layout, spec) for spec in attentions}
        forms = (ScheduleFormat(tokens, sequences, h, layout.gpu, mosaic=mosaic) for h in kinds)
        body += max((form.scratch_bytes for form in forms), default=0)
        if tokens >= MIN_WIDENED_TOKENS and _has_dense_groups(layout):  # a decoded matrix
            body += max(2 * inner, queries + 2 * keys, projected) * size(Axis.HIDDEN) * itemsize
    body += latent_attention_bytes(layout, capacity, max_model_len or model.max_length)
    logits = max(capacity.max_num_seqs, MAX_SCORED_ROWS) * layout.model.vocab_size * 4
    head = 4 * logits + widens * size(Axis.VOCAB) * size(Axis.HIDDEN) * itemsize
    if model.pooler is not None:  # a mask of tokens for each prompt, and the normed tokens
        pooled = 8 * capacity.max_num_seqs + 12 * model.hidden_size
        head = head * model.has_lm_head + pooled * (
            capacity.max_num_batched_tokens + capacity.max_num_seqs
        )
    if model.is_encoder and not layout.gpu:  # one head's scores for a block of queries
        body += 3 * 4 * QUERY_BLOCK * capacity.max_num_batched_tokens
    if layout.lora:  # A x in float32, for three fused parts and in eight pieces
        body += capacity.max_num_batched_tokens * 3 * layout.lora.max_rank * 4 * 8
        head += logits // layout.mesh.size
    masks = capacity.max_num_seqs * mask_size(model.vocab_size)  # they arrive while a body runs
    tower = 0
    if (encoder := encoder_for(layout)) and model.vision:
        tower = encoder.activation_bytes(itemsize)
        features = model.vision.deep_stack * model.hidden_size * itemsize
        body += capacity.max_num_batched_tokens * features
    if routes := capacity.routes:  # apart, stacked and reduced in int32, and steps' unread results
        body += capacity.max_num_batched_tokens * routes.row_bytes * (12 + 3 * capacity.num_stages)
    largest = max(body, head * layout.is_last, tower)
    return largest + masks + (_GPU_SLACK_BYTES if layout.gpu else 0)


def _recurrent_widths(layout: Layout) -> tuple[int, int]:
    """Return a token's projected elements in a recurrent layer, and those that its kernels add."""
    projected = scratch = 0
    for spec in layout.model.specs(GatedDeltaNet):
        keys, values, heads = map(layout.local_size, delta_axes(spec))
        projected = max(projected, 2 * keys + 2 * values)
        # Projected and convolved inputs, outputs around the norm, solutions, scores and decays.
        scratch = max(scratch, 2 * projected + values + 2 * heads * (BLOCK + 1))
    for mamba in layout.model.specs(Mamba2):
        inner, shared, heads = map(layout.local_size, mamba_axes(mamba))
        projected = max(projected, 2 * inner + 2 * shared + heads)
        # Convolved inputs, outputs before and after the norm, and float32 gates, scores and steps.
        scratch = max(scratch, 5 * inner + 2 * shared + 2 * BLOCK * mamba.groups + 4 * heads)
    return projected, scratch


def _has_dense_groups(layout: Layout) -> bool:
    """Whether any weight but an expert's has group scales."""
    quantization = layout.model.quantization
    return quantization is not None and any(
        isinstance(quantization.scheme(module), GroupScheme) and ".experts." not in module
        for module in quantization.modules
    )


def _reordered_copies(layout: Layout) -> int:
    """Return the copies of a sharded input that activation order makes: all devices', and one."""
    schemes = layout.model.quantization.group_schemes if layout.model.quantization else ()
    return (layout.mesh.size + 1) * any(scheme.order for scheme in schemes)


def _expert_bytes(layout: Layout, itemsize: int) -> int:
    """Return one token's bytes: the router's logits, and rows for each expert that it takes."""
    if (moe := layout.model.moe) is None:
        return 0
    inner, hidden = layout.local_size(Axis.EXPERT), layout.local_size(Axis.HIDDEN)
    pair = inner * (itemsize + 1) + hidden * itemsize  # the inner row is also rounded to FP8
    pair += inner * itemsize * (0 if layout.expert_parallel else _reordered_copies(layout))
    if not layout.gpu:  # the inputs are repeated, and the outputs weighted, in rows of their own
        pair += 2 * hidden * itemsize
    if layout.lora:  # the gate and up rows before the SwiGLU, and A x as for a dense layer
        pair += 2 * inner * itemsize + 2 * layout.lora.max_rank * 4 * 8
    return moe.experts_per_token * pair + 4 * moe.num_experts
