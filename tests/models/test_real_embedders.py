"""Published embedding models and a cross-encoder, against sentence-transformers in float32."""

import numpy as np
import pytest

from jaxllm import LLM

pytestmark = pytest.mark.slow

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "",
    "La marée monte deux fois par jour. 今天的天气很好。 🙂",
    "The lighthouse stood on a rock two miles from the shore. " * 12,
    "hi",
    "def median(values):\n    return sorted(values)[len(values) // 2]",
    "Every evening he climbed 142 steps and wiped the lens. " * 70,  # longer than any of them takes
    "Berlin is well known for its museums.",
]
CUT = {"use_tqdm": False, "tokenization_kwargs": {"truncate_prompt_tokens": -1}}


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings_match_in_a_mixed_batch(name):
    from sentence_transformers import SentenceTransformer

    with LLM(name, dtype="float32") as llm:
        ours = [each.outputs.embedding for each in llm.embed(TEXTS, **CUT)]
    theirs = SentenceTransformer(name, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_scores_match_in_a_mixed_batch():
    from sentence_transformers import CrossEncoder

    name, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", [each for each in TEXTS if each]
    with LLM(name, dtype="float32") as llm:
        ours = [each.outputs.score for each in llm.score(QUERY, documents, **CUT)]
    theirs = CrossEncoder(name, device="cpu").predict([(QUERY, each) for each in documents])
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert np.argmax(ours) == 0
