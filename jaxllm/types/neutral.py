"""vLLM arguments that jaxllm has no setting for, with the neutral values that it accepts.

A neutral value asks for what jaxllm does anyway, so a script that passes one runs. `None`, vLLM's
"default", is always neutral.
"""

import reprlib
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from jaxllm.types.errors import JaxllmError, RequestError

type Table = Mapping[str, tuple[Any, ...]]

ANY = (...,)

ENGINE: Table = {
    "async_scheduling": (True,),
    "attention_config": (),
    "code_revision": (),
    "compilation_config": (),
    "config_format": ("auto", "hf", "mistral"),  # such repositories have config.json too
    "cpu_offload_gb": (0,),
    "default_mm_loras": (),
    "disable_custom_all_reduce": ANY,  # there is none
    "disable_sliding_window": (False,),
    "enable_chunked_prefill": (True,),
    "enable_prompt_embeds": (False,),
    "enable_sleep_mode": (False, True),  # `sleep` always works
    "hf_token": (),
    "kv_cache_memory_bytes": (),
    "logits_processors": ([],),
    "lora_dtype": ("auto",),
    "model_impl": ("auto", "vllm"),
    "offload_group_size": (0,),
    "offload_num_in_group": (1,),
    "offload_params": (),
    "offload_prefetch_step": (1,),
    "profiler_config": (),
    "quantization_config": (),
    "spec_method": (),
    "spec_model": (),
    "spec_tokens": (),
    "structured_outputs_config": (),
    "swap_space": ANY,  # vLLM no longer swaps either
    "task": ("auto", "generate"),
}

SAMPLING: Table = {
    "best_of": (1,),
    "extra_args": ({},),
    "flat_logprobs": (False,),
    "guided_decoding": (),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "repetition_detection": (),
    "skip_reading_prefix_cache": (),
    "spaces_between_special_tokens": (True,),
    "truncate_prompt_tokens": (),
}

GENERATE: Table = {"tokenization_kwargs": ({},)}

BEAM_SEARCH: Table = {"include_stop_str_in_output": (False,), "structured_outputs": ()}

LORA_REQUEST: Table = {"is_3d_lora_weight": (False, True), "tensorizer_config_dict": ()}


def without_neutral(
    arguments: Mapping[str, Any], table: Table, error: type[JaxllmError]
) -> dict[str, Any]:
    """Return the arguments that are not in the table. Refuse any value that is not neutral."""
    if not (given := arguments.keys() & table.keys()):
        return dict(arguments)
    for name in sorted(given):
        value, neutral = arguments[name], (*table[name], None)
        if table[name] is not ANY and not any(_same(value, each) for each in neutral):
            raise error(
                f"vLLM's {name}={reprlib.repr(value)} is not supported. Leave it out, or pass "
                f"{' or '.join(map(repr, neutral))}."
            )
    return {name: value for name, value in arguments.items() if name not in table}


def takes_neutral[T](table: Table) -> Callable[[T], T]:
    """Let a function or a class take a table's arguments, without their joining its signature."""

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            target.__init__ = decorate(target.__init__)  # type: ignore[misc]
            return target

        @wraps(target)
        def call(*values: Any, **arguments: Any) -> Any:
            return target(*values, **without_neutral(arguments, table, RequestError))

        return call

    return decorate


def _same(value: Any, neutral: Any) -> bool:
    return not getattr(value, "ndim", 0) and bool(value == neutral)  # an array is never neutral
