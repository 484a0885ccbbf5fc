"""The requests of one stream, from their submission to their end."""

from collections.abc import Callable, Sequence
from itertools import islice

from jaxllm.engine.messages import Abort, Command, Submit
from jaxllm.frontend import Generation
from jaxllm.launch.router import Mailbox, Router
from jaxllm.types.errors import EngineError, GenerationError
from jaxllm.types.outputs import Delta
from jaxllm.types.requests import EngineOutput

type Mail = list[EngineOutput] | EngineError
type Update = tuple[int, Delta | GenerationError]


class Exchange:
    """Turns outputs into deltas, and aborts each request that nobody wants any longer."""

    def __init__(
        self, generations: Sequence[Generation], router: Router, send: Callable[[Command], None]
    ) -> None:
        self._generations = list(generations)
        self._router = router
        self._send = send
        # For each request that the engine may still be working on, its generation's index.
        self._open = {
            request.id: index
            for index, generation in enumerate(self._generations)
            for request in generation.requests
        }
        self._unsent = iter([one for each in generations for one in each.requests])

    @property
    def finished(self) -> bool:
        return not self._open

    def submit(self, mailbox: Mailbox, count: int | None = None) -> None:
        """Subscribe the mailbox and send the requests: the first `count`, if given, or all."""
        self._router.subscribe(self._open, mailbox)
        self.submit_more(count)

    def submit_more(self, count: int | None) -> None:
        """Send the next `count` requests that `submit` held back."""
        wanted = (each for each in islice(self._unsent, count) if each.id in self._open)
        self._send(Submit.packed(wanted))

    def read(self, mail: Mail) -> list[Update]:
        if isinstance(mail, EngineError):
            raise mail
        updates: list[Update] = []
        for output in mail:
            index = self._open.get(output.request_id)
            if index is None:
                continue  # the engine had not yet seen the abort
            generation = self._generations[index]
            try:
                delta = generation.update(output)
            except GenerationError as error:
                updates.append((index, error))
                self._abort([request.id for request in generation.requests])
                continue
            if delta is not None:
                updates.append((index, delta))
            if output.finish_reason:
                self._forget([output.request_id])
            elif delta is not None and delta.finish_reason:  # a stop string
                self._abort([output.request_id])
        return updates

    def cancel(self) -> None:
        """Have the engine drop the requests. Mail that has already come can still be read."""
        self._send(Abort(list(self._open)))

    def close(self) -> None:
        if self._open:
            self._abort(list(self._open))

    def _abort(self, request_ids: list[int]) -> None:
        self._send(Abort(request_ids))
        self._forget(request_ids)

    def _forget(self, request_ids: list[int]) -> None:
        self._router.unsubscribe(request_ids)
        for request_id in request_ids:
            self._open.pop(request_id, None)
