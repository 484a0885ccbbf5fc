"""Tiny draft heads in their published layouts, and references that share no code with jaxllm."""

import copy
import json
import shutil

from tests.tiny_models import reference_model

TAPS = [0, 1, 2]
DRAFT_VOCABULARY = 150


def _random(shapes, seed):
    import torch

    generator = torch.Generator().manual_seed(seed)
    noises = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        name: 1 + 0.3 * noise if noise.ndim == 1 else 1.5 * noise / noise.shape[-1] ** 0.5
        for name, noise in noises.items()
    }


def write_eagle3(folder, target, layout="specforge", **options):
    """Write a random head for a target. `options` are keys of its config, such as `norm_output`.

    "authors" is a pickle with no embedding, and "specforge" the same in safetensors. "speculators"
    has a copy of the target's embedding, and "modelopt" one of its own and the whole vocabulary.
    """
    import torch
    from safetensors.torch import save_file

    text = reference_model(target).config.get_text_config()
    hidden, vocabulary = text.hidden_size, text.vocab_size
    heads, kv_heads, dim, inner = 4, 2, 16, 56
    rows = vocabulary if layout == "modelopt" else DRAFT_VOCABULARY
    layer = "midlayer." if layout in ("authors", "specforge") else "layers.0."
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    shapes = {f"{layer}{name}": (hidden,) for name in norms} | {
        f"{layer}self_attn.q_proj": (heads * dim, 2 * hidden),
        f"{layer}self_attn.k_proj": (kv_heads * dim, 2 * hidden),
        f"{layer}self_attn.v_proj": (kv_heads * dim, 2 * hidden),
        f"{layer}self_attn.o_proj": (hidden, heads * dim),
        f"{layer}mlp.gate_proj": (inner, hidden),
        f"{layer}mlp.up_proj": (inner, hidden),
        f"{layer}mlp.down_proj": (hidden, inner),
        "fc": (hidden, 3 * hidden),
        "norm": (hidden,),
        "lm_head": (rows, hidden),
    }
    shapes |= {"input_norm": (3 * hidden,)} if options.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{n}": (hidden,) for n in range(3 * options.get("fc_norm", False))}
    shapes |= {"embed_tokens": (vocabulary, hidden)} if layout == "modelopt" else {}
    tensors = {f"{name}.weight": each for name, each in _random(shapes, seed=1).items()}
    if layout == "speculators":
        tensors["embed_tokens.weight"] = reference_model(target).get_input_embeddings().weight
    if rows < vocabulary:
        kept = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(2))[:rows].sort()[
            0
        ]
        tensors["d2t"] = kept - torch.arange(rows)
        tensors["t2d"] = torch.zeros(vocabulary, dtype=torch.bool).index_fill(0, kept, True)

    block = {
        "model_type": "llama",
        "hidden_size": hidden,
        "vocab_size": vocabulary,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "intermediate_size": inner,
        "max_position_embeddings": 32,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    }
    own = {"eagle_aux_hidden_state_layer_ids": TAPS} | options
    config = {
        "authors": block | own | {"architectures": ["LlamaForCausalLM"]},
        "specforge": block | own | {"architectures": ["LlamaForCausalLMEagle3"]},
        "modelopt": block | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": own},
        "speculators": own
        | {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        | {"transformer_layer_config": block, "target_hidden_size": None},
    }[layout]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": rows}))
    if layout == "authors":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder


class Eagle3Reference:
    """EAGLE-3 in plain torch, over whole sequences and with no cache."""

    def __init__(self, folder, target, window=None):
        import torch
        from safetensors.torch import load_file

        pickle = folder / "pytorch_model.bin"
        stored = torch.load(pickle) if pickle.exists() else load_file(folder / "model.safetensors")
        self.weights = {
            name.removesuffix(".weight").removeprefix("midlayer.").removeprefix("layers.0."): each
            for name, each in stored.items()
        }
        config = json.loads((folder / "config.json").read_text())
        nested = config.get("transformer_layer_config", {}) | config.get("eagle_config", {})
        self.config, self.target, self.window = config | nested, target, window

    def features(self, token_ids):
        import torch

        states = self.target(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        taps = [states[n][0] for n in self.config["eagle_aux_hidden_state_layer_ids"]]
        if self.config.get("norm_before_fc"):
            taps = self._norm("input_norm", torch.hstack(taps)).chunk(3, dim=1)
        if self.config.get("fc_norm"):
            taps = [self._norm(f"fc_norm.{n}", tap) for n, tap in enumerate(taps)]
        return self._linear("fc", torch.hstack(taps))

    def run(self, features, next_ids):
        """Return each position's logits over the target's vocabulary, and its next features."""
        import torch

        table = self.weights.get("embed_tokens", self.target.get_input_embeddings().weight)
        normed = self._norm("hidden_norm", features)
        both = torch.hstack([self._norm("input_layernorm", table[next_ids]), normed])
        x = (normed if self.config.get("norm_before_residual") else features) + self._attend(both)
        y = self._norm("post_attention_layernorm", x)
        gate = torch.nn.functional.silu(self._linear("mlp.gate_proj", y))
        x = x + self._linear("mlp.down_proj", gate * self._linear("mlp.up_proj", y))
        own = self._linear("lm_head", self._norm("norm", x))
        logits = torch.full((len(x), len(table)), -torch.inf)
        logits[:, torch.arange(own.shape[1]) + self.weights.get("d2t", 0)] = own
        return logits, self._norm("norm", x) if self.config.get("norm_output") else x

    def _attend(self, x):
        import torch

        dim, positions = self.config["head_dim"], torch.arange(len(x))
        q, k, v = (
            self._linear(f"self_attn.{part}_proj", x).view(len(x), -1, dim).transpose(0, 1)
            for part in "qkv"
        )
        angles = positions[:, None] * self.config["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
        q, k = (
            t * cos + torch.cat([-t[..., dim // 2 :], t[..., : dim // 2]], -1) * sin for t in (q, k)
        )
        distance = positions[:, None] - positions
        seen = (distance >= 0) & (distance < (self.window or len(x)))
        heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self._linear("self_attn.o_proj", heads.transpose(0, 1).flatten(1))

    def _linear(self, name, x):
        return x @ self.weights[name].T

    def _norm(self, name, x):
        scale = (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).rsqrt()
        return self.weights[name] * x * scale


def write_with_mtp(folder, target):
    """Copy a tiny checkpoint, and add a random MTP layer in its family's layout.

    Returns the folder and a reference, which is made of transformers' own layers.
    """
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(target, folder)
    model, stored = reference_model(target), load_file(target / "model.safetensors")
    decoder = model.get_decoder()
    like = max(n for n, layer in enumerate(decoder.layers) if hasattr(layer, "self_attn"))
    is_qwen, hidden = "qwen" in model.config.model_type, decoder.norm.weight.shape[0]
    prefix = "mtp." if is_qwen else f"model.layers.{len(decoder.layers)}."
    names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
    names = names if is_qwen else ("enorm", "hnorm", "shared_head.norm", "eh_proj")
    shapes = dict.fromkeys(names[:3], (hidden,)) | {names[3]: (hidden, 2 * hidden)}
    own = _random(shapes, seed=3)

    def changed(name, tensor):  # so that it is not the target's own layer
        return tensor * (-0.5 if name.endswith("o_proj.weight") else 1)

    added = {f"{prefix}{name}.weight": tensor for name, tensor in own.items()}
    for name, tensor in stored.items():
        _, found, rest = name.partition(f"layers.{like}.")
        if found and "visual" not in name:
            added[prefix + "layers.0." * is_qwen + rest] = changed(rest, tensor)
    if not is_qwen:
        added[f"{prefix}embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
        added[f"{prefix}shared_head.head.weight"] = stored["lm_head.weight"].clone()
    save_file(stored | added, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {} if is_qwen else {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))

    block = copy.deepcopy(decoder.layers[like])
    for name, weight in block.named_parameters():
        weight.copy_(changed(name, weight))
    norms = [copy.deepcopy(decoder.norm) for _ in range(3)]
    for norm, name in zip(norms, names, strict=False):
        norm.weight = torch.nn.Parameter(own[name], requires_grad=False)
    return folder, MtpReference(model, block, *norms, own[names[3]])


class MtpReference:
    def __init__(self, target, block, enorm, hnorm, norm, projection):
        self.target, self.block, self.projection = target, block, projection
        self.enorm, self.hnorm, self.norm = enorm, hnorm, norm

    def features(self, token_ids):
        import torch

        return self.target.get_decoder()(torch.tensor([token_ids])).last_hidden_state[0]

    def run(self, features, next_ids):
        import torch

        embeddings = self.target.get_input_embeddings().weight[next_ids]
        x = (torch.hstack([self.enorm(embeddings), self.hnorm(features)]) @ self.projection.T)[None]
        positions = torch.arange(len(next_ids))[None]
        x = self.block(
            x,
            position_embeddings=self.target.get_decoder().rotary_emb(x, positions),
            attention_mask=torch.full((1, 1, len(next_ids), len(next_ids)), -torch.inf).triu(1),
            position_ids=positions,
        )
        return self.target.lm_head(x := self.norm(x[0])), x


def draft_logits(reference, token_ids, drafts):
    """Return the logits of the token that follows `token_ids` and then these draft tokens."""
    import torch

    features, next_ids = reference.features(token_ids[:-1]), token_ids[1:]
    logits, following = reference.run(features, next_ids)
    for token_id in drafts:
        features, next_ids = torch.vstack([features, following[-1:]]), [*next_ids, token_id]
        logits, following = reference.run(features, next_ids)
    return logits[-1].numpy()
