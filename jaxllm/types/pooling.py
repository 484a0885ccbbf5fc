"""The settings and the results of embedding, classifying and scoring, with vLLM's fields."""

from dataclasses import dataclass

from jaxllm.types import checks
from jaxllm.types.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How a prompt's vector is finished. With `None`, the model and `pooler_config` decide."""

    use_activation: bool | None = None  # normalize an embedding; turn logits into probabilities
    dimensions: int | None = None  # cut an embedding to this length, before it is normalized

    def __post_init__(self) -> None:
        if not isinstance(self.use_activation, bool | None):
            raise RequestError("use_activation must be true or false.")
        if self.dimensions is not None:
            checks.integer("dimensions", self.dimensions, 1, 2**31 - 1)


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]  # one for each label

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput[Output]:
    """A prompt, or a pair of texts, and its result."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `LLM.embed` returns for a prompt."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `LLM.classify` returns for a prompt."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `LLM.score` returns for a pair."""
