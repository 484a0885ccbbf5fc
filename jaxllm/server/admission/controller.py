"""Admission control: which requests a server accepts, and when it drops one."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager

from jaxllm.frontend import Generation, cache_scope
from jaxllm.launch import Client
from jaxllm.progress import log
from jaxllm.server.admission.keys import ApiKeys
from jaxllm.server.admission.off_loop import Lane, OffLoop
from jaxllm.server.admission.outputs import OutputCollector
from jaxllm.server.admission.pacing import Pacer
from jaxllm.server.errors import OverloadedError, SlowClientError
from jaxllm.server.monitoring.metrics import Metrics
from jaxllm.server.monitoring.request_log import log_request
from jaxllm.server.monitoring.request_metrics import OnEnd
from jaxllm.server.options import ServerOptions
from jaxllm.types.outputs import Delta

MAX_STALL_SECONDS = 600.0  # for which a client may read nothing of an answer that waits for it
MAX_BYTES_OF_ALL_ANSWERS = 2**32


class AdmissionController:
    """Limits the number of running and queued sequences.

    Each sequence has a place from its request's arrival until it leaves the engine. So that none
    can fill the queue, a request takes at most half of the places however large it is, and only a
    single sequence may take the last.
    """

    def __init__(
        self, client: Client, metrics: Metrics, keys: ApiKeys, options: ServerOptions
    ) -> None:
        self.client, self.metrics, self.keys, self.options = client, metrics, keys, options
        self.off_loop, self.pacer = OffLoop(), Pacer()
        max_num_seqs = sum(engine.stats.max_num_seqs for engine in metrics.engines)
        self.num_places = max_num_seqs + options.max_queued_requests
        self.max_places_per_request = max(1, self.num_places // 2)
        self.window = 2 * max_num_seqs  # a batch that runs, and one to follow it
        self.num_taken = 0
        self.open: set[AdmittedRequest] = set()

    def check_capacity(self, wanted: int = 1, *, held: int = 0) -> None:
        others = self.num_taken - held
        if others + wanted + (wanted > 1) > self.num_places:
            self.metrics.refused.inc()
            raise OverloadedError(
                f"The server is overloaded: {others} of its {self.num_places} places for running "
                f"or queued sequences are taken, which leaves no room for {wanted} more. Try again "
                "later, or raise --max-queued-requests."
            )

    @asynccontextmanager
    async def admit(self, request_id: str | None) -> AsyncIterator["AdmittedRequest"]:
        self.check_capacity()
        try:
            async with asyncio.timeout(None) as deadline:
                request = AdmittedRequest(self, deadline, request_id)
                self.open.add(request)
                try:
                    yield request
                finally:
                    self.open.discard(request)
                    request.close()
        except TimeoutError as expiry:
            if request.interruption is None:
                raise
            # Both errors' tracebacks would form cycles, which keep the answer until a collection.
            if expiry.__cause__ is not None:
                expiry.__cause__.__traceback__ = None
            try:
                raise request.interruption from None
            finally:
                request.interruption = None

    def drop_stalled(self) -> None:
        """Interrupt requests whose clients have stopped reading.

        A finished request holds no place while its client reads, so their number is limited here.
        """
        now = time.monotonic()
        stalls = {request: request.stalled_for(now) for request in self.open}
        readers = sorted((each for each in stalls if not each.places), key=stalls.__getitem__)
        surplus = set(readers[self.num_places :])
        for request, seconds in stalls.items():
            if seconds > (1.0 if request in surplus else MAX_STALL_SECONDS):
                message = f"The client has read nothing of its answer for {seconds:.0f} s."
                if request.interrupt(SlowClientError(message)):
                    log.warning("Dropped a request. %s", message)
                    self.metrics.dropped.inc()

    def drop_largest(self) -> None:
        """Drop the largest unsent outputs until those of all clients are within their limit."""
        held = [request.outputs for request in self.open if request.outputs]
        excess = sum(each.num_bytes for each in held) - MAX_BYTES_OF_ALL_ANSWERS
        if excess <= 0:
            return
        message = (
            f"Unsent answers have outgrown the server's {MAX_BYTES_OF_ALL_ANSWERS / 2**30:g} GiB, "
            "and this was the largest. Stream it and read as it comes, or try again later."
        )
        held.sort(key=lambda each: each.num_bytes)
        while excess > 0:
            largest = held.pop()
            excess -= largest.num_bytes
            largest.discard(OverloadedError(message))
            log.warning("Dropped a request. %s", message)


class AdmittedRequest:
    """A request that has a place. Leaving its `async with` aborts whatever it left running."""

    def __init__(
        self, admissions: AdmissionController, deadline: asyncio.Timeout, request_id: str | None
    ) -> None:
        self.places = 0
        self.outputs: OutputCollector | None = None
        self.interruption: Exception | None = None
        self.trace: OnEnd | None = None
        self._admissions = admissions
        self._deadline = deadline
        self._request_id = request_id
        self._arrived_at = time.monotonic()
        self._hold(1)

    async def prepare[T](
        self,
        work: Callable[[], T],
        lanes: Sequence[Lane],
        authorization: str | None,
        cache_salt: object = None,
    ) -> T:
        """Run templates, the tokenizer and checks off the event loop.

        What this caches, or starts, is shared only with requests of the same API key and salt.
        """
        key_number = self._admissions.keys.check(authorization)

        def scoped() -> T:
            with cache_scope.narrowed(f"API key {key_number}"), cache_scope.salted(cache_salt):
                return work()

        return await self._admissions.off_loop.run(scoped, lanes)

    def stream(self, generations: Sequence[Generation]) -> OutputCollector:
        """Submit the generations, once. A refusal is raised here, before a response has begun."""
        for generation in generations:
            generation.keeps_result = False
        return self._submit(generations)

    async def complete(self, generations: Sequence[Generation]) -> None:
        """Run the generations to their ends. Each then has its `result()`."""
        async for _ in self._submit(generations):
            pass

    async def write_paced(
        self,
        pieces: Iterator[bytes],
        write: Callable[[bytes], Awaitable[object]],
        deltas: Iterable[Delta],
    ) -> None:
        """Encode and write the `pieces` for these deltas, without holding up other streams."""

        async def write_some(data: bytes) -> None:
            if self.outputs is not None:  # the client has taken all that came before
                self.outputs.reader_left_at = time.monotonic()
            if data:
                await write(data)

        await self._admissions.pacer.write(pieces, write_some, deltas)

    def stalled_for(self, now: float) -> float:
        left_at = self.outputs.reader_left_at if self.outputs else None
        return 0.0 if left_at is None else now - left_at

    def interrupt(self, error: Exception) -> bool:
        """Make the request's `async with` raise `error`. Return False if it already will."""
        if self.interruption is not None:
            return False
        self.interruption = error
        self._deadline.reschedule(0)
        return True

    def close(self) -> None:
        if self.outputs is not None:
            self.outputs.close()
            self.outputs = None
        self._hold(0)

    def _submit(self, generations: Sequence[Generation]) -> OutputCollector:
        admissions = self._admissions
        size = sum(len(generation.requests) for generation in generations)
        places = min(size, admissions.max_places_per_request)
        admissions.check_capacity(places, held=self.places)
        if admissions.options.enable_log_requests:
            for generation in generations:
                log_request(self._request_id, generation, admissions.options.max_log_len)
        self.outputs = OutputCollector(
            admissions.client,
            generations,
            admissions.metrics,
            arrived_at=self._arrived_at,
            window=admissions.window,
            on_ended=lambda num_open: self._hold(min(num_open, places)),
            trace=self.trace,
        )
        self._hold(places)
        return self.outputs

    def _hold(self, places: int) -> None:
        self._admissions.num_taken += places - self.places
        self.places = places
