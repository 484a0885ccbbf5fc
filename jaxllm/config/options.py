"""Every engine option, declared once for the CLI, `LLM` and the reference page."""

import difflib
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from jaxllm import environment
from jaxllm.config import image_options, offload, reasoning, speculation
from jaxllm.config.declaring import check_fields, option, with_flag
from jaxllm.config.kv_events import KVEventsConfig, parse_kv_events
from jaxllm.config.kv_transfer import KVTransferConfig, parse_kv_transfer
from jaxllm.config.quantization import why_unread
from jaxllm.types import neutral
from jaxllm.types.errors import ConfigError
from jaxllm.types.sampling import MAX_LOGPROBS

type DType = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]
type QuantizationMethod = Literal[
    "fp8", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq", "moe_wna16",
    "compressed-tensors", "fbgemm_fp8", "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4",
    "gpt_oss_mxfp4", "int8_per_channel_weight_only", "experts_int8",
]  # fmt: skip

FIT_MEMORY = -1  # as max_model_len


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The engine's options, under vLLM's names. With `None`, the model or the device decides."""

    model: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Hugging Face model id, a folder, or the URL of one in S3 or GCS.",
    )
    revision: str | None = option(None, "The branch, tag or commit of a model on the hub.")
    tokenizer: str | None = option(None, "A hub id or a folder to take the tokenizer from.")
    tokenizer_revision: str | None = option(
        None, "The same as `revision`, for the tokenizer. By default the model's, if it is its own."
    )
    skip_tokenizer_init: bool = option(
        False, "Load no tokenizer: prompts and answers are token ids."
    )
    chat_template: str | None = option(
        None, "A Jinja chat template, or a file that holds one, to use instead of the model's."
    )
    load_format: Literal[
        "auto", "safetensors", "fastsafetensors", "runai_streamer", "mistral", "dummy"
    ] = option(
        "auto",
        "Where weights come from. vLLM's other loaders and `mistral` read the repository's Hugging "
        "Face files, as `safetensors` does. "
        "`dummy` draws them at random and needs only config.json.",
    )
    dtype: DType = option(
        "auto",
        "The type of weights, activations and KV cache. `auto` is float32 on a CPU; on a GPU it "
        "is float16 for a float16 checkpoint and otherwise bfloat16.",
    )
    quantization: QuantizationMethod | None = option(
        None,
        "`fp8` quantizes an unquantized checkpoint as it loads, and `int8_per_channel_weight_only` "
        "or `experts_int8` its routed experts. A quantized one needs no flag, and "
        "a flag that names another format than its own is an error.",
        short="-q",
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "bfloat16", "float16"] = option(
        "auto",
        "`fp8` and `fp8_e4m3` halve the KV cache. `auto` does so if the checkpoint has a KV cache "
        "scheme. Otherwise, and with `bfloat16` or `float16`, the cache has the type of `dtype`.",
    )
    hf_overrides: dict[str, Any] | None = option(
        None, "Settings that replace those in config.json. Nested configs are merged."
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto",
        "`pooling` embeds or classifies instead of generating. `auto` does so if config.json or "
        "sentence-transformers' files say that the model is made for that.",
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "Make a model embed or classify, whatever its files say. It implies `pooling`."
    )
    pooler_config: dict[str, Any] | None = option(
        None,
        'Settings that replace a pooling model\'s own, such as `{"pooling_type": "MEAN", '
        '"use_activation": false}`.',
    )
    seed: int = option(
        0,
        "Seeds dummy weights, and requests that have no seed of their own.",
        span=range(-(2**63), 2**63),
    )
    max_model_len: int | None = option(
        None,
        "The most tokens in a prompt and its answer together. By default the model's limit; -1 is "
        "as much of that as fits in memory.",
        also=FIT_MEMORY,
    )
    max_num_seqs: int | None = option(
        None,
        "The most sequences in one step; more wait their turn. By default 1024 on a GPU of 70 GiB "
        "or more, 256 on a smaller one and 32 on a CPU, or as many as have room for recurrent "
        "state.",
    )
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens in one step; longer prompts are cut into chunks. By default 8192 on a "
        "GPU of 70 GiB or more, 2048 on a smaller one and 256 on a CPU.",
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs",
        "`priority` admits requests by their `priority`, the lowest first, and preempts the "
        "highest first. Otherwise, and among equals, they go in the order of arrival.",
    )
    gpu_memory_utilization: float = option(
        0.92, "The fraction of each GPU's memory for weights, activations and the KV cache."
    )
    enable_prefix_caching: bool = option(
        True, "Reuse the KV cache of prompts that start with the same tokens."
    )
    block_size: int = option(16, "Tokens in a KV cache page: a power of two, up to 256.")
    num_gpu_blocks_override: int | None = option(
        None, "The number of KV cache pages, instead of as many as fit."
    )
    kv_offloading_size: float | None = option(
        None,
        "GiB of host memory for what the prefix cache evicts from the devices. It is for all the "
        "devices of one replica together. By default none.",
    )
    kv_offloading_backend: Literal["native", "lmcache"] = option(
        "native", "Where offloaded pages go. Only `native`, the server's own memory, can be used."
    )
    kv_transfer_config: dict[str, Any] | None = option(
        None,
        'Prefill for other engines or decode for them, as `{"kv_connector": "NixlConnector", '
        '"kv_role": "kv_both"}`. With `OffloadingConnector`, its `cpu_bytes_to_use` is another way '
        "to give the size of KV offload.",
    )
    kv_events_config: dict[str, Any] | None = option(
        None,
        "Publish the prefix cache's changes over ZeroMQ, for a router, as "
        '`{"enable_kv_cache_events": true, "endpoint": "tcp://router:5557"}`. They hold token ids.',
    )
    tensor_parallel_size: int = option(
        1, "The number of devices to split each layer over.", short="-tp"
    )
    pipeline_parallel_size: int = option(
        1, "The number of stages to split the layers among. Each has its own devices.", short="-pp"
    )
    data_parallel_size: int = option(
        1,
        "The number of replicas of the model. Each has its own devices. With "
        "--enable-expert-parallel they share the experts.",
        short="-dp",
        span=range(1, 257),
    )
    distributed_executor_backend: Literal["mp", "uni", "ray"] = option(
        "mp", "`ray` takes devices from a Ray cluster. The others both mean this machine's."
    )
    nnodes: int = option(
        1,
        "The number of hosts that share the devices equally, with no Ray. Each runs a command.",
        short="-n",
        span=range(1, 1025),
    )
    node_rank: int = option(
        0, "Which of those this is. The first serves requests.", short="-r", span=range(1024)
    )
    master_addr: str = option("127.0.0.1", "The address at which the first host awaits the others.")
    master_port: int = option(29501, "Its port for that.", span=range(1, 65536))
    enable_expert_parallel: bool = option(
        False, "Give each device whole experts, instead of a slice of every expert.", short="-ep"
    )
    enable_lora: bool = option(False, "Keep room on the devices for LoRA adapters.")
    max_loras: int = option(
        1,
        "The most adapters on the devices, and so in one step; requests for others wait.",
        span=range(1, 1025),
    )
    max_lora_rank: int = option(
        16, "The highest rank that an adapter may have.", span=range(1, 257)
    )
    max_cpu_loras: int | None = option(
        None,
        "The most adapters in host memory; others are read from disk again. By default, and at "
        "least, `max_loras`.",
    )
    fully_sharded_loras: bool = option(
        False, "Split both matrices of each adapter over the devices, to save memory."
    )
    lora_target_modules: list[str] | None = option(
        None,
        "The only modules that adapters may alter, such as `q_proj` or `experts`, which makes "
        "slots smaller. By default all.",
    )
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None,
        'The most images and videos in one prompt, as `{"image": 4, "video": 1}`. By default 999 '
        "of each. With 0 images and no count of videos, the vision tower is not loaded.",
    )
    language_model_only: bool = option(
        False, "Serve text only, and leave the vision tower out of memory."
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None,
        'How images and videos are resized, such as `{"max_pixels": 1003520}`. A request\'s own '
        "settings override these.",
    )
    media_io_kwargs: dict[str, Any] | None = option(
        None,
        'The most frames that are taken from a video, and how many a second, as `{"video": '
        '{"num_frames": 128, "fps": 1}}`.',
    )
    allowed_local_media_path: str | None = option(
        None,
        "A folder whose images and videos requests may name in `file://` URLs. By default none.",
    )
    allowed_media_domains: list[str] | None = option(
        None,
        "The hosts that images and videos may be downloaded from; `*` is all. By default none for "
        "a server, and otherwise all.",
    )
    max_logprobs: int | None = option(
        None,
        "The highest `logprobs`, `top_logprobs` or `prompt_logprobs` that a request may have. By "
        f"default, and at most, {MAX_LOGPROBS}.",
        span=range(MAX_LOGPROBS + 1),
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = option(
        "raw_logprobs",
        "Whether new tokens' log probabilities are the model's own, or those that they were drawn "
        "with, after every sampling setting. A prompt's are always the model's own.",
    )
    enable_return_routed_experts: bool = option(
        False,
        "Return with each answer the experts that its tokens and its prompt's took in each layer, "
        "for a trainer to replay.",
    )
    speculative_config: dict[str, Any] | None = option(
        None,
        'Propose draft tokens and verify them in one step, as `{"method": "ngram", '
        '"num_speculative_tokens": 4}`, with the method `"mtp"`, or with an EAGLE-3 head or a '
        'draft model as `"model"`. Answers stay the same.',
        short="-sc",
    )
    reasoning_config: dict[str, Any] | None = option(
        None,
        "For `thinking_token_budget`: the `reasoning_start_str` that opens a thought, and the "
        "`reasoning_end_str` that is forced to end one. By default those of `--reasoning-parser`.",
    )
    packed_weights: Literal["auto", "on", "off"] = option(
        "auto",
        "Keep a second copy of bfloat16 weights in 12 bits, which small batches read. `auto` does "
        "so on a GPU, if that takes under a quarter of the KV cache. Most of it lies in the cache, "
        "and is evicted when requests need the room.",
    )
    batch_invariant: bool = option(
        False, "Give a request the same tokens and logprobs, bit for bit, in any batch."
    )
    enforce_eager: bool = option(
        False, "Start sooner and run slower: no warm-up and no CUDA graphs."
    )
    generation_config: str = option(
        "auto",
        "Where sampling defaults come from: `auto` reads the model's generation_config.json, "
        "`vllm` keeps the neutral ones, and a folder gives its own generation_config.json.",
    )
    override_generation_config: dict[str, Any] | None = option(
        None, 'Sampling defaults that replace those, such as `{"temperature": 0.5}`.'
    )
    download_dir: str | None = option(
        None, "The folder that caches downloads. By default the Hugging Face cache."
    )
    tokenizer_mode: Literal["auto", "hf", "mistral", "deepseek_v32"] = option(
        "auto",
        "`auto` and `hf` mean the tokenizer that transformers loads. `mistral` writes chats as "
        "mistral-common does, with no template, and needs tekken.json. `deepseek_v32` writes "
        "those of DeepSeek V3.2, as `auto` also does for that model.",
    )
    trust_remote_code: bool = option(
        False, "Accepted from vLLM commands. Code in a model's repository is never run."
    )
    disable_log_stats: bool = option(
        False, "Accepted from vLLM scripts. Only `serve` logs statistics."
    )
    disable_log_requests: bool = option(
        False, "Accepted from vLLM scripts. Only `serve` can log requests."
    )

    def __post_init__(self) -> None:
        if self.allowed_local_media_path == "":  # vLLM's default
            object.__setattr__(self, "allowed_local_media_path", None)
        if not isinstance(self.dtype, str):
            # NumPy's and JAX's scalar types are classes; their dtypes and torch's print their name.
            name = getattr(self.dtype, "__name__", str(self.dtype))
            object.__setattr__(self, "dtype", name.removeprefix("torch."))
        for name in ("quantization", "load_format"):
            if reason := why_unread(getattr(self, name)):
                raise ConfigError(f"{with_flag(name)}: {reason}")
        check_fields(self)
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(
                f"{with_flag('gpu_memory_utilization')} must be above 0 and at most 1, such as "
                f"0.9, not {self.gpu_memory_utilization}."
            )
        if self.block_size > 256 or self.block_size.bit_count() != 1:
            raise ConfigError(
                f"{with_flag('block_size')} must be a power of two up to 256, "
                f"not {self.block_size}."
            )
        if self.max_cpu_loras is not None and self.max_cpu_loras < self.max_loras:
            raise ConfigError(
                f"{with_flag('max_cpu_loras')} is {self.max_cpu_loras}, but must be at least "
                f"{with_flag('max_loras')}, which is {self.max_loras}. Raise it, or leave it out."
            )
        if self.batch_invariant and self.packed_weights == "on":
            raise ConfigError(
                f"{with_flag('batch_invariant')} needs one form of the weights at every batch "
                f"size. Turn {with_flag('packed_weights')} off, or leave out that option and "
                f"the variable {' or '.join(environment.BATCH_INVARIANT.names)}."
            )
        if self.offload_bytes and not (self.enable_prefix_caching or self.kv_transfer):
            raise ConfigError(
                f"{with_flag('kv_offloading_size')} extends the prefix cache, which is off. Turn "
                f"{with_flag('enable_prefix_caching')} on, or do not offload."
            )
        if self.kv_transfer and self.enable_return_routed_experts:
            raise ConfigError(
                f"{with_flag('enable_return_routed_experts')} needs the experts of a prompt's "
                f"tokens, which {with_flag('kv_transfer_config')} does not hand over. Leave one "
                "of them out."
            )
        if self.kv_events and not self.enable_prefix_caching:
            raise ConfigError(
                f"{with_flag('kv_events_config')} reports on the prefix cache, which is off. Turn "
                f"{with_flag('enable_prefix_caching')} on, or publish no events."
            )
        self._check_hosts()
        _ = self.speculative  # which checks it
        reasoning.markers_of(self.reasoning_config)
        image_options.media_limits(self.limit_mm_per_prompt)
        image_options.video_sampling(self.media_io_kwargs)
        image_options.check_domains(self.allowed_media_domains)
        for name in ("tokenizer", "tokenizer_revision", "chat_template"):
            if self.skip_tokenizer_init and getattr(self, name) is not None:
                raise ConfigError(
                    f"{with_flag(name)} has no use with {with_flag('skip_tokenizer_init')}, which "
                    "loads no tokenizer. Leave one of them out."
                )

    def _check_hosts(self) -> None:
        hosts = f"{with_flag('nnodes')} is {self.nnodes}"
        if self.node_rank >= self.nnodes:
            raise ConfigError(
                f"{hosts}, so {with_flag('node_rank')} must be from 0 to {self.nnodes - 1}, not "
                f"{self.node_rank}."
            )
        if self.nnodes > 1 and self.distributed_executor_backend == "ray":
            raise ConfigError(f"{hosts}, but Ray chooses the hosts itself. Leave one of them out.")
        if self.nnodes > 1 and self.data_parallel_size > 1 and not self.enable_expert_parallel:
            raise ConfigError(
                f"{hosts}, and those hosts hold one replica. For {with_flag('data_parallel_size')} "
                "on several hosts, use Ray, or start a server for each replica behind a balancer."
            )
        if self.num_devices % self.nnodes:
            raise ConfigError(
                f"{self.describe_devices()}, which cannot be shared equally, as {hosts}. The "
                "sizes count the devices of all hosts together."
            )

    @property
    def has_workers(self) -> bool:
        """Whether the devices belong to a worker process on each host, and not to the engine's."""
        return self.distributed_executor_backend == "ray" or self.nnodes > 1

    @property
    def speculative(self) -> speculation.SpeculativeOptions | None:
        if not self.speculative_config:
            return None
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size
        return speculation.parse(self.speculative_config, *sizes)

    @property
    def offload_bytes(self) -> int:
        """The host memory for one replica's prefix cache. For 0, KV transfer chooses a size."""
        connector = None if self.kv_transfer else self.kv_transfer_config
        return offload.host_bytes(self.kv_offloading_size, self.kv_offloading_backend, connector)

    @property
    def kv_transfer(self) -> KVTransferConfig | None:
        return parse_kv_transfer(self.kv_transfer_config)

    @property
    def kv_events(self) -> KVEventsConfig | None:
        return parse_kv_events(self.kv_events_config, self.data_parallel_size)

    @property
    def devices_per_replica(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def num_devices(self) -> int:
        return self.devices_per_replica * self.data_parallel_size

    def describe_devices(self) -> str:
        """Name the flags that ask for `num_devices`, as the start of a sentence."""
        kinds = ("tensor", "pipeline", "data")
        flags = [f"--{k}-parallel-size" for k in kinds if getattr(self, f"{k}_parallel_size") > 1]
        return f"{' times '.join(flags) or '--tensor-parallel-size'} is {self.num_devices}"

    @classmethod
    def from_arguments(cls, **arguments: Any) -> Self:
        """Build from a user's keyword arguments, where `None` means the default, as in vLLM."""
        arguments = neutral.without_neutral(arguments, neutral.ENGINE, ConfigError)
        names = [each.name for each in fields(cls)]
        for name in arguments:
            if name not in names:
                close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
                hint = f"Did you mean {close[0]!r}? " if close else ""
                raise ConfigError(
                    f"Unknown option {name!r}. {hint}The options are: {', '.join(sorted(names))}."
                )
        return cls(**{name: value for name, value in arguments.items() if value is not None})
