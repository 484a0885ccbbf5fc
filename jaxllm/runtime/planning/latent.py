"""The activation memory of latent attention."""

from jaxllm.config.latent import LatentAttention, SparseLatentAttention
from jaxllm.layers.latent_attention import indexer_shape, latent_shape
from jaxllm.parallel.sharding import Layout
from jaxllm.types.step import Capacity
from pallas_kernels.latent.schedule import latent_format


def latent_attention_bytes(layout: Layout, capacity: Capacity, max_model_len: int) -> int:
    """Return an upper bound for the largest step, or zero for a model with no such layer."""
    specs, capacity = layout.model.specs(LatentAttention), capacity.of_one_rank
    return max((_layer_bytes(layout, spec, capacity, max_model_len) for spec in specs), default=0)


def _layer_bytes(layout: Layout, spec: LatentAttention, capacity: Capacity, length: int) -> int:
    shape, tokens = latent_shape(layout, spec), capacity.max_num_batched_tokens
    itemsize = layout.dtype.itemsize if layout.gpu else 4  # a CPU widens 16-bit arithmetic
    # Queries and results, in each of the two forms and on their way between them.
    row = shape.heads * (2 * shape.rank + shape.rotary + 4 * shape.expanded_dim)
    row += 2 * ((spec.query_rank or 0) + spec.state.head_dim)
    scratch = shape.heads * (shape.key_dim + shape.value_dim) * shape.rank * 2 * 4  # its weight
    if isinstance(spec, SparseLatentAttention):
        indexer = indexer_shape(spec)
        row += 2 * indexer.heads * indexer.dim + indexer.top_k * 4 // itemsize
        rows, words = indexer.scratch_shape(tokens, length + capacity.page_size)
        scratch += 4 * words * (rows if layout.gpu else 4)
    if layout.gpu:
        scratch += latent_format(
            *(tokens, shape, layout.gpu),
            itemsize=itemsize,
            fp8=layout.model.fp8_cache,
            max_sequences=capacity.max_num_seqs,
            max_length=length,
        ).scratch_bytes
    else:  # it holds those twice with an adapter, and widens the matrices
        row *= 2
        matrices = sum(p.inputs * p.outputs for p in spec.projections(layout.model.hidden_size))
        scratch += matrices * 4 * bool(layout.model.quantization or layout.dtype.itemsize < 4)
    return tokens * row * itemsize + scratch
