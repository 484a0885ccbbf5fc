"""Tiny draft heads in their published layouts, and an MTP reference from transformers."""

import copy
import json
import shutil
from itertools import product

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


def write_with_mtp(folder, target):
    """Copy a tiny checkpoint, and add a random MTP layer in its family's layout.

    Returns the folder and a reference, which is made of transformers' own layers.
    """
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(target, folder)
    model, stored = reference_model(target), load_file(target / "model.safetensors")
    layers, kind = model.get_decoder().layers, model.config.model_type

    def last_with(part):
        return max(n for n, layer in enumerate(layers) if part in str(layer.state_dict().keys()))

    # Where its blocks go, by the target's that they are like. Then three norms and the projection.
    if "qwen" in kind:
        blocks = {last_with("o_proj"): "mtp.layers.0."}
        names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"]
    elif kind == "nemotron_h":
        blocks = {last_with("o_proj"): "mtp.layers.0.", last_with("experts"): "mtp.layers.1."}
        names = [
            f"mtp.layers.{n}" for n in ("0.enorm", "0.hnorm", "1.final_layernorm", "0.eh_proj")
        ]
    else:
        blocks = {len(layers) - 1: (prefix := f"model.layers.{len(layers)}.")}
        names = [prefix + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        stored[f"{prefix}embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
        stored[f"{prefix}shared_head.head.weight"] = stored["lm_head.weight"].clone()
    hidden = model.lm_head.weight.shape[1]
    own = _random(dict.fromkeys(names[:3], (hidden,)) | {names[3]: (hidden, 2 * hidden)}, seed=3)

    def changed(name, tensor):  # so that it is not the target's own layer
        return tensor * (-0.5 if name.endswith("o_proj.weight") else 1)

    added = {f"{name}.weight": tensor for name, tensor in own.items()}
    for (like, start), (name, tensor) in product(blocks.items(), stored.items()):
        _, found, rest = name.partition(f"layers.{like}.")
        if found and "visual" not in name:
            added[start + rest] = changed(rest, tensor)
    save_file(stored | added, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {} if "qwen" in kind else {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))

    copies = {like: copy.deepcopy(layers[like]) for like in blocks}
    for name, weight in next(iter(copies.values())).named_parameters():
        weight.copy_(changed(name, weight))
    final = next(each for name, each in model.get_decoder().named_children() if "norm" in name)
    norms = [copy.deepcopy(final) for _ in range(3)]
    for norm, name in zip(norms, names, strict=False):
        norm.weight = torch.nn.Parameter(own[name], requires_grad=False)
    return folder, MtpReference(model, copies, *norms, own[names[3]])


class MtpReference:
    def __init__(self, target, blocks, enorm, hnorm, norm, projection):
        """`blocks` has each block by the index of the target's that it is like."""
        self.target, self.blocks, self.projection = target, blocks, projection
        self.enorm, self.hnorm, self.norm = enorm, hnorm, norm

    def features(self, token_ids):
        import torch

        return self.target.get_decoder()(torch.tensor([token_ids])).last_hidden_state[0]

    def run(self, features, next_ids):
        import torch

        embeddings = self.target.get_input_embeddings().weight[next_ids]
        x = (torch.hstack([self.enorm(embeddings), self.hnorm(features)]) @ self.projection.T)[None]
        for like, block in self.blocks.items():
            x = block(x, **self._masks_and_positions(like, next_ids))
            x = x[0] if isinstance(x, tuple) else x
        return self.target.lm_head(x := self.norm(x[0])), x

    def _masks_and_positions(self, layer, token_ids):
        """Return what the target gives one of its layers for so many tokens."""
        import torch

        decoder, given = self.target.get_decoder(), {}
        note = lambda _module, _args, kwargs: given.update(kwargs)  # noqa: E731
        with decoder.layers[layer].register_forward_pre_hook(note, with_kwargs=True):
            decoder(torch.tensor([token_ids]), use_cache=False)
        return given
