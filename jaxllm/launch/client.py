"""The one way to talk to an engine or its replicas, wherever they run."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from jaxllm.config.options import EngineOptions
from jaxllm.engine.messages import (
    Command,
    Died,
    GetStats,
    Pause,
    Profile,
    ResetPrefixCache,
    Resume,
    Sleep,
    UpdateWeights,
    UpdateWeightsFrom,
    UseVocabulary,
    WakeUp,
)
from jaxllm.frontend import Frontend, Generation
from jaxllm.interrupts import take
from jaxllm.launch.adapters import Adapters
from jaxllm.launch.calls import Calls
from jaxllm.launch.exchange import Exchange, Mail, Update
from jaxllm.launch.executors import ExecutorFactory, start_executor
from jaxllm.launch.gathering import GatheringInbox
from jaxllm.launch.replicas import REPLICAS_DIFFER, Replicas, ReplicasDifferError
from jaxllm.launch.router import Mailbox, Router
from jaxllm.launch.start import start_processes, start_threads, wait_for_processes
from jaxllm.models.resolve import resolve
from jaxllm.progress import phase, show_log
from jaxllm.types.errors import EngineError, RequestError
from jaxllm.types.requests import EngineStats
from jaxllm.types.step import Capacity


class Client:
    """A running engine and its frontend. Any number of threads and asyncio tasks may share it."""

    def __init__(
        self, frontend: Frontend, router: Router, replicas: Replicas, capacities: list[Capacity]
    ) -> None:
        if lengths := [each.max_model_len for each in capacities if each.max_model_len]:
            frontend.shorten_context(min(lengths))
        replicas.started(capacities)
        self.config = frontend.config
        self.frontend = frontend
        # By replica, where other engines fetch the prompts that it computes for them.
        self.side_channels = [each.transfer.address for each in capacities if each.transfer]
        self._router = router
        self._replicas = replicas
        self._calls = Calls(router, replicas.send)
        self.adapters = Adapters(self.config.options, self._calls)
        self._vocabulary_sent = False
        weakref.finalize(self, _shut_down, router, replicas)

    @classmethod
    def in_thread(
        cls,
        frontend: Frontend,
        *,
        warm_up: bool | None = None,
        create_executor: ExecutorFactory = start_executor,
    ) -> Self:
        """Load each replica on the calling thread, then run its engine on another."""
        create = partial(create_executor, warm_up=warm_up)
        with _starting(frontend.config.options) as (router, replicas):
            return cls(frontend, router, replicas, start_threads(frontend.config, create, replicas))

    @classmethod
    def in_child_process(
        cls,
        options: EngineOptions,
        *,
        warm_up: bool | None = True,
        create_executor: ExecutorFactory = start_executor,
        check: Callable[[Frontend], None] = lambda _: None,
    ) -> Self:
        """Run each replica in a process of its own, and load the tokenizer here meanwhile.

        `check` may refuse the frontend, without waiting for the weights.
        """
        show_log()
        config = resolve(options)
        with _starting(config.options) as (router, replicas):
            children = start_processes(config, partial(create_executor, warm_up=warm_up), replicas)
            frontend = Frontend(config)
            check(frontend)
            if frontend.constraints and (vocabulary := frontend.constraints.prepare()):
                replicas.send(UseVocabulary(vocabulary))
            client = cls(frontend, router, replicas, wait_for_processes(children, router))
            client._vocabulary_sent = True
            return client

    def stream(self, generations: Sequence[Generation]) -> Generator[list[Update]]:
        """Run generations together. Each step yields pairs of an index into them and a delta.

        A generation that fails gives its error in place of a delta, and the others go on. Closing
        the stream aborts what is left.
        """
        inbox: SimpleQueue[Mail] = SimpleQueue()
        return self._updates(generations, inbox.put, partial(take, inbox))

    def gather(self, generations: Sequence[Generation]) -> Generator[list[Update]]:
        """Run generations as `stream` does, but join steps' deltas, which costs the host less."""
        if any(each.has_stop_strings for each in generations):  # the engine waits to hear of those
            return self.stream(generations)
        inbox = GatheringInbox()
        return self._updates(generations, inbox.put, inbox.take)

    def _updates(
        self,
        generations: Sequence[Generation],
        put: Callable[[Mail], None],
        get: Callable[[], Mail],
    ) -> Generator[list[Update]]:
        with closing(self.exchange(generations)) as exchange:
            exchange.submit(Mailbox(put))
            while not exchange.finished:
                if updates := exchange.read(get()):
                    yield updates

    def exchange(self, generations: Sequence[Generation]) -> Exchange:
        """Return an exchange for a caller with a mailbox of its own, who must close it."""
        self._send_vocabulary()
        return Exchange(generations, self._router, self._calls.send)

    def _send_vocabulary(self) -> None:
        constraints = self.frontend.constraints
        if not self._vocabulary_sent and constraints and constraints.vocabulary:
            self._calls.send(UseVocabulary(constraints.vocabulary))
            self._vocabulary_sent = True

    def reset_prefix_cache(self) -> bool:
        """Empty the prefix caches. False if an engine kept its own, as requests are running."""
        return self._calls.ask(ResetPrefixCache)

    def update_weights(self, arrays: dict[str, Any]) -> None:
        """Replace weights in an engine on a thread, which empties `arrays`."""
        self._change("Updating weights", partial(UpdateWeights, arrays=arrays))

    def update_weights_from(self, folder: str) -> None:
        """Replace weights with the tensors in a folder's safetensors files."""
        self._change("Updating weights", partial(UpdateWeightsFrom, folder=folder))

    def sleep(self, *, keep_weights: bool) -> None:
        self._change("Going to sleep", partial(Sleep, keep_weights=keep_weights))

    def wake_up(self, tags: list[str]) -> None:
        self._change("Waking up", partial(WakeUp, tags=tags))

    def pause(self, *, wait: bool, clear_cache: bool) -> None:
        self._calls.ask(partial(Pause, wait=wait, clear_cache=clear_cache))

    def resume(self) -> None:
        if (failure := self._calls.ask(Resume)) is not None:
            raise RequestError(failure)

    def _change(self, doing: str, command: Callable[[int], Command]) -> None:
        with phase(doing):
            if (failure := self._calls.ask(command)) is not None:
                kind = ReplicasDifferError if failure.endswith(REPLICAS_DIFFER) else RequestError
                raise kind(failure)

    @property
    def replicas(self) -> range:
        return range(len(self._replicas.hosts))

    def stats(self, replica: int = 0) -> EngineStats:
        """Return a scheduler's state after all commands sent so far. Waits for its current step."""
        return self._calls.ask(GetStats, self._replicas.hosts[replica].send)

    async def astats(self, replica: int = 0) -> EngineStats:
        return await self._calls.ask_async(GetStats, self._replicas.hosts[replica].send)

    async def profile(self, replica: int, folder: str | None) -> str | None:
        """Start a profile for `folder`, or with None end it. Returns what went wrong, or None."""
        command = partial(Profile, folder=folder)
        return await self._calls.ask_async(command, self._replicas.hosts[replica].send)

    def phase(self, replica: int) -> str | None:
        """Return the slow work, such as compiling, that an engine's process has announced."""
        return self._replicas.hosts[replica].phase

    def give_up(self, replica: int, message: str) -> None:
        """Declare a stuck engine dead with this message, after logging its stacks."""
        self._replicas.hosts[replica].log_stacks()
        self._replicas.listener(replica)(Died(message))

    @property
    def failure(self) -> EngineError | None:
        """Why the engine died, if it did. Being closed is no failure."""
        return self._router.failure

    def on_failure(self, callback: Callable[[EngineError], object]) -> None:
        """Call back once, on any thread, when the engine dies: at once if it already has."""
        self._router.on_failure(callback)

    def close(self) -> None:
        """End open streams with EngineError, stop the engine and free its memory."""
        _shut_down(self._router, self._replicas)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@contextmanager
def _starting(options: EngineOptions) -> Iterator[tuple[Router, Replicas]]:
    """Yield a new router and replica set, and shut them down if the block fails."""
    router = Router()
    replicas = Replicas(options, router.route)
    try:
        replicas.open_publishers(options)
        yield router, replicas
    except BaseException:
        _shut_down(router, replicas)
        raise


def _shut_down(router: Router, replicas: Replicas) -> None:
    router.end("The engine has been closed. Start a new one to generate again.")
    replicas.close()
