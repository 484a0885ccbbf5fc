"""The tiny checkpoints whose towers take any shape: their settings, tokens and processors.

A token is 4 pixels along a side, and 6 in Gemma 4.
"""

QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
_QWEN_IDS = {f"{name}_id": 259 + index for index, name in enumerate(QWEN_TOKENS)}
_QWEN_MARKS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
_QWEN_TOWER = {"depth": 3, "hidden_size": 48, "num_heads": 4, "intermediate_size": 52}
_QWEN_TOWER |= {"out_hidden_size": 72, "patch_size": 2}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25}
_WINDOWS = {"window_size": 12, "fullatt_block_indexes": [1], "tokens_per_second": 3}
_QWEN3_VL = {"vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]}} | _QWEN_IDS

_TOWER = {"hidden_size": 48, "intermediate_size": 52, "num_hidden_layers": 2, "patch_size": 2}
_TOWER |= {"num_attention_heads": 4, "head_dim": 12}
_PIXTRAL = {"vision_config": _TOWER | {"image_size": 28, "hidden_act": "silu"}}
_PIXTRAL |= {"image_token_index": 259}
_PIXTRAL_TOKENS = {"image": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"}

_GEMMA4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_GEMMA4_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_GEMMA4_IDS = {f"{name}_id": 259 + index for index, name in enumerate(_GEMMA4_TOKENS)}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 4, "position_embedding_size": 210}

# What lies beside `text_config`.
OUTER = {
    "qwen2_5_vl": {"vision_config": _QWEN_TOWER | _WINDOWS} | _QWEN_IDS,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_5_vision": {"vision_config": _QWEN3_TOWER} | _QWEN_IDS,
    "mistral3": _PIXTRAL | {"multimodal_projector_bias": True},
    "ministral3_vision": _PIXTRAL,
    "gemma4_vision": {"vision_config": _GEMMA4_TOWER | {"standardize": True}} | _GEMMA4_IDS,
    "gemma4_clipped": {"vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True}}
    | _GEMMA4_IDS,
}


def _by_maker(qwen, mistral, gemma):
    each = {"qwen": qwen, "mist": mistral, "mini": mistral, "gemm": gemma}
    return {family: each[family[:4]] for family in OUTER}


TOKENS = _by_maker(QWEN_TOKENS, _PIXTRAL_TOKENS, _GEMMA4_TOKENS)
# What a chat template writes for each kind of part.
MARKS = _by_maker(_QWEN_MARKS, {"image": "[IMG]"}, {"image": "<|image|>"})


def processor(family, tokenizer, template):
    """`template` writes `message.content`, which is made to take parts too."""
    import transformers

    marks = "".join(f"{{% elif part.type == '{k}' %}}{v}" for k, v in MARKS[family].items())
    tokenizer.chat_template = template = template.replace(
        "{{ message.content }}",
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        f"{marks}{{% endif %}}{{% endfor %}}{{% endif %}}",
    )
    if family.startswith("gemma"):
        images = transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70)
        others = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        return transformers.Gemma4Processor(others[0], images, tokenizer, others[1], template)
    if not family.startswith("qwen"):
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 28}, patch_size=2)
        return transformers.PixtralProcessor(images, tokenizer, 2, 2, template)
    size = {"shortest_edge": 32, "longest_edge": 640}
    if family == "qwen2_5_vl":
        images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=2)
        videos = transformers.Qwen2VLVideoProcessor(size=size | {"longest_edge": 200}, patch_size=2)
        return transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, template)
    levels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=2, **levels)
    videos = transformers.Qwen3VLVideoProcessor(size=size | {"longest_edge": 1200}, patch_size=2)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, template)


def fill_buffer(name, buffer, generator):
    """Gemma 4's tower has these. The bounds clip some of each linear layer's numbers."""
    import torch

    if name.endswith(("put_min", "put_max")):
        buffer.fill_((1.5 + torch.rand((), generator=generator)) * (-1) ** name.endswith("min"))
    elif name.endswith((".std_bias", ".std_scale")):
        buffer.copy_(2 + torch.randn(buffer.shape, generator=generator))
