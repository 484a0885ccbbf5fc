"""Fits a small EAGLE-3 head to a real model, and checks the engine's acceptance against torch's.

The head learns from so few of the model's own answers that it mostly remembers them. It is there to
be accepted often enough for the comparison, and says nothing of a published head.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.eagle3_reference import Eagle3Reference
from jaxllm import LLM, SamplingParams

TOPICS = ("rain", "bread", "trains", "chess", "bees", "the moon", "music", "glass")
QUESTIONS = ("Explain how {} work.", "Write a short story about {}.", "Give three facts about {}.")
ANSWER_TOKENS, DRAFT_TOKENS, DRAFT_VOCABULARY, HELD_OUT = 64, 3, 1024, 4


class Text(NamedTuple):
    prompt: list[int]
    answer: list[int]

    @property
    def whole(self) -> list[int]:
        return self.prompt + self.answer


def greedy_answers(model: Any, name: str) -> list[Text]:
    """Returns answers that each end at a token which they have only once, to stop at."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": each.format(t)}] for t in TOPICS for each in QUESTIONS]
    batch: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    rows = model.generate(**batch, max_new_tokens=ANSWER_TOKENS, do_sample=False).tolist()
    texts, start = [], batch["input_ids"].shape[1]
    for row, length in zip(rows, batch["attention_mask"].sum(1).tolist(), strict=True):
        answer = row[start:]
        last = max(map(answer.index, answer))
        texts.append(Text(row[start - length : start], answer[: last + 1]))
    return texts


def write_untrained(folder: Path, model: Any, texts: list[Text]) -> None:
    config, count = model.config, model.config.num_hidden_layers
    hidden, dim = config.hidden_size, config.hidden_size // config.num_attention_heads
    usual = Counter(token for text in texts for token in text.answer).most_common(DRAFT_VOCABULARY)
    kept = torch.tensor(sorted(token for token, _ in usual))
    shapes = {f"midlayer.self_attn.{part}_proj": (2 * dim, 2 * hidden) for part in "qkv"}
    shapes |= {f"midlayer.mlp.{part}_proj": (hidden, hidden) for part in ("gate", "up", "down")}
    shapes |= {"midlayer.self_attn.o_proj": (hidden, 2 * dim), "fc": (hidden, 3 * hidden)}
    shapes["lm_head"] = len(kept), hidden
    weights = {name: torch.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    weights |= {name: torch.ones(hidden) for name in ("norm", *(f"midlayer.{n}" for n in norms))}
    tensors = {f"{name}.weight": each for name, each in weights.items()}
    save_file(tensors | {"d2t": kept - torch.arange(len(kept))}, folder / "model.safetensors")
    settings = {
        "architectures": ["LlamaForCausalLMEagle3"],
        **dict.fromkeys(("hidden_size", "intermediate_size"), hidden),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
        "head_dim": dim,
        "vocab_size": config.vocab_size,
        "draft_vocab_size": len(kept),
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": [2, count // 2, count - 3],
    }
    (folder / "config.json").write_text(json.dumps(settings))


def fit(head: Eagle3Reference, texts: list[Text], epochs: int) -> None:
    """Trains it on each answer, reading the model's hidden states and then its own output."""
    trained = [each.requires_grad_() for each in head.weights.values() if each.is_floating_point()]
    optimizer, taps = torch.optim.Adam(trained, 1e-3), [head.taps(t.whole[:-2]) for t in texts]
    for _ in range(epochs):
        for text, own in zip(texts, taps, strict=True):
            first, next_ids = len(text.prompt) - 1, text.whole[1:-1]
            wanted, features = torch.tensor(text.whole[first + 2 :]), head.joined(own)
            logits, following = head.run(features, next_ids)
            again, _ = head.run(torch.vstack([features[:1], following[:-1]]), next_ids)
            loss: Any = sum(
                torch.nn.functional.cross_entropy(x[first:], wanted) for x in (logits, again)
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def save(head: Eagle3Reference, folder: Path) -> None:
    def stored(name: str) -> str:
        is_outside = name in ("fc", "norm", "lm_head")
        return name if name == "d2t" else f"{'' if is_outside else 'midlayer.'}{name}.weight"

    tensors = {stored(name): each.detach().clone() for name, each in head.weights.items()}
    save_file(tensors, folder / "model.safetensors")


@torch.no_grad()
def offline(head: Eagle3Reference, text: Text) -> tuple[int, int]:
    """Returns the steps with draft tokens that this answer takes, and the accepted tokens."""
    whole, features = text.whole, head.features(text.whole)
    known, steps, accepted = len(text.prompt) + 1, 0, 0
    while known < len(whole):
        own, right = features[: known - 1], 0
        while right < min(DRAFT_TOKENS, len(whole) - known - 1):
            logits, following = head.run(own, whole[1 : known + right])
            if logits[-1].argmax() != whole[known + right]:
                break
            own, right = torch.vstack([own, following[-1:]]), right + 1
        known, steps, accepted = known + 1 + right, steps + 1, accepted + right
    return steps, accepted


def in_the_engine(llm: LLM, texts: list[Text]) -> tuple[int, int]:
    before = llm._client.stats()
    params = [
        SamplingParams(
            temperature=0, max_tokens=2 * ANSWER_TOKENS, ignore_eos=True, stop_token_ids=answer[-1:]
        )
        for _, answer in texts
    ]
    prompts: Any = [{"prompt_token_ids": text.prompt} for text in texts]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    if [list(each.outputs[0].token_ids) for each in outputs] != [text.answer for text in texts]:
        sys.exit("The engine's answers differ from transformers'.")
    after = llm._client.stats()
    return (
        after.num_drafts - before.num_drafts,
        after.num_accepted_tokens - before.num_accepted_tokens,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    texts = greedy_answers(model.requires_grad_(False), args.model)
    seen, unseen = texts[:-HELD_OUT], texts[-HELD_OUT:]
    with tempfile.TemporaryDirectory() as name:
        write_untrained(folder := Path(name), model, seen)
        fit(head := Eagle3Reference(folder, model), seen, args.epochs)
        save(head, folder)
        speculation = {"method": "eagle3", "model": name, "num_speculative_tokens": DRAFT_TOKENS}
        # A step has room for every draft token, and no prompt takes another's last entry.
        limits: dict[str, Any] = {
            "max_num_seqs": 1,
            "max_num_batched_tokens": 4,
            "dtype": "float32",
        }
        limits |= {"max_model_len": 256, "enable_prefix_caching": False}
        differ = False
        print("| Answers | Steps, engine | Steps, torch | Accepted, engine | Accepted, torch |")
        print("| --- | --: | --: | --: | --: |")
        with LLM(args.model, speculative_config=speculation, **limits) as llm:
            for label, some in (("Trained on", seen[:HELD_OUT]), ("Held out", unseen)):
                ours = in_the_engine(llm, some)
                theirs = tuple(map(sum, zip(*(offline(head, each) for each in some), strict=True)))
                print(
                    f"| {label} | {ours[0]} | {theirs[0]} | {ours[1]} | {theirs[1]} |", flush=True
                )
                differ |= ours != theirs
    sys.exit(differ)


if __name__ == "__main__":
    main()
