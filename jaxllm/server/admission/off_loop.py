"""Runs the preparation of requests in threads, with limits on each slow kind."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from jaxllm.frontend.images.urls import host_of
from jaxllm.hub.deadline import in_background

# Requests are small, medium or large, by their bytes.
SIZE_LIMITS = (2**16, 2**20)
MAX_MEDIUM_TEXTS_AT_ONCE = 8
MAX_LARGE_TEXTS_AT_ONCE = 1
MAX_IMAGE_REQUESTS_AT_ONCE = 32  # of one size, or with downloads from the same hosts
MAX_GRAMMAR_REQUESTS_AT_ONCE = 32  # of one size
MAX_DOWNLOADING_REQUESTS_AT_ONCE = 256


class Lane(NamedTuple):
    """A class of slow requests, of which at most `width` are prepared at a time."""

    name: Hashable
    width: int


def lanes_for(size: int, image_urls: Sequence[str] = (), has_grammar: bool = False) -> list[Lane]:
    """Return a request's lanes, so that it waits only behind others that are slow in its way.

    Most requests need none. `size` is in bytes. An image that has no URL counts as an empty one.
    """
    size_class = bisect_left(SIZE_LIMITS, size)
    if hosts := frozenset(filter(None, map(host_of, image_urls))):
        downloads = Lane("downloads", MAX_DOWNLOADING_REQUESTS_AT_ONCE)
        return [Lane(hosts, MAX_IMAGE_REQUESTS_AT_ONCE), downloads]
    if image_urls:
        return [Lane(("images", size_class), MAX_IMAGE_REQUESTS_AT_ONCE)]
    if has_grammar:
        return [Lane(("grammars", size_class), MAX_GRAMMAR_REQUESTS_AT_ONCE)]
    medium, large = Lane("medium", MAX_MEDIUM_TEXTS_AT_ONCE), Lane("large", MAX_LARGE_TEXTS_AT_ONCE)
    return [[], [medium], [large]][size_class]


class OffLoop:
    def __init__(self) -> None:
        self._places: WeakValueDictionary[Lane, asyncio.Semaphore] = WeakValueDictionary()
        # Not the loop's own pool, where answers that are ready would queue behind new prompts.
        self._pool = ThreadPoolExecutor(thread_name_prefix="jaxllm-prepare")

    async def run[T](self, prepare: Callable[[], T], lanes: Sequence[Lane]) -> T:
        if not lanes:
            return await asyncio.wrap_future(self._pool.submit(prepare))
        with ExitStack() as held:
            for lane in lanes:
                places = self._places.setdefault(lane, asyncio.Semaphore(lane.width))
                await places.acquire()
                held.callback(places.release)
            work = asyncio.wrap_future(in_background(prepare))
            work.add_done_callback(partial(_ended, held.pop_all()))
        await asyncio.wait([work])  # a cancelled call leaves its thread counted until it ends
        return work.result()


def _ended(held: ExitStack, work: asyncio.Future[Any]) -> None:
    held.close()
    work.exception()  # or asyncio logs the error of a request that was cancelled
