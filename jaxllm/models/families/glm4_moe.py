"""GLM-4.5: grouped sigmoid routing, a shared expert, and RoPE on half of each head."""

from dataclasses import replace

from jaxllm.config.model import ModelConfig
from jaxllm.config.names import Names
from jaxllm.config.settings import Settings
from jaxllm.models.families.llama import llama_like
from jaxllm.models.family import (
    MAX_COUNT,
    Family,
    draft_layer_prefixes,
    read_attention,
    read_grouped_moe,
    read_mlp,
    read_norm,
    read_num_layers,
)


def parse(config: Settings) -> ModelConfig:
    attention = replace(
        read_attention(config, partial_rotary=True),
        qkv_bias=config.flag("attention_bias"),
        qk_norm=read_norm(config) if config.flag("use_qk_norm") else None,
    )
    count, dense, moe = read_num_layers(config), read_mlp(config), read_grouped_moe(config)
    first_sparse = config.count("first_k_dense_replace", least=0, most=MAX_COUNT)
    mlps = [moe if moe and index >= first_sparse else dense for index in range(count)]
    model = llama_like(config, [attention] * count, mlps)
    skipped = draft_layer_prefixes(config)
    return replace(model, skipped_prefixes=skipped, mtp_prefix=next(iter(skipped), None))


FAMILIES = {
    "glm4_moe": Family(
        architecture="Glm4MoeForCausalLM",
        parse=parse,
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 128,
            "num_experts_per_tok": 8,
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.0,
            "n_group": 1,
            "topk_group": 1,
            "first_k_dense_replace": 1,
            "norm_topk_prob": True,
            "num_nextn_predict_layers": 1,
        },
        names=Names(
            (((".mlp.router.", ".mlp.gate."), (".shared_expert.", ".shared_experts.")),),
        ),
    )
}
