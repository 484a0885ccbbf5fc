"""The values in public models' config.json, without the keys that only training reads.

They describe checkpoints by Meta (Llama), Google (Gemma), Alibaba (Qwen), Mistral AI, Microsoft
(Phi), Ai2 (OLMo), Z.ai (GLM), MiniMax, NVIDIA (Nemotron), IBM (Granite), DeepSeek, Moonshot (Kimi),
OpenAI (gpt-oss) and Hugging Face (SmolLM3). All but SmolLM3's and
OLMo 2's were read from copies in public repositories, not from the hub. A key that a published file
leaves to its default is left out here too, since tests compare the defaults.
"""

import json
import sys
from pathlib import Path


def _sizes(layers, hidden, mlp, heads, kv_heads, vocabulary, length):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
    }


def _family(model_type, architecture, **values):
    common = {"model_type": model_type, "architectures": [architecture], "torch_dtype": "bfloat16"}
    return common | values


def _decoder(model_type, architecture, *, eps, theta, **values):
    common = {"hidden_act": "silu", "rms_norm_eps": eps, "rope_theta": theta}
    return _family(model_type, architecture, **common, tie_word_embeddings=False, **values)


def _llama3_rope(factor):
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def _fp8(**values):
    unset = dict.fromkeys(("actorder", "block_structure", "group_size"))
    return {"type": "float", "num_bits": 8, "symmetric": True} | unset | values


_MINIMAX_FP8 = {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]}
_NEMOTRON_3 = (
    _family("nemotron_h", "NemotronHForCausalLM", layer_norm_epsilon=1e-5, head_dim=128)
    | {"mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4, "expand": 2}
    | {"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "use_conv_bias": True}
    | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "norm_topk_prob": True}
    | {"rope_theta": 10000, "partial_rotary_factor": 1.0, "sliding_window": None}
)
_FP8_DYNAMIC = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "kv_cache_scheme": None,
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _fp8(strategy="channel", dynamic=False, observer="minmax"),
            "input_activations": _fp8(strategy="token", dynamic=True, observer=None),
            "output_activations": None,
        }
    },
}
_FP8_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head"]
    + [
        f"model.layers.{layer}.{module}"
        for layer in range(48)
        for module in ("input_layernorm", "mlp.gate", "post_attention_layernorm")
    ],
}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_W4A16 = {  # Kimi-K2.5's settings, in groups of 128 and for all but the head
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "symmetric": True, "dynamic": False}
            | {"strategy": "group", "group_size": 128},
        }
    },
}
_NVFP4 = {  # published in hf_quant_config.json
    "producer": {"name": "modelopt", "version": "0.33.0"},
    "quantization": {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
        "group_size": 16,
        "exclude_modules": [*(f"model.layers.{layer}.mlp.gate" for layer in range(94)), "lm_head"],
    },
}
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
        *("model.embed_tokens", "lm_head"),
    ],
}

_LLAMA = _decoder("llama", "LlamaForCausalLM", eps=1e-5, theta=5e5) | {
    "rope_scaling": _llama3_rope(8.0),
    "attention_bias": False,
    "mlp_bias": False,
    "pretraining_tp": 1,
    "bos_token_id": 128000,
    "eos_token_id": [128001, 128008, 128009],
}
_LLAMA_8B = _LLAMA | _sizes(32, 4096, 14336, 32, 8, 128256, 131072) | {"eos_token_id": 128001}

_MISTRAL = {"eps": 1e-5, "theta": 1e6, "sliding_window": None, "bos_token_id": 1, "eos_token_id": 2}

_QWEN = {"eps": 1e-6, "use_sliding_window": False, "bos_token_id": 151643, "eos_token_id": 151645}
_QWEN25_7B = (
    _decoder("qwen2", "Qwen2ForCausalLM", theta=1e6, **_QWEN)
    | _sizes(28, 3584, 18944, 28, 4, 152064, 32768)
    | {"sliding_window": 131072, "max_window_layers": 28}
)
_QWEN3 = _decoder("qwen3", "Qwen3ForCausalLM", theta=1000000, **_QWEN) | {
    "head_dim": 128,
    "attention_bias": False,
    "rope_scaling": None,
    "sliding_window": None,
}
_QWEN3_30B = (
    _QWEN3
    | _family("qwen3_moe", "Qwen3MoeForCausalLM", max_window_layers=48)
    | _sizes(48, 2048, 6144, 32, 4, 151936, 40960)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
)


def _gemma3_with_tower(**text):
    rope = {"rope_type": "linear", "factor": 8.0}
    return _family("gemma3", "Gemma3ForConditionalGeneration") | {
        "eos_token_id": [1, 106],
        "boi_token_index": 255999,
        "eoi_token_index": 256000,
        "image_token_index": 262144,
        "mm_tokens_per_image": 256,
        "text_config": {"model_type": "gemma3_text", "sliding_window": 1024, "rope_scaling": rope}
        | text,
        "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False}
        | {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304}
        | {"num_attention_heads": 16, "image_size": 896, "patch_size": 14},
    }


def _llama4(length, **text):
    return _family("llama4", "Llama4ForConditionalGeneration") | {
        "boi_token_index": 200080,
        "eoi_token_index": 200081,
        "image_token_index": 200092,
        "text_config": {"model_type": "llama4_text", "torch_dtype": "bfloat16"}
        | _sizes(48, 5120, 8192, 40, 8, 202048, length)
        | {"head_dim": 128, "intermediate_size_mlp": 16384, "num_experts_per_tok": 1}
        | {"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 5e5}
        | {"attention_bias": False, "attention_chunk_size": 8192}
        | {"bos_token_id": 200000, "eos_token_id": [200001, 200007, 200008], "pad_token_id": 200018}
        | text,
        "vision_config": {"model_type": "llama4_vision_model", "hidden_act": "gelu"}
        | {"num_hidden_layers": 34, "hidden_size": 1408, "intermediate_size": 5632}
        | {"num_attention_heads": 16, "norm_eps": 1e-5, "rope_theta": 10000}
        | {"image_size": 336, "patch_size": 14, "num_channels": 3, "pixel_shuffle_ratio": 0.5}
        | {"projector_input_dim": 4096, "projector_output_dim": 4096, "vision_output_dim": 4096}
        | {"multi_modal_projector_bias": False}
        | {"vision_feature_layer": -1, "vision_feature_select_strategy": "default"},
    }


_PHI4_MINI_ROPE = {
    "type": "longrope",
    "short_factor": [1.0] * 48,
    # Only the first 31 are the published ones, which go on to 47.77 in uneven steps.
    "long_factor": [1.118320672**pair for pair in range(31)] + [32.0] * 17,
}
_OLMO3_ROPE = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "attention_factor": 1.2079441541679836,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}


def _gpt_oss(layers, experts):
    """The published file, less its `quantization_config`. It names no dtype."""
    rope = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
    rope |= {"original_max_position_embeddings": 4096, "truncate": False}
    return (
        {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "hidden_act": "silu"}
        | _sizes(layers, 2880, 2880, 64, 8, 201088, 131072)
        | {"head_dim": 64, "attention_bias": True, "rms_norm_eps": 1e-5, "swiglu_limit": 7.0}
        | {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
        | {"sliding_window": 128, "rope_theta": 150000, "rope_scaling": rope}
        | {"num_local_experts": experts, "num_experts_per_tok": 4, "experts_per_token": 4}
        | {"initial_context_length": 4096, "tie_word_embeddings": False}
        | {"eos_token_id": 200002, "pad_token_id": 199999}
    )


MODELS = {
    "llama-3.1-8b": _LLAMA_8B,
    "llama-3.1-70b": _LLAMA | _sizes(80, 8192, 28672, 64, 8, 128256, 131072),
    "llama-3.2-1b": _LLAMA
    | _sizes(16, 2048, 8192, 32, 8, 128256, 131072)
    | {"head_dim": 64, "rope_scaling": _llama3_rope(32.0), "tie_word_embeddings": True},
    # Not a published file: the 8B with the scheme of llm-compressor's FP8-dynamic checkpoints.
    "llama-3.1-8b-fp8-dynamic": _LLAMA_8B
    | {"quantization_config": _FP8_DYNAMIC | {"ignore": ["lm_head"]}},
    "llama-4-scout": _llama4(
        10485760,
        num_local_experts=16,
        interleave_moe_layer_step=1,
        no_rope_layers=[],
        rope_scaling=_llama3_rope(8.0),
        use_qk_norm=True,
        for_llm_compressor=False,
    ),
    # The copy that was read has no `ignore` list, so every linear layer counts as FP8.
    "llama-4-maverick-fp8": _llama4(
        1048576,
        num_local_experts=128,
        interleave_moe_layer_step=2,
        nope_layer_interval=4,
        rope_scaling=None,
        use_qk_norm=False,
        for_llm_compressor=True,
    )
    | {"quantization_config": _FP8_DYNAMIC},
    "gemma-3-1b": _family("gemma3_text", "Gemma3ForCausalLM", hidden_activation="gelu_pytorch_tanh")
    | _sizes(26, 1152, 6912, 4, 1, 262144, 32768)
    | {"head_dim": 256, "query_pre_attn_scalar": 256, "attention_bias": False}
    | {"sliding_window": 512, "sliding_window_pattern": 6, "cache_implementation": "hybrid"}
    | {"rope_theta": 1000000, "rope_local_base_freq": 10000, "rope_scaling": None}
    | {"rms_norm_eps": 1e-6, "attn_logit_softcapping": None, "final_logit_softcapping": None}
    | {"bos_token_id": 2, "eos_token_id": [1, 106], "pad_token_id": 0},
    "gemma-3-4b": _gemma3_with_tower(
        num_hidden_layers=34, hidden_size=2560, intermediate_size=10240
    ),
    "gemma-3-27b": _gemma3_with_tower(
        num_hidden_layers=62,
        hidden_size=5376,
        intermediate_size=21504,
        num_attention_heads=32,
        num_key_value_heads=16,
        head_dim=128,
        query_pre_attn_scalar=168,
    ),
    "mistral-7b-v0.3": _decoder("mistral", "MistralForCausalLM", **_MISTRAL)
    | _sizes(32, 4096, 14336, 32, 8, 32768, 32768)
    # transformers 4.38 wrote out its own defaults, which are not the model's.
    | {"max_length": 20, "top_k": 50, "is_decoder": False, "pad_token_id": None},
    "mixtral-8x7b": _decoder("mixtral", "MixtralForCausalLM", **_MISTRAL)
    | _sizes(32, 4096, 14336, 32, 8, 32000, 32768)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2.5-7b": _QWEN25_7B,
    "qwen2.5-7b-awq": _QWEN25_7B | {"torch_dtype": "float16", "quantization_config": _AWQ},
    "qwen3-0.6b": _QWEN3
    | _sizes(28, 1024, 3072, 16, 8, 151936, 40960)
    | {"max_window_layers": 28, "tie_word_embeddings": True},
    "qwen3-8b": _QWEN3 | _sizes(36, 4096, 12288, 32, 8, 151936, 40960) | {"max_window_layers": 36},
    "qwen3-30b-a3b": _QWEN3_30B,
    "qwen3-30b-a3b-fp8": _QWEN3_30B | {"quantization_config": _FP8_BLOCKS},
    "qwen3-235b-a22b-nvfp4": _QWEN3_30B
    | _sizes(94, 4096, 12288, 64, 4, 151936, 40960)
    | {"moe_intermediate_size": 1536, "max_window_layers": 94, "quantization_config": _NVFP4},
    "phi-3-mini-4k": _decoder("phi3", "Phi3ForCausalLM", eps=1e-5, theta=10000.0, rope_scaling=None)
    | _sizes(32, 3072, 8192, 32, 32, 32064, 4096)
    | {"original_max_position_embeddings": 4096, "sliding_window": 2047, "attention_bias": False}
    | {"bos_token_id": 1, "eos_token_id": 32000, "pad_token_id": 32000},
    "phi-4-mini": _decoder("phi3", "Phi3ForCausalLM", eps=1e-5, theta=10000.0)
    | _sizes(32, 3072, 8192, 24, 8, 200064, 131072)
    | {"original_max_position_embeddings": 4096, "sliding_window": 262144}
    | {"partial_rotary_factor": 0.75, "rope_scaling": _PHI4_MINI_ROPE, "tie_word_embeddings": True}
    | {"attention_bias": False, "mlp_bias": False, "lm_head_bias": False}
    | {"full_attn_mod": 1, "interpolate_factor": 1}
    | {"auto_map": {"AutoTokenizer": "Xenova/gpt-4o"}}
    | {"bos_token_id": 199999, "eos_token_id": 199999, "pad_token_id": 199999},
    "phi-4": _decoder("phi3", "Phi3ForCausalLM", eps=1e-5, theta=250000.0, rope_scaling=None)
    | _sizes(40, 5120, 17920, 40, 10, 100352, 16384)
    | {"original_max_position_embeddings": 16384, "sliding_window": None, "attention_bias": False}
    | {"bos_token_id": 100257, "eos_token_id": 100265, "pad_token_id": 100349},
    "olmo-2-1b": _decoder("olmo2", "Olmo2ForCausalLM", eps=1e-6, theta=500000, rope_scaling=None)
    | _sizes(16, 2048, 8192, 16, 16, 100352, 4096)
    | {"attention_bias": False, "eos_token_id": 100257, "pad_token_id": 100277},
    "olmo-3-32b": _decoder("olmo3", "Olmo3ForCausalLM", eps=1e-6, theta=500000)
    | _sizes(64, 5120, 27648, 40, 8, 100278, 65536)
    | {"layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 16, "sliding_window": 4096}
    | {"rope_scaling": _OLMO3_ROPE, "attention_bias": False, "pad_token_id": 100277},
    "glm-4.5-air": _decoder("glm4_moe", "Glm4MoeForCausalLM", eps=1e-5, theta=1000000)
    | _sizes(46, 4096, 10944, 96, 8, 151552, 131072)
    | {"head_dim": 128, "attention_bias": True, "use_qk_norm": False}
    | {"partial_rotary_factor": 0.5, "rope_scaling": None, "num_nextn_predict_layers": 1}
    | {"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    | {"norm_topk_prob": True, "routed_scaling_factor": 1.0}
    | {"eos_token_id": [151329, 151336, 151338], "pad_token_id": 151329},
    "nemotron-3-nano-30b-a3b": _NEMOTRON_3
    | _sizes(52, 2688, 1856, 32, 2, 131072, 262144)
    | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "mamba_num_heads": 64}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "nemotron-3-super-120b-a12b": _NEMOTRON_3
    | _sizes(88, 4096, 2688, 32, 2, 131072, 262144)
    | {"hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME"}
    | {"n_routed_experts": 512, "num_experts_per_tok": 22, "routed_scaling_factor": 5.0}
    | {"moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376}
    | {"moe_latent_size": 1024, "mamba_num_heads": 128, "num_nextn_predict_layers": 1},
    "granite-4.0-h-tiny": _family("granitemoehybrid", "GraniteMoeHybridForCausalLM")
    | _sizes(40, 1536, 512, 12, 4, 100352, 131072)
    | {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "rms_norm_eps": 1e-5}
    | {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
    | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
    | {"attention_multiplier": 0.0078125, "embedding_multiplier": 12, "logits_scaling": 6}
    | {"residual_multiplier": 0.22, "position_embedding_type": "nope", "tie_word_embeddings": True},
    "minimax-m2.5": _decoder("minimax_m2", "MiniMaxM2ForCausalLM", eps=1e-6, theta=5000000)
    | _sizes(62, 3072, 1536, 48, 8, 200064, 196608)
    | {"head_dim": 128, "rotary_dim": 64, "attn_type_list": [1] * 62}
    | {"use_qk_norm": True, "qk_norm_type": "per_layer"}
    | {"num_local_experts": 256, "num_experts_per_tok": 8, "shared_intermediate_size": 0}
    | {"scoring_func": "sigmoid", "use_routing_bias": True, "num_mtp_modules": 3}
    | {"quantization_config": _FP8_BLOCKS | _MINIMAX_FP8},
    "gpt-oss-20b": _gpt_oss(24, 32) | {"quantization_config": _MXFP4},
    "gpt-oss-120b": _gpt_oss(36, 128) | {"quantization_config": _MXFP4},
    "gpt-oss-20b-bf16": _gpt_oss(24, 32),
    "gpt-oss-120b-bf16": _gpt_oss(36, 128),
    "smollm3-3b": _decoder("smollm3", "SmolLM3ForCausalLM", eps=1e-6, theta=5e6, rope_scaling=None)
    | _sizes(36, 2048, 11008, 16, 4, 128256, 65536)
    | {"no_rope_layers": [1, 1, 1, 0] * 9, "no_rope_layer_interval": 4}
    | {"layer_types": ["full_attention"] * 36, "max_window_layers": 28}
    | {"use_sliding_window": False, "sliding_window": None}
    | {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": True}
    | {"bos_token_id": 128000, "eos_token_id": 128012, "pad_token_id": 128004},
}
# No file is copied here: these are what the benchmarks of 4-bit weights run.
MODELS |= {
    f"{name}-w4a16": MODELS[name] | {"quantization_config": _W4A16}
    for name in ("qwen3-8b", "llama-3.1-70b")
}

_DELTA_NET = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_5 = _DELTA_NET | {
    "attn_output_gate": True,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "eos_token_id": 248044,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_QWEN3_6_MOE = _QWEN3_5 | _QWEN_EXPERTS | _sizes(40, 2048, 512, 16, 2, 248320, 262144)
_QWEN3_6_MOE |= {"num_experts": 256, "num_experts_per_tok": 8}
_QWEN_GATES = "mlp.gate", "mlp.shared_expert_gate"
_QWEN3_6_FP8 = {
    "modules_to_not_convert": ["lm_head"]
    + [
        f"model.language_model.layers.{layer}.{name}"
        for layer in range(40)
        for name in (*(f"linear_attn.in_proj_{x}" for x in ("a", "b", "ba")), *_QWEN_GATES)
    ]
}
# Without the towers, which are not run, and `layer_types`, which the interval implies.
MODELS |= {
    "qwen3.5-9b": _family("qwen3_5", "Qwen3_5ForConditionalGeneration", tie_word_embeddings=False)
    | {"text_config": _QWEN3_5 | _sizes(32, 4096, 12288, 16, 4, 248320, 262144)},
    "qwen3.6-35b-a3b-fp8": _family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
    | {"tie_word_embeddings": False, "quantization_config": _FP8_BLOCKS | _QWEN3_6_FP8}
    | {"text_config": _QWEN3_6_MOE},
    "qwen3-next-80b-a3b": _decoder("qwen3_next", "Qwen3NextForCausalLM", eps=1e-6, theta=10000000)
    | _sizes(48, 2048, 5120, 16, 2, 151936, 262144)
    | _DELTA_NET
    | _QWEN_EXPERTS
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    | {"partial_rotary_factor": 0.25, "decoder_sparse_step": 1, "mlp_only_layers": []},
}

_GEMMA4 = {
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_GEMMA4_LARGE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
# Without the towers, and without `layer_types` and `rope_parameters`, which are the defaults.
MODELS |= {
    name: _family("gemma4", "Gemma4ForConditionalGeneration") | {"text_config": _GEMMA4 | text}
    for name, text in {
        "gemma-4-e4b": _sizes(42, 2560, 10240, 8, 2, 262144, 131072)
        | {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 18, "sliding_window": 512},
        "gemma-4-26b-a4b": _sizes(30, 2816, 2112, 16, 8, 262144, 262144)
        | _GEMMA4_LARGE
        | {"num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        "gemma-4-31b": _sizes(60, 5376, 21504, 32, 16, 262144, 262144)
        | _GEMMA4_LARGE
        | {"num_global_key_value_heads": 4},
    }.items()
}


def _qwen_tower(width):
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    tower |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3}
    tower |= {"hidden_act": "gelu_pytorch_tanh", "num_position_embeddings": 2304}
    tower |= {"deepstack_visual_indexes": [], "out_hidden_size": width}
    marks = {"vision_start_token_id": 248053, "vision_end_token_id": 248054}
    return marks | {"image_token_id": 248056, "video_token_id": 248057, "vision_config": tower}


_GEMMA4_TOWER = (
    {"model_type": "gemma4_vision", "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
    | {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "head_dim": 72}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "position_embedding_size": 10240}
    | {"patch_size": 16, "pooling_kernel_size": 3, "default_output_length": 280}
    | {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
    | {"standardize": True, "use_clipped_linears": False}
)
_GEMMA4_TEXT = MODELS["gemma-4-26b-a4b"]["text_config"]
_TOWER_UNCONVERTED = [*_QWEN3_6_FP8["modules_to_not_convert"], "visual", "model.visual"]
# The same with their towers, for the benchmark of images.
MODELS |= {
    "qwen3.5-9b-vision": MODELS["qwen3.5-9b"] | _qwen_tower(4096),
    "qwen3.6-35b-a3b-fp8-vision": MODELS["qwen3.6-35b-a3b-fp8"]
    | _qwen_tower(2048)
    | {"quantization_config": _FP8_BLOCKS | {"modules_to_not_convert": _TOWER_UNCONVERTED}},
    "gemma-4-26b-a4b-vision": MODELS["gemma-4-26b-a4b"]
    | {"text_config": _GEMMA4_TEXT | {"use_bidirectional_attention": "vision"}}
    | {"vision_config": _GEMMA4_TOWER, "vision_soft_tokens_per_image": 280}
    | {"boi_token_id": 255999, "image_token_id": 258880, "eoi_token_id": 258882},
}


def _latent(query_rank, key_dim, value_dim):
    sizes = {"q_lora_rank": query_rank, "qk_nope_head_dim": key_dim, "v_head_dim": value_dim}
    return sizes | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


def _routed(experts, chosen, width, scale, first):
    counts = {"n_routed_experts": experts, "num_experts_per_tok": chosen, "n_shared_experts": 1}
    router = {"routed_scaling_factor": scale, "norm_topk_prob": True, "topk_method": "noaux_tc"}
    layers = {"moe_intermediate_size": width, "first_k_dense_replace": first}
    return counts | router | layers | {"n_group": 1, "topk_group": 1}


def _yarn(factor, mscale, beta_fast=32):
    scaling = {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    scaling |= {"mscale": mscale, "mscale_all_dim": mscale, "beta_fast": beta_fast, "beta_slow": 1}
    return {"rope_scaling": scaling}


_ALL_FP8 = {key: value for key, value in _FP8_BLOCKS.items() if key != "modules_to_not_convert"}
_DEEPSEEK_V3 = (
    _decoder("deepseek_v3", "DeepseekV3ForCausalLM", eps=1e-6, theta=10000)
    | _sizes(61, 7168, 18432, 128, 128, 129280, 163840)
    | _latent(1536, 128, 128)
    | _routed(256, 8, 2048, 2.5, first=3)
    | _yarn(40, 1.0)
    | {"n_group": 8, "topk_group": 4, "scoring_func": "sigmoid", "num_nextn_predict_layers": 1}
    | {"quantization_config": _ALL_FP8}
)
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
MODELS |= {
    "deepseek-v2-lite": _decoder("deepseek_v2", "DeepseekV2ForCausalLM", eps=1e-6, theta=10000)
    | _sizes(27, 2048, 10944, 16, 16, 102400, 163840)
    | _latent(None, 128, 128)
    | _routed(64, 6, 1408, 1.0, first=1)
    | _yarn(40, 0.707)
    | {"n_shared_experts": 2, "norm_topk_prob": False}
    | {"scoring_func": "softmax", "topk_method": "greedy"},
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseek-r1": _DEEPSEEK_V3,
    "deepseek-v3.2": _DEEPSEEK_V3
    | _INDEXER
    | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
    | {"quantization_config": _ALL_FP8 | {"scale_fmt": "ue8m0"}},
    "kimi-k2": _DEEPSEEK_V3
    | _sizes(61, 7168, 18432, 64, 64, 163840, 131072)
    | _routed(384, 8, 2048, 2.827, first=1)
    | _yarn(32.0, 1.0, beta_fast=1)
    | {"model_type": "kimi_k2", "rope_theta": 50000.0, "num_nextn_predict_layers": 0},
    "glm-4.7-flash": _decoder("glm4_moe_lite", "Glm4MoeLiteForCausalLM", eps=1e-5, theta=1000000)
    | _sizes(47, 2048, 10240, 20, 20, 154880, 202752)
    | _latent(768, 192, 256)
    | _routed(64, 4, 1536, 1.8, first=1)
    | {"partial_rotary_factor": 1.0, "num_nextn_predict_layers": 1},
    "glm-5": _decoder("glm_moe_dsa", "GlmMoeDsaForCausalLM", eps=1e-5, theta=1000000)
    | _sizes(78, 6144, 12288, 64, 64, 154880, 202752)
    | _latent(2048, 192, 256)
    | _routed(256, 8, 2048, 2.5, first=3)
    | _INDEXER
    | {"index_n_heads": 32, "indexer_rope_interleave": True, "rope_interleave": True}
    | {"head_dim": 64, "scoring_func": "sigmoid", "num_nextn_predict_layers": 1},
}

# Not a published file: SpecForge's layout, with one block of the 8B's sizes.
DRAFT_HEADS = {
    "llama-3.1-8b-eagle3": _decoder("llama", "LlamaForCausalLMEagle3", eps=1e-5, theta=5e5)
    | _sizes(1, 4096, 14336, 32, 8, 128256, 131072)
    | {"head_dim": 128, "attention_bias": False, "draft_vocab_size": 32000},
}

# Every published file has keys like these. They change no result, and must not be refused.
_TRAINING = {"initializer_range": 0.02, "attention_dropout": 0.0, "use_cache": True}


def write_all(root):
    """Write `root/NAME/config.json` for every model and draft head, and return `root`."""
    for name, values in (MODELS | DRAFT_HEADS).items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "config.json").write_text(json.dumps(values | _TRAINING))
    return root


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
