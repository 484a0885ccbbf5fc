"""Publishes one rank's KV events over ZeroMQ, in vLLM's frames, and replays missed batches."""

import itertools
import threading
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

import zmq

from jaxllm.config.declaring import INT32_MAX, with_flag
from jaxllm.config.kv_events import KVEventsConfig, endpoint_of_rank
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError

_NUMBER_BYTES = 8
_END_OF_REPLAY = [b"", b"\xff" * _NUMBER_BYTES, b""]
_REPLAY_POLL_SECONDS = 0.05
_LINGER_MS = 200
_MAX_INCOMING_BYTES = 4096  # peers send only subscriptions and sequence numbers


class KVEventPublisher:
    """A batch goes out as three frames: the topic, its sequence number and its payload.

    One thread owns the sockets, so a slow peer never holds up the engine.
    """

    def __init__(self, config: KVEventsConfig, rank: int) -> None:
        self._config, self._topic = config, config.topic.encode(errors="replace")
        self._numbers = itertools.count()
        self._recent: deque[list[bytes]] = deque(
            maxlen=config.buffer_steps if config.replay_endpoint else 0
        )
        self._outbox: SimpleQueue[list[bytes] | None] = SimpleQueue()  # None ends the thread
        self._context = zmq.Context()
        endpoint = endpoint_of_rank(config.endpoint, rank)
        # vLLM's rule. With a plain host, it is the subscriber that listens.
        listens = "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")
        self._live = self._open(zmq.PUB, endpoint, config.hwm, listens=listens)
        self._replay = None
        if config.replay_endpoint:
            address = endpoint_of_rank(config.replay_endpoint, rank)
            room = min(2 * (config.buffer_steps + 1), INT32_MAX)  # or a replay would lose its end
            self._replay = self._open(zmq.ROUTER, address, room, listens=True)
        log.info("Publishing KV events, which hold every cached token id, at %s", endpoint)
        self._thread = threading.Thread(target=self._serve, name="jaxllm-kv-events", daemon=True)
        self._thread.start()

    def publish(self, payload: bytes) -> None:
        """Queue a batch. If the queue is full, subscribers see a gap, which a replay can fill."""
        frames = [self._topic, next(self._numbers).to_bytes(_NUMBER_BYTES), payload]
        self._recent.append(frames)
        if not 0 < self._config.max_queue_size <= self._outbox.qsize():
            self._outbox.put(frames)

    def close(self) -> None:
        self._outbox.put(None)
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()

    def _open(self, kind: int, address: str, room: int, *, listens: bool) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.sndhwm, socket.ipv6 = room, "[" in address
        socket.maxmsgsize = _MAX_INCOMING_BYTES + len(self._topic)
        try:
            (socket.bind if listens else socket.connect)(address)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise ConfigError(
                f"{with_flag('kv_events_config')}: cannot use {address!r}: "
                f"{zmq.strerror(error.errno or 0)}. Choose another endpoint."
            ) from None
        return socket

    def _serve(self) -> None:
        while True:
            with suppress(Empty):
                frames = self._outbox.get(timeout=_REPLAY_POLL_SECONDS if self._replay else None)
                if frames is None:
                    break
                self._live.send_multipart(frames)
            if self._replay and self._replay.poll(0):
                self._answer(self._replay)
        self._context.destroy(linger=_LINGER_MS)

    def _answer(self, replay: zmq.Socket[bytes]) -> None:
        """Send the kept batches from a sequence number on. Any other message is dropped."""
        match replay.recv_multipart():
            case [peer, b"", first] if len(first) == _NUMBER_BYTES:
                # The numbers are big-endian, so they compare as bytes.
                missed = [frames for frames in self._recent.copy() if frames[1] >= first]
                for frames in [*missed, _END_OF_REPLAY]:
                    replay.send_multipart([peer, b"", *frames])
