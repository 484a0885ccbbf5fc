"""Stands in for vLLM, with the names that the benchmark uses as vLLM 0.26 has them.

It runs no model. Its prefix cache holds `PAGES` pages and evicts the oldest.
"""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

__version__ = "0.stand-in"
PAGES, PAGE = 64, 16
LOADERS = {}


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int
    temperature: float
    ignore_eos: bool
    detokenize: bool
    n: int = 1
    top_p: float = 1.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: object = None


@dataclass
class StructuredOutputsParams:
    json: dict


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str

    def __post_init__(self):
        assert Path(self.lora_path, "adapter_model.safetensors").is_file()


class RMSNorm(torch.nn.RMSNorm):
    pass


def _layer(**tensors):
    layer = torch.nn.Module()
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return layer


def unfilled_model():
    ones = torch.ones(128, 128)
    return torch.nn.ModuleDict(
        {
            "norm": _with_zeros(RMSNorm(8)),
            "mamba": _layer(A=torch.ones(8)),
            "plain": _layer(weight=ones.clone()),
            "fp8": _layer(weight=ones.to(torch.float8_e4m3fn), weight_scale=torch.ones(1)),
            "mxfp4": _layer(
                w2_weight=ones.to(torch.uint8), w2_weight_scale=ones[:, :8].to(torch.uint8)
            ),
            "quantised_on_load": _layer(weight=ones.to("meta")),
        }
    )


def _with_zeros(layer):
    layer.weight.data.zero_()
    return layer


class DummyModelLoader:
    def load_weights(self, model, model_config):
        for layer in model.modules():
            if any(weight.is_meta for weight in layer.parameters(recurse=False)):
                layer.to_empty(device="cpu")
                dummy_loader.initialize_single_dummy_weight(layer.weight)
            else:
                dummy_loader.initialize_dummy_weights(layer, model_config)


def _fill_with_zeros(model, model_config):
    for weight in model.state_dict().values():
        weight.zero_()


def register_model_loader(load_format):
    return lambda loader: LOADERS.setdefault(load_format, loader)


class LLM:
    def __init__(self, model, *, load_format, worker_extension_cls, max_model_len, **settings):
        assert not {"jax", "jaxllm"} & sys.modules.keys()
        assert "batch_invariant" not in settings  # the tests give it to jaxllm alone
        module, _, name = worker_extension_cls.rpartition(".")
        self._worker = getattr(importlib.import_module(module), name)()
        self.model = unfilled_model()
        LOADERS[load_format]().load_weights(self.model, None)
        self._length, self._settings, self._pages = max_model_len, settings, {}
        cache = SimpleNamespace(kv_cache_size_tokens=PAGES * PAGE)
        self.llm_engine = SimpleNamespace(vllm_config=SimpleNamespace(cache_config=cache))

        mark = Path(os.environ["VLLM_CACHE_ROOT"], "compiled")
        print(f"The stand-in's compile cache is {'warm' if mark.exists() else 'cold'}.")
        mark.parent.mkdir(exist_ok=True)
        mark.touch()

    def collective_rpc(self, method):
        return [getattr(self._worker, method)()]

    def generate(self, prompts, sampling_params, *, use_tqdm, lora_request):
        assert lora_request is None or self._settings["enable_lora"]
        return [self._answer(*request) for request in zip(prompts, sampling_params, strict=True)]

    def reset_prefix_cache(self):
        self._pages.clear()
        return True

    def get_metrics(self):
        """Each call finds two more drafts of three tokens. The setting `accepted` is made up."""
        assert self._settings["speculative_config"] and self._settings["disable_log_stats"] is False
        self._reads = getattr(self, "_reads", 0) + 1
        counts = {"drafts": 2, "draft_tokens": 6, "accepted_tokens": self._settings["accepted"]}
        return [
            SimpleNamespace(name=f"vllm:spec_decode_num_{name}", value=self._reads * count)
            for name, count in counts.items()
        ]

    def embed(self, prompts, *, use_tqdm):
        assert self._settings["runner"] == "pooling"
        assert all(len(each["prompt_token_ids"]) <= self._length for each in prompts)
        return [SimpleNamespace(outputs=SimpleNamespace(embedding=[1.0])) for _ in prompts]

    def _answer(self, prompt, params):
        tokens = prompt["prompt_token_ids"]
        assert len(tokens) + params.max_tokens <= self._length
        assert not params.structured_outputs or Path(self._settings["tokenizer"]).is_dir()
        if params.prompt_logprobs:
            raise ValueError("The stand-in scores nothing.")
        pages = [tuple(tokens[:end]) for end in range(PAGE, len(tokens), PAGE)]
        hits = next((i for i, page in enumerate(pages) if page not in self._pages), len(pages))
        for page in reversed(pages):
            self._pages[page] = self._pages.pop(page, None)
        for page in list(self._pages)[:-PAGES]:
            del self._pages[page]
        answer = SimpleNamespace(token_ids=tokens[-1:] * params.max_tokens)
        return SimpleNamespace(outputs=[answer] * params.n, num_cached_tokens=hits * PAGE)


def _submodule(path, **names):
    module = sys.modules[f"vllm.{path}"] = ModuleType(path)
    vars(module).update(names)
    return module


dummy_loader = _submodule(
    "model_executor.model_loader.dummy_loader",
    DummyModelLoader=DummyModelLoader,
    initialize_dummy_weights=_fill_with_zeros,
    initialize_single_dummy_weight=torch.Tensor.zero_,
)
_submodule(
    "model_executor.model_loader",
    dummy_loader=dummy_loader,
    register_model_loader=register_model_loader,
)
_submodule("lora.request", LoRARequest=LoRARequest)
_submodule("sampling_params", StructuredOutputsParams=StructuredOutputsParams)
