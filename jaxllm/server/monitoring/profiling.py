"""Starts and stops the engines' profilers, for POST /start_profile and /stop_profile."""

import asyncio
import os

from jaxllm.launch import Client
from jaxllm.types.errors import RequestError


async def set_profiling(client: Client, folder: str, *, on: bool) -> None:
    """Tell every replica, and raise the first failure. Each of several writes to its own folder."""

    def folder_of(replica: int) -> str:
        return os.path.join(folder, f"replica-{replica}") if len(client.replicas) > 1 else folder

    calls = [client.profile(each, folder_of(each) if on else None) for each in client.replicas]
    for failure in await asyncio.gather(*calls):
        if failure is not None:
            raise RequestError(failure)
