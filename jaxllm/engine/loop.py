"""The engine's loop: it takes commands, keeps the executor busy and reports each step."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

from jaxllm.engine.grammar_matcher import GrammarMatcher, Workers, await_quick_masks
from jaxllm.engine.kv_events import KVEventLog
from jaxllm.engine.messages import (
    Abort,
    Change,
    Command,
    Died,
    Event,
    GetStats,
    KVEvents,
    LoadAdapter,
    Outputs,
    Pause,
    Profile,
    Reply,
    ReportKVEvents,
    ResetPrefixCache,
    Resume,
    Sleep,
    Stop,
    Submit,
    UnloadAdapter,
    UpdateWeights,
    UpdateWeightsFrom,
    UseVocabulary,
    WakeUp,
)
from jaxllm.engine.ranks import RankedScheduler, create_scheduler
from jaxllm.engine.scheduler import NO_LORA_MESSAGE, Scheduler
from jaxllm.progress import log, phase
from jaxllm.types.errors import EngineError, JaxllmError, RequestError
from jaxllm.types.kv_transfer import Connector, Fetch, Fetched, Loan, Returned
from jaxllm.types.offload import HostCopy
from jaxllm.types.requests import AdapterRef, EngineOutput
from jaxllm.types.step import Executor, Fallible, StepPlan, StepResult

type Emit = Callable[[Event], None]
type Profiler = Callable[[str | None], None]  # takes a `Profile`'s folder


def run_engine(
    executor: Executor,
    commands: SimpleQueue[Command],
    emit: Emit,
    *,
    prefix_caching: bool,
    profiler: Profiler | None = None,
) -> None:
    """Serve until told to stop or until a step fails, then close the executor."""
    try:
        scheduler = create_scheduler(executor.capacity, prefix_caching=prefix_caching)
        with closing(Workers.threads()) as workers:
            _Loop(scheduler, executor, workers, commands, emit, profiler).serve()
    except BaseException as error:  # whatever it is, clients must not wait for ever
        emit(Died(f"The engine has died: {explain(error)}"))
    finally:
        executor.close()


def explain(error: BaseException) -> str:
    """Return the message to show for an engine's error. Log the stack of an unexpected one."""
    if isinstance(error, JaxllmError):
        return str(error)
    log.error("Unexpected error in the engine", exc_info=error)
    return f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class _LoadEnded:
    """Reports the end of an adapter's load through the inbox, for the loop's own thread."""

    adapter: AdapterRef
    load: Future[None]
    call_id: int | None  # None if the load was for a slot


@dataclass(frozen=True)
class _CopyEnded:
    copy: HostCopy
    outcome: Future[None]


@dataclass(frozen=True)
class _FetchEnded:
    fetch: Fetch
    outcome: Future[Fetched]


class _MaskReady:
    """Wakes the loop, which may be idle while a sequence waits for a late mask."""


type _Ended = _LoadEnded | _CopyEnded | _FetchEnded
type _Message = Command | _Ended | Loan | Returned | _MaskReady | Exception
type _InFlight = deque[Callable[[], StepResult]]


class _Loop:
    def __init__(
        self,
        scheduler: Scheduler | RankedScheduler,
        executor: Executor,
        workers: Workers,
        commands: SimpleQueue[Command],
        emit: Emit,
        profiler: Profiler | None = None,
    ) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._workers = workers
        self._inbox = cast("SimpleQueue[_Message]", commands)
        self._emit = emit
        self._profiler = profiler
        self._held: deque[Command] = deque()  # a change that waits, and what must come after it
        self._num_installing = 0
        self._paused = False
        self._kv_logs: list[KVEventLog] = []
        self._not_ready: str | None = None

    def serve(self) -> None:
        if isinstance(self._executor, Fallible):
            self._executor.on_failure(self._inbox.put)
        if transfers := self._scheduler.transfers:
            cast(Connector, self._executor).on_loan(self._inbox.put)
        in_flight: _InFlight = deque()
        idle, capacity = True, self._executor.capacity
        while True:
            # Only the messages that are already here, so that a flood cannot hold up steps.
            for _ in range(self._inbox.qsize() or int(idle)):
                message = self._inbox.get()
                if isinstance(message, Stop):
                    for wait in in_flight:  # the device still uses the memory that is to be freed
                        wait()
                    return
                self._receive(message)
            self._release_held()
            if transfers:
                transfers.lender.advance()
            plan = None
            if not self._paused:
                if capacity.max_loras:
                    self._swap_adapters()
                plan = self._scheduler.schedule()
            for copy in self._scheduler.take_copies():
                self._start_copy(copy)
            for fetch in transfers.fetcher.take_fetches() if transfers else ():
                self._start_fetch(fetch)
            if plan is not None and plan.constrained:
                self._dispatch_constrained(plan, in_flight)
            elif plan is not None:
                in_flight.append(self._executor.dispatch(plan))
            idle = not in_flight
            depth = len(in_flight) if plan is None else capacity.steps_in_flight(plan)
            while in_flight and len(in_flight) >= depth:
                outputs = self._scheduler.update_from_output(in_flight.popleft()())
                self._workers.quick.start()
                self._report(outputs)
            for kv_log in self._kv_logs:
                if batch := kv_log.take_batch():
                    self._emit(KVEvents(kv_log.rank, batch))

    def _dispatch_constrained(self, plan: StepPlan, in_flight: _InFlight) -> None:
        """Dispatch a step that needs grammar masks, which are computed during its forward pass.

        They depend on the previous step's tokens, so only the sampler waits for them.
        """
        scheduler, step = self._scheduler, self._executor.begin(plan)
        outputs, is_alone = [], scheduler.num_open == 1
        # In a pipeline those tokens are known already, and waiting would leave stages idle.
        while in_flight and self._executor.capacity.feeds_back_on_devices:
            outputs += scheduler.update_from_output(in_flight.popleft()())
        if is_alone and self._inbox.empty():  # a mask that turns out slow keeps nobody waiting
            self._workers.quick.work()
        await_quick_masks(scheduler.matchers(plan).values(), self._workers.quick, step.is_running)
        masks, errors = scheduler.take_masks(plan, partial(self._inbox.put, _MaskReady()))
        in_flight.append(step.sample(masks))
        # Only now, or the thread that takes them would compete for the GIL while the sampler waits.
        self._report(outputs + errors)

    def _receive(self, message: _Message) -> None:
        if isinstance(message, Change) or (
            self._held and isinstance(message, Submit | Abort | UnloadAdapter)
        ):
            self._held.append(message)
            if not isinstance(message, Abort):  # its requests may be running or held
                return
        self._handle(message)

    def _release_held(self) -> None:
        while self._held:
            if self._must_wait(self._held[0]):
                return
            self._handle(self._held.popleft())

    def _must_wait(self, command: Command) -> bool:
        match command:
            case Resume() | Pause(wait=False):
                return False
            case Change():
                is_quiet = self._scheduler.is_still if self._paused else self._scheduler.idle
                return not is_quiet or self._num_installing > 0
        return False

    def _handle(self, message: _Message) -> None:
        scheduler = self._scheduler
        match message:
            case Exception():
                raise message
            case Change(call_id):
                failure = self._change(message)
                self._not_ready = self._executor.why_not_ready()
                self._emit(Reply(call_id, failure))
            case Submit() if not self._paused and (cause := self._not_ready):
                requests = message.unpacked()
                self._report([EngineOutput(each.id, [], "error", error=cause) for each in requests])
            case Submit():
                self._report(scheduler.add_all(message.unpacked()))
            case UseVocabulary(vocabulary):
                scheduler.new_matcher = partial(
                    GrammarMatcher, vocabulary=vocabulary, workers=self._workers
                )
            case ReportKVEvents(first_rank):
                self._kv_logs = scheduler.log_kv_events(first_rank)
            case Abort(request_ids):
                for request_id in request_ids:
                    scheduler.abort(request_id)
            case ResetPrefixCache(call_id):
                self._emit(Reply(call_id, scheduler.reset_prefix_cache()))
            case GetStats(call_id):
                self._emit(Reply(call_id, scheduler.stats()))
            case Profile(call_id, folder):
                self._emit(Reply(call_id, self._profile(folder)))
            case LoadAdapter(call_id) if not self._executor.capacity.max_loras:
                self._emit(Reply(call_id, NO_LORA_MESSAGE))
            case LoadAdapter(call_id, adapter, arrays):
                if arrays is not None:
                    self._executor.offer_adapter(adapter, arrays)
                self._load(adapter, slot=None, call_id=call_id)
            case UnloadAdapter(adapter) if self._executor.capacity.max_loras:
                scheduler.adapters.unload(adapter)
            case _CopyEnded(copy, outcome) if isinstance(scheduler, Scheduler):
                outcome.result()
                scheduler.copy_ended(copy)
            case _FetchEnded(fetch, outcome) if isinstance(scheduler, Scheduler):
                self._report(scheduler.fetch_ended(fetch, outcome.result()))
            case Loan() if scheduler.transfers:
                scheduler.transfers.lender.ask(message)
            case Returned() if scheduler.transfers:
                scheduler.transfers.lender.take_back(message)
            case _LoadEnded(adapter, load, call_id):
                self._num_installing -= call_id is None
                failure = _failure(adapter, load)
                if call_id is not None:
                    self._emit(Reply(call_id, failure))
                elif failure is None:
                    scheduler.adapters.installed(adapter)
                else:
                    self._report(scheduler.fail_load(adapter, failure))
                self._executor.trim_adapters(scheduler.adapters.awaited())

    def _change(self, change: Change) -> str | None:
        try:
            match change:
                case UpdateWeights(_, arrays):
                    self._update(arrays)
                case UpdateWeightsFrom(_, folder):
                    with phase("Reading new weights"):  # or a long read would count as a hang
                        self._update(Path(folder))
                case Sleep(_, keep_weights, host_bytes):
                    self._scheduler.reset_prefix_cache()
                    self._executor.sleep(keep_weights=keep_weights, host_bytes=host_bytes)
                case WakeUp(_, tags):
                    self._executor.wake_up(tags)
                case Pause(_, _, clear_cache):
                    self._paused = True
                    self._scheduler.preempt_all()
                    if clear_cache:
                        self._scheduler.reset_prefix_cache()
                case Resume() if self._paused and self._not_ready:
                    return f"Generation stays paused. {self._not_ready}"
                case Resume():
                    self._paused = False
        except RequestError as error:
            return str(error)
        finally:
            if isinstance(change, UpdateWeights):  # or the message would keep the caller's arrays
                change.arrays.clear()
        return None

    def _update(self, source: dict[str, Any] | Path) -> None:
        apply = self._executor.prepare_update(source)
        self._scheduler.reset_prefix_cache()
        apply()

    def _profile(self, folder: str | None) -> str | None:
        if self._profiler is None:
            return "This engine shares its caller's process. Start JAX's profiler there."
        try:
            self._profiler(folder)
        except RequestError as error:
            return str(error)
        return None

    def _swap_adapters(self) -> None:
        for adapter in self._scheduler.adapters.take_dropped():
            self._executor.forget_adapter(adapter)
        for adapter, slot in self._scheduler.adapters.assign():
            self._num_installing += 1
            self._load(adapter, slot=slot, call_id=None)

    def _load(self, adapter: AdapterRef, *, slot: int | None, call_id: int | None) -> None:
        put = self._inbox.put
        load = self._executor.load_adapter(adapter, slot)
        load.add_done_callback(lambda load: put(_LoadEnded(adapter, load, call_id)))

    def _start_copy(self, copy: HostCopy) -> None:
        put = self._inbox.put
        self._executor.start_copy(copy).add_done_callback(lambda done: put(_CopyEnded(copy, done)))

    def _start_fetch(self, fetch: Fetch) -> None:
        put, fetched = self._inbox.put, cast(Connector, self._executor).start_fetch(fetch)
        fetched.add_done_callback(lambda done: put(_FetchEnded(fetch, done)))

    def _report(self, outputs: list[EngineOutput]) -> None:
        if outputs:
            self._emit(Outputs(outputs))


def _failure(adapter: AdapterRef, load: Future[None]) -> str | None:
    """Return why a load failed, or None. If it broke a device, the next step reports that."""
    match load.exception():
        case None:
            return None
        case EngineError() as error:
            raise error
        case RequestError() as error:
            return str(error)
        case error:
            return f"The adapter {adapter.name!r} could not be loaded: {explain(error)}"
