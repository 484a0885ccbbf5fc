"""jaxllm and vLLM behind one interface. Each imports its package only when it starts.

This also runs in vLLM's interpreter and on older checkouts, so it keeps to jaxllm's public API.
"""

import importlib
import logging
import math
import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

Tokens = list[int]


class Batch(NamedTuple):
    seconds: float
    answers: list[Tokens]  # every sample of every prompt
    cached: list[int]  # of each prompt's tokens, how many the prefix cache had


class Engine(ABC):
    @abstractmethod
    def generate(self, prompts: list[Tokens], lengths: list[int], **sampling: Any) -> Batch:
        """Runs the prompts, greedily and to the full lengths unless `sampling` says otherwise.

        There are three more: `schema` is a JSON schema, `adapters` how many to take turns among,
        and `image` one that each prompt has the tokens for.
        """

    @abstractmethod
    def forget_prompts(self) -> None:
        """Empties the prefix cache."""

    @abstractmethod
    def stated_cache_tokens(self) -> int:
        """Returns the size of the KV cache, by the engine's own account."""


class OfflineEngine(Engine):
    """An `LLM` of either package, timed around `generate`."""

    package: str

    def __init__(self, settings: dict[str, Any], adapter_folders: Sequence[str] = ()) -> None:
        self.llm = self._module().LLM(**settings)
        self._caches_prompts = settings.get("enable_prefix_caching", True)
        self._adapters = [
            self._module(".lora.request").LoRARequest(Path(folder).name, number, folder)
            for number, folder in enumerate(adapter_folders, 1)
        ]

    def generate(self, prompts: list[Tokens], lengths: list[int], **sampling: Any) -> Batch:
        sampling = {"temperature": 0.0, "ignore_eos": True, "detokenize": False} | sampling
        adapters = self._adapters[: sampling.pop("adapters", 0)]
        if schema := sampling.pop("schema", None):
            structured = self._module(".sampling_params").StructuredOutputsParams
            sampling["structured_outputs"] = structured(json=schema)
        image = sampling.pop("image", None)
        media = {"multi_modal_data": {"image": image}} if image else {}
        params = [self._module().SamplingParams(max_tokens=n, **sampling) for n in lengths]
        requests = [{"prompt_token_ids": prompt} | media for prompt in prompts]
        turns = [adapters[i % len(adapters)] for i in range(len(prompts))] if adapters else None

        start = time.perf_counter()
        results = self.llm.generate(requests, params, lora_request=turns, use_tqdm=False)
        seconds = time.perf_counter() - start

        answers = [list(output.token_ids) for result in results for output in result.outputs]
        wanted = [length for length in lengths for _ in range(sampling.get("n", 1))]
        if sampling["ignore_eos"] and list(map(len, answers)) != wanted:
            raise RuntimeError(f"{self.package} did not return the tokens that were asked for")
        if len(answers) > 8 and len({answer[-1] for answer in answers}) == 1:
            print("Every answer ended on the same token. Are the logits NaN?", file=sys.stderr)
        return Batch(seconds, answers, [result.num_cached_tokens or 0 for result in results])

    def forget_prompts(self) -> None:
        deadline = time.monotonic() + 1  # a step that ran ahead may still hold pages
        while self._caches_prompts and not self.llm.reset_prefix_cache():
            if time.monotonic() > deadline:
                raise RuntimeError(f"{self.package} did not empty its prefix cache")

    def embed(self, prompts: list[Tokens]) -> float:
        """Embeds the prompts, and returns the seconds that it took."""
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        start = time.perf_counter()
        results = self.llm.embed(requests, use_tqdm=False)
        seconds = time.perf_counter() - start
        firsts = [result.outputs.embedding[0] for result in results]
        if len(firsts) != len(prompts) or not all(map(math.isfinite, firsts)):
            raise RuntimeError(f"{self.package} did not return the embeddings that were asked for")
        return seconds

    def facts(self) -> dict[str, Any]:
        """Returns the engine's version and other facts about this run."""
        module = self._module()
        return {"version": module.__version__, "path": str(Path(module.__file__).parent)}

    @abstractmethod
    def draft_counts(self) -> tuple[int, ...]:
        """Returns the drafts so far, their tokens, and those of them that were accepted."""

    @abstractmethod
    def close(self) -> None: ...

    def _module(self, path: str = "") -> Any:
        return importlib.import_module(self.package + path)


class Jaxllm(OfflineEngine):
    package = "jaxllm"

    def __init__(self, settings: dict[str, Any], adapter_folders: Sequence[str] = ()) -> None:
        self._log: list[str] = []
        self._events: list[str] = []
        logging.getLogger("jaxllm").addFilter(self._keep)  # a handler would silence the log
        if settings.get("speculative_config") and settings.get("load_format") == "dummy":
            os.environ["JAXLLM_BENCHMARK_WITH_WRONG_TEXT"] = "1"  # it is wrong in any case
        super().__init__(settings, adapter_folders)
        importlib.import_module("jax.monitoring").register_event_duration_secs_listener(
            lambda event, duration_secs, **_: self._events.append(event)
        )

    def stated_cache_tokens(self) -> int:
        lines = " ".join(line for line in self._log if "KV cache" in line).replace(",", "")
        if not (sizes := re.findall(r"(\d+) tokens", lines)):
            raise RuntimeError("The log did not give the KV cache's size. Is its level INFO?")
        return max(map(int, sizes))

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"compiled": sum("backend_compile" in e for e in self._events)}

    def draft_counts(self) -> tuple[int, ...]:
        stats = self.llm._client.stats()  # `LLM` has no public metrics
        return stats.num_drafts, stats.num_draft_tokens, stats.num_accepted_tokens

    def close(self) -> None:
        self.llm.close()

    def _keep(self, record: logging.LogRecord) -> bool:
        self._log.append(record.getMessage())
        return True


class Vllm(OfflineEngine):
    package = "vllm"

    def __init__(self, settings: dict[str, Any], adapter_folders: Sequence[str] = ()) -> None:
        os.environ.update(  # for a host with no network
            HF_HUB_OFFLINE="1",
            FLASHINFER_NO_DOWNLOAD="1",
            VLLM_NO_USAGE_STATS="1",
            DO_NOT_TRACK="1",
            VLLM_HOST_IP="127.0.0.1",
            VLLM_LOGGING_STREAM="ext://sys.stderr",
        )
        extension = {"worker_extension_cls": "benchmarks.vllm_weights.WorkerExtension"}
        super().__init__(settings | extension, adapter_folders)
        is_dummy = settings["load_format"] == "dummy"
        if is_dummy and not all(self.llm.collective_rpc("has_realistic_weights")):
            raise RuntimeError("This vLLM did not use the loader in benchmarks/vllm_weights.py")

    def stated_cache_tokens(self) -> int:
        cache = self.llm.llm_engine.vllm_config.cache_config
        # Older versions have only the blocks, which miscount a model with windows.
        stated = getattr(cache, "kv_cache_size_tokens", None)
        return stated or cache.num_gpu_blocks * cache.block_size

    def draft_counts(self) -> tuple[int, ...]:
        metrics = {each.name: each for each in self.llm.get_metrics()}
        names = ("drafts", "draft_tokens", "accepted_tokens")
        return tuple(metrics[f"vllm:spec_decode_num_{name}"].value for name in names)

    def close(self) -> None:
        del self.llm  # which stops its engine's process


ENGINES: dict[str, type[Jaxllm] | type[Vllm]] = {"jaxllm": Jaxllm, "vllm": Vllm}
