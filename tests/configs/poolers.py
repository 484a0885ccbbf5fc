"""The values in the config.json of public models that embed and rerank.

They describe checkpoints by Google (BERT), BAAI (BGE) and Alibaba (Qwen). The last has the shape of
Qwen3-0.6B, and only sentence-transformers' files say that it embeds. To write them for the
benchmarks: `python -m tests.configs.poolers FOLDER`.
"""

import json
import sys
from pathlib import Path

POOLERS = {
    "bert-base": {"model_type": "bert", "architectures": ["BertModel"], "torch_dtype": "float32"},
    "bge-reranker-v2-m3": {
        "model_type": "xlm-roberta",
        "architectures": ["XLMRobertaForSequenceClassification"],
        "id2label": {"0": "LABEL_0"},
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "num_hidden_layers": 24,
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 8194,
        "pad_token_id": 1,
        "type_vocab_size": 1,
        "vocab_size": 250002,
        "torch_dtype": "float32",
    },
    "qwen3-embedding-0.6b": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": 28,
        "max_position_embeddings": 32768,
        "rope_theta": 1000000,
        "tie_word_embeddings": True,
        "vocab_size": 151936,
        "torch_dtype": "bfloat16",
    },
}


def write_all(root):
    for name, values in POOLERS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "config.json").write_text(json.dumps(values))
    return root


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
