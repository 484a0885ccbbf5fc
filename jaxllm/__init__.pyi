from jaxllm.async_llm import AsyncLLM as AsyncLLM
from jaxllm.engine.arg_utils import AsyncEngineArgs as AsyncEngineArgs
from jaxllm.engine.arg_utils import EngineArgs as EngineArgs
from jaxllm.llm import LLM as LLM
from jaxllm.types.errors import ConfigError as ConfigError
from jaxllm.types.errors import EngineError as EngineError
from jaxllm.types.errors import GenerationError as GenerationError
from jaxllm.types.errors import JaxllmError as JaxllmError
from jaxllm.types.errors import RequestError as RequestError
from jaxllm.types.lora import LoRARequest as LoRARequest
from jaxllm.types.outputs import CompletionOutput as CompletionOutput
from jaxllm.types.outputs import Delta as Delta
from jaxllm.types.outputs import Logprob as Logprob
from jaxllm.types.outputs import RequestOutput as RequestOutput
from jaxllm.types.pooling import ClassificationOutput as ClassificationOutput
from jaxllm.types.pooling import ClassificationRequestOutput as ClassificationRequestOutput
from jaxllm.types.pooling import EmbeddingOutput as EmbeddingOutput
from jaxllm.types.pooling import EmbeddingRequestOutput as EmbeddingRequestOutput
from jaxllm.types.pooling import PoolingParams as PoolingParams
from jaxllm.types.pooling import PoolingRequestOutput as PoolingRequestOutput
from jaxllm.types.pooling import ScoringOutput as ScoringOutput
from jaxllm.types.pooling import ScoringRequestOutput as ScoringRequestOutput
from jaxllm.types.prompts import TextPrompt as TextPrompt
from jaxllm.types.prompts import TokensPrompt as TokensPrompt
from jaxllm.types.sampling import SamplingParams as SamplingParams

__version__: str
