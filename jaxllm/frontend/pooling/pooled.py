"""One prompt in flight, whose result is a vector."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from jaxllm.config.pooling import PoolingConfig
from jaxllm.frontend.generation import Generation
from jaxllm.frontend.prompt import StartedPrompt
from jaxllm.types.errors import GenerationError, RequestError
from jaxllm.types.outputs import Delta
from jaxllm.types.pooling import PoolingParams
from jaxllm.types.requests import EngineOutput, EngineRequest
from jaxllm.types.sampling import SamplingParams

_ONE_SEQUENCE = SamplingParams(max_tokens=1)


class Pooled(Generation):
    """A generation of no tokens, so that it is queued, counted and cancelled as any other is."""

    def __init__(
        self, request: EngineRequest, text: str | None, config: PoolingConfig, params: PoolingParams
    ) -> None:
        super().__init__(
            StartedPrompt(request.prompt_token_ids, text),
            _ONE_SEQUENCE,
            [request],
            request_id=str(request.id),
            pieces=None,
            eos_token_id=None,
        )
        self._config, self._params = config, params
        self._pooled: bytes | None = None

    @property
    def finished(self) -> bool:
        return self._pooled is not None

    def update(self, output: EngineOutput) -> Delta:
        if output.finish_reason == "error":
            raise GenerationError(str(output.error))
        self._pooled, self.num_cached_tokens = output.pooled, output.num_cached_tokens
        return Delta(0, "", [], finish_reason=output.finish_reason)

    def vector(self) -> np.ndarray:
        """Return the float32 embedding, or a number for each label, once it has finished."""
        assert self._pooled is not None
        return _activated(np.frombuffer(self._pooled, np.float32), self._config, self._params)

    @staticmethod
    def lists(finished: Iterable["Pooled"]) -> Iterator[list[float]]:
        """Yield each one's `vector` as a list. Neighbours with equal settings go together."""
        for params, alike in groupby(finished, lambda each: each._params):
            some = list(alike)
            x = np.frombuffer(b"".join(each._pooled or b"" for each in some), np.float32)
            yield from _activated(x.reshape(len(some), -1), some[0]._config, params).tolist()


def _activated(x: np.ndarray, config: PoolingConfig, params: PoolingParams) -> np.ndarray:
    """Cut and activate a pooler's float32 [..., size]."""
    x = x[..., : params.dimensions or config.dimensions]
    if config.task == "classify":
        x = (x - config.logit_mean) / config.logit_sigma
    is_active = config.use_activation if params.use_activation is None else params.use_activation
    match config.activation if is_active else "identity":
        case "normalize":
            return normalized(x)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        case "softmax":
            return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))
    return x


def normalized(x: np.ndarray) -> np.ndarray:
    wide = x.astype(np.float64)
    norms = np.sqrt(np.square(wide).sum(axis=-1, keepdims=True))
    return (wide / np.maximum(norms, 1e-12)).astype(np.float32)


def check_dimensions(dimensions: int | None, config: PoolingConfig) -> None:
    if dimensions is None:
        return
    if config.task != "embed":
        raise RequestError("dimensions is for embeddings, and this model classifies. Leave it out.")
    allowed = config.matryoshka
    if dimensions == config.size or dimensions in allowed:
        return
    if not allowed:
        raise RequestError(
            f"dimensions is {dimensions}, but this model does not say that its embeddings of "
            f"{config.size} may be cut. Leave it out or, if the model was trained for that, start "
            "it with --hf-overrides '{\"is_matryoshka\": true}'."
        )
    wanted = f"at most {config.size}" if isinstance(allowed, range) else f"one of {list(allowed)}"
    raise RequestError(f"dimensions must be {wanted}; got {dimensions}.")
