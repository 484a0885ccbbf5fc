"""The one list of the programs that a deployment can run. It needs no weights and no device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxllm.config.pooling import Pooler
from jaxllm.layers.adapters import abstract_lora_pool, abstract_upload
from jaxllm.layers.groups import one_group, windows_of, within
from jaxllm.layers.kv_cache import cache_groups
from jaxllm.models.decoder import Model
from jaxllm.parallel.sharding import Layout
from jaxllm.quantization.packed import abstract_packed
from jaxllm.runtime.compile import buckets
from jaxllm.runtime.compile.xla import CONCURRENT_KERNELS
from jaxllm.runtime.step import functions as step
from jaxllm.runtime.step import metadata, penalties, pooling
from jaxllm.runtime.step.encoders import encoder_for
from jaxllm.runtime.step.schedules import Schedules
from jaxllm.runtime.tail import layer_copies
from jaxllm.types.step import Capacity, Encoding
from pallas_kernels.invariance import MIN_TOKENS, batch_invariant
from pallas_kernels.packed import MAX_TOKENS, Packed

# Prompt logprobs take this many rows of logits at a time, however long the prompt. Memory is kept
# for so many in any case, so draft tokens are verified in as many too.
MAX_SCORED_ROWS = 256
# From this bucket on, a step runs its last MLP apart, on so many rows at a time.
MIN_UNFINISHED_TOKENS, FINISHED_ROWS = 2048, 256
MAX_CONCURRENT_TOKENS = 256  # beyond, each kernel fills the GPU by itself
_ON_REQUEST = ("observe", "mark")  # for `check`, and for a worker
_NOT_FOR_A_DRAFT = (*_ON_REQUEST, "sample_full", "score", "set_masks", "set_penalties")
_SLOT = np.zeros((), np.int32)


type Part = Literal["body", "last layer", "head", "tower"]


class Program(NamedTuple):
    function: Callable[..., tuple[step.State, Any]]
    idle_inputs: tuple[Any, ...]  # harmless before serving; an abstract one stands for zeros
    # It is handed only these weights, and only the body the KV cache: each argument costs the host.
    part: Part = "head"
    packed: bool = False  # whether it gets the packed copies in their weights' place
    concurrent: bool = False  # whether its CUDA graph has branches
    read_by_host: bool = True  # if not, its result only feeds other programs, and is not copied


class Programs:
    """The programs of one stage. Each is called as `program(weights, state, *inputs)`.

    The weights are a flat list.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        capacity: Capacity,
        max_model_len: int,
        *,
        is_draft: bool = False,
    ) -> None:
        self._unused: tuple[str, ...] = _NOT_FOR_A_DRAFT if is_draft else _ON_REQUEST
        self.layout, self.capacity = layout, capacity
        self.weights, self._model_tree = jax.tree.flatten(model)
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
        text = [index for index, path in enumerate(paths) if not path.startswith(".vision")]
        last_layer = f".layers[{layout.model.num_layers - 1}]"
        self._weights_of: dict[Part, list[int]] = {
            "body": text,
            "last layer": [index for index in text if last_layer in paths[index]],
            "head": [index for index in text if ".layers" not in paths[index]],
            "tower": sorted(set(range(len(paths))).difference(text)),
        }
        self.packed = abstract_packed(model, layout) if capacity.packed_weights else {}
        self.packed_in_tail = layer_copies(model, self.packed) if capacity.tail_pages else {}
        self._paths = paths
        lora_pool = abstract_lora_pool(model, layout)
        groups = cache_groups(layout, max_model_len, capacity.stage_starts)
        self.groups = groups = (
            one_group(layout.model) if is_draft else within(groups, layout.layers)
        )
        self.state = step.abstract_state(layout, capacity, groups, max_model_len, lora_pool)
        on_gpu, least = layout.gpu is not None, MIN_TOKENS if layout.batch_invariant else 1
        tokens, rows = capacity.max_num_batched_tokens, capacity.max_num_seqs
        if capacity.speculation:  # each draft token has a row, as far as memory is kept for logits
            verified = rows * (1 + capacity.speculation.max_draft_tokens)
            rows = max(rows, min(verified, tokens, MAX_SCORED_ROWS))
        in_a_rank = buckets.at_least(least, buckets.token_buckets(tokens // layout.ranks, on_gpu))
        self.token_buckets = [layout.ranks * size for size in in_a_rank]
        self.row_buckets = buckets.at_least(least, buckets.row_buckets(rows, on_gpu))
        self.schedules = None
        if on_gpu and not layout.model.is_encoder:
            self.schedules = Schedules(layout, capacity, max_model_len, self.token_buckets)
        self.scored_rows = max(least, min(MAX_SCORED_ROWS, tokens))
        self.token_record = metadata.token(layout.model, len(windows_of(groups)))
        self._encoder = encoder_for(layout)
        self.tile_buckets = self._encoder.buckets if self._encoder else []
        # The programs with adapters round the base model's tokens differently.
        self._always_adapted = layout.batch_invariant and layout.lora is not None

        self._all: dict[str, Program] = {}
        self._add_body()
        if layout.is_last and layout.model.pooler:
            self._add_pooler(layout.model.pooler)
        elif layout.is_last:
            self._add_head()
        if encoder := self._encoder:
            for size in encoder.buckets:
                idle = encoder.idle_inputs(size)
                self._all[f"encode_{size}"] = Program(encoder.encode, idle, "tower")
        if lora_pool is not None:
            where, ranks = np.zeros(2, np.int32), np.zeros(lora_pool.ranks.shape[0], np.int32)
            inputs = (abstract_upload(lora_pool, layout), where, ranks)
            self._all["set_adapter"] = Program(step.set_adapter, inputs)

    def __getitem__(self, name: str) -> Program:
        return self._all[name]

    @property
    def names(self) -> list[str]:
        """The names of all programs that serving can run."""
        return [name for name in self._all if not name.startswith(self._unused)]

    @property
    def first_needed(self) -> list[str]:
        """The programs that nearly any use runs, which are compiled while the weights load."""
        names = [self.body("forward", self.token_buckets[0], False)]
        names += [f"{head}_{self.row_buckets[0]}" for head in ("sample", "pool")]
        return [name for name in names if name in self._all]

    @cached_property
    def plain_buckets(self) -> list[int]:
        """The token buckets whose programs read no packed copy."""
        names = {size: self.body("forward", size, False) for size in self.token_buckets}
        return [size for size, name in names.items() if not self[name].packed]

    def body(self, kind: str, tokens: int, adapted: bool) -> str:
        """Return the name of the program for a step of this bucket, with or without adapters."""
        return f"{kind}_lora_{tokens}" if adapted or self._always_adapted else f"{kind}_{tokens}"

    def needs_finish(self, kind: str, bucket: int) -> bool:
        """Whether such a step leaves its last MLP to `finish`."""
        may_leave = self.layout.is_last and self.layout.model.num_layers not in self.capacity.taps
        pooler = self.layout.model.pooler
        may_leave &= pooler is None or pooler.method == "LAST"  # the others read other rows
        may_leave &= self.capacity.routes is None  # every token's last experts are wanted
        return kind == "forward" and bucket >= MIN_UNFINISHED_TOKENS and may_leave

    def indices_of(self, module: str) -> list[int]:
        """Return where the weights of a module, such as `.lm_head`, are among all."""
        return [index for index, path in enumerate(self._paths) if path.startswith(module)]

    @property
    def mesh(self) -> Mesh:
        return self.layout.mesh

    @property
    def facts(self) -> list[object]:
        """Everything but the mesh that the programs are made from, for the cache's key."""
        layout = self.layout
        modes = [layout.lora, layout.expert_parallel, layout.batch_invariant, bool(self.packed)]
        return [
            layout.model,
            layout.dtype,
            layout.gpu,
            *modes,
            layout.ranks,
            layout.processed_logprobs,
            layout.layers,
            self.groups,
            self.state,
            self.capacity.taps,
            self.capacity.routes,
            self.schedules and (self.schedules.index_of_layer, self.schedules.formats),
        ]

    def _add_body(self) -> None:
        in_a_row, token = len(windows_of(self.groups)), self.token_record
        forward = partial(
            step.forward,
            layout=self.layout,
            groups=self.groups,
            page_size=self.capacity.page_size,
            schedules=self.schedules,
            taps=self.capacity.taps,
            routes=self.capacity.routes,
        )
        for tokens in self.token_buckets:
            idle = (self.schedules.idle(tokens),) if self.schedules else ()
            for kind in ("forward", "observe"):
                finished = not self.needs_finish(kind, tokens)
                body = partial(forward, observed=kind == "observe", finished=finished)
                plain, adapted = (self.body(kind, tokens, each) for each in (False, True))
                self._add(body, token, tokens, plain, adapted, "body", idle)
        if self.needs_finish("forward", self.token_buckets[-1]):
            plain, adapted = (self.body("finish", FINISHED_ROWS, each) for each in (False, True))
            self._add(step.finish, metadata.FINISH, FINISHED_ROWS, plain, adapted, "last layer")
        rows = self.state.page_tables[0].shape[1] // self.groups[0].shape.entries
        pages = np.zeros((in_a_row, rows), np.int32)
        set_pages = partial(step.set_pages, groups=self.groups)
        self._all["set_pages"] = Program(set_pages, (_SLOT, pages))
        self._all["mark"] = Program(step.mark, ())

    def _add_pooler(self, pooler: Pooler) -> None:
        for rows in self.row_buckets:
            adapted = f"pool_lora_{rows}" if self.layout.model.has_lm_head else None
            pool = partial(pooling.pool, pooler=pooler)
            self._add(pool, pooling.POOL, rows, f"pool_{rows}", adapted)

    def _add_head(self) -> None:
        most = self.capacity.speculation.max_draft_tokens if self.capacity.speculation else 0
        if self.capacity.drafts_on_devices:
            by_slot = np.zeros(self.capacity.max_num_seqs, np.int32)
            self._all["count_accepted"] = Program(step.count_accepted, (by_slot, by_slot))
        for rows in self.row_buckets:
            plain = partial(step.sample, gpu=self.layout.gpu, full=False)
            full = partial(plain, full=True, processed=self.layout.processed_logprobs)
            self._add(plain, metadata.SAMPLE, rows, f"sample_{rows}")
            drafted = (np.zeros((rows, most), np.int32),) * self.capacity.drafts_on_devices
            names = f"sample_full_{rows}", f"sample_lora_{rows}"
            self._add(full, metadata.SAMPLE, rows, *names, more_inputs=drafted)
            slots = metadata.pack(metadata.padding(metadata.MASK, rows))
            masks = np.zeros((rows, self.state.masks.shape[1]), np.uint8)
            self._all[f"set_masks_{rows}"] = Program(step.set_masks, (slots, masks))
        self._add(step.score, metadata.SCORE, self.scored_rows, "score", "score_lora")
        blank = penalties.blank(self.layout.model.vocab_size)
        self._all["set_penalties"] = Program(step.set_penalties, (_SLOT, blank))

    def _add(
        self,
        function: Callable[..., tuple[step.State, Any]],
        record: np.dtype,
        count: int,
        name: str,
        name_with_adapters: str | None = None,
        part: Part = "head",
        more_inputs: tuple[np.ndarray, ...] = (),
    ) -> None:
        idle = (metadata.pack(metadata.padding(record, count)), *more_inputs)
        concurrent = part == "body" and self._branches(count)
        self._all[name] = Program(function, idle, part, count <= MAX_TOKENS, concurrent)
        if name_with_adapters and self.layout.lora:
            adapted = step.with_adapters(function, record, self.layout)
            self._all[name_with_adapters] = self._all[name]._replace(function=adapted)

    def encodings(self, tiles: Sequence[Encoding]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Return the programs, with their inputs, that put the features of tiles in their slots."""
        for size, inputs in self._encoder.calls(tiles) if self._encoder and tiles else ():
            yield f"encode_{size}", *inputs

    def weights_for(self, name: str, weights: list[Any], packed: Mapping[int, Packed]) -> list[Any]:
        program = self[name]

        def choose(index: int) -> Any:
            # A body only looks up rows of a table that is tied to the head.
            multiplies = program.part == "head" or ".layers" in self._paths[index]
            use_copy = program.packed and multiplies and index in packed
            return packed[index] if use_copy else weights[index]

        return list(map(choose, self._weights_of[program.part]))

    def state_for(self, name: str, state: step.State) -> step.State:
        return state if self[name].part == "body" else state._replace(caches=[], memories=None)

    def trace(self, name: str) -> jax.stages.Traced:
        function, idle_inputs, part, _, concurrent, _ = self[name]
        inputs = jax.tree.map(
            lambda x: self.layout.array(x.shape, x.dtype) if isinstance(x, np.ndarray) else x,
            idle_inputs,
        )
        arguments = (
            self.weights_for(name, self.weights, self.packed),
            self.state_for(name, self.state),
            *inputs,
        )
        specs = jax.tree.map(lambda array: array.sharding.spec, arguments)

        def on_each_device(weights: list[jax.Array], *rest: Any) -> Any:
            given = dict(zip(self._weights_of[part], weights, strict=True))
            leaves = map(given.get, range(len(self.weights)))
            # A tower needs no such kernels, as it is then given one tile at a time.
            with batch_invariant(self.layout.batch_invariant and part != "tower"):
                return function(jax.tree.unflatten(self._model_tree, leaves), *rest)

        on_each_device.__name__ = name  # as profiles show it
        sharded = jax.shard_map(
            on_each_device,
            mesh=self.layout.mesh,
            in_specs=specs,
            out_specs=(specs[1], PartitionSpec()),
        )
        shardings = jax.tree.map(lambda array: array.sharding, arguments[1])
        options = CONCURRENT_KERNELS if concurrent else None
        return jax.jit(
            sharded, donate_argnums=1, out_shardings=(shardings, None), compiler_options=options
        ).trace(*arguments)

    def _branches(self, tokens: int) -> bool:
        """Whether a forward pass gains from running an MLP while the router chooses experts.

        A graph with branches costs the host more. Collectives have not been tried in one.
        """
        moe, is_alone = self.layout.model.moe, self.layout.gpu and self.layout.mesh.size == 1
        return bool(is_alone and moe and moe.has_mlp_beside and tokens <= MAX_CONCURRENT_TOKENS)
