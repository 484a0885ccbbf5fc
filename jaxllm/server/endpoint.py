"""The interfaces between the service and a protocol.

An `Endpoint` and its `Reply` are a wire format, and do no I/O. A `Call` moves their bytes over a
transport, which is HTTP or gRPC. `Service.generate` drives both, and applies the keys, limits,
cancelling and metrics. So a new protocol over HTTP is one endpoint and one route.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from jaxllm.frontend import Generation
from jaxllm.server.admission.controller import AdmittedRequest
from jaxllm.server.admission.outputs import OutputCollector
from jaxllm.types.outputs import Delta


class ParsedRequest[T](NamedTuple):
    """A request whose fields have been read, and whose slow work is still to do.

    The service runs `prepare`, which renders and tokenizes, off the event loop. The images and the
    grammar decide which other requests it waits behind there.
    """

    prepare: Callable[[], T]
    image_urls: Sequence[str] = ()
    has_grammar: bool = False
    cache_salt: object = None


class Reply(Protocol):
    """Encodes the output of one request, in pieces that are each quick to make."""

    generations: list[Generation]  # one for each prompt, not yet submitted
    streamed: bool

    def response(self) -> Iterator[bytes]:
        """Encode the whole response, once all generations have finished."""

    def stream(self, prompt_index: int, delta: Delta) -> Iterator[bytes]:
        """Encode the events for one delta. There may be none."""

    def end_stream(self) -> bytes:
        """Encode what follows the last delta's events."""


class Endpoint[Body](Protocol):
    """The wire format of one way to generate, such as OpenAI's chat completions."""

    def parse(self, body: Body) -> ParsedRequest[Reply]:
        """Read a request's fields, or raise. With a small body this runs on the event loop."""


class Call[Body](Protocol):
    """One request and its response on a transport."""

    @property
    def authorization(self) -> str | None: ...

    @property
    def request_id(self) -> str | None:
        """The id to log, once the body has been read."""

    def header(self, name: str) -> str | None:
        """Return a header, or that gRPC metadata, by its name in lower case."""

    @property
    def size(self) -> int:
        """The number of bytes in the body, once it has been read."""

    async def read[T](self, parse: Callable[[Body], T]) -> T:
        """Receive the body and parse it, off the event loop if it is large."""

    def release_body(self) -> None:
        """Stop counting the body against the limit on all bodies, if the transport frees it."""

    async def send_response(self, admitted: AdmittedRequest, reply: Reply) -> None: ...

    async def send_stream(
        self, admitted: AdmittedRequest, reply: Reply, outputs: OutputCollector
    ) -> None: ...
