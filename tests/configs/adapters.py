"""The values in adapter_config.json of three public LoRA adapters, by the tool that wrote each.

The adapters are from the GitHub accounts CogniX-LTD, AdelaCorbeanu and Adarsh5557, in that order.
"""

_LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _unset(keys, value=None):
    return dict.fromkeys(keys.split(), value)


_COMMON = (
    {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
    | {"inference_mode": True, "init_lora_weights": True, "megatron_core": "megatron.core"}
    | _unset("auto_mapping eva_config exclude_modules layer_replication layers_pattern")
    | _unset("layers_to_transform megatron_config modules_to_save revision")
    | _unset("alpha_pattern rank_pattern loftq_config", {})
    | _unset("fan_in_fan_out lora_bias use_dora use_rslora", False)
)
_LATER = _COMMON | {"lora_dropout": 0.05} | _unset("corda_config trainable_token_indices")

ADAPTERS = {
    "unsloth": _COMMON
    | {"base_model_name_or_path": "unsloth/meta-llama-3.1-8b-bnb-4bit", "lora_dropout": 0}
    | {"r": 16, "lora_alpha": 16, "target_modules": _LINEARS * 2},  # it lists each twice
    "earlier peft": _LATER
    | {"base_model_name_or_path": "meta-llama/Llama-3.2-3B"}
    | {"r": 8, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]},
    "peft 0.18": _LATER
    | {"base_model_name_or_path": "Qwen/Qwen2.5-7B-Instruct", "peft_version": "0.18.1"}
    | {"r": 16, "lora_alpha": 32, "target_modules": _LINEARS, "qalora_group_size": 16}
    | _unset("alora_invocation_tokens arrow_config target_parameters")
    | _unset("ensure_weight_tying use_qalora", False),
}
