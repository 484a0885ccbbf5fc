"""A draft model's layout and capacity, derived from the target model's."""

from msgspec.structs import replace

from jaxllm.config.model import ModelConfig
from jaxllm.parallel.sharding import Layout
from jaxllm.types.step import Capacity


def draft_layout(model: ModelConfig, main: Layout) -> Layout:
    return Layout(model, main.mesh, main.dtype, main.gpu)


def draft_capacity(main: Capacity) -> Capacity:
    return replace(
        main,
        max_loras=0,
        windows=(None,),
        tiles=None,
        speculation=None,
        packed_weights=False,
        tail_pages=0,
    )
