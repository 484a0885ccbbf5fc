"""Sends the requests of `run-batch` to its own server, and writes each response."""

import asyncio
import sys
from collections.abc import Callable, Iterator

import aiohttp
import msgspec

from jaxllm.cli.batch.batch_file import Line
from jaxllm.cli.batch.output_file import OutputFile
from jaxllm.cli.printing import report_error
from jaxllm.progress import bar, interruptible
from jaxllm.server.lifecycle import Server


def post_all(server: Server, lines: Iterator[Line], count: int, output: OutputFile) -> None:
    """However this ends, each response that has come is in the output."""
    hidden = not sys.stderr.isatty()
    with interruptible(), bar("Running", count, unit="line", leave=False, disable=hidden) as shown:
        try:
            asyncio.run(_post_all(server, lines, output, shown.update))
        finally:
            output.flush()
    if (failure := server.service.client.failure) is not None:
        raise failure


async def _post_all(
    server: Server, lines: Iterator[Line], output: OutputFile, advance: Callable[[], object]
) -> None:
    client = server.service.client
    batch_size = sum([(await client.astats(each)).max_num_seqs for each in client.replicas])
    key = server.service.options.api_key[0]

    async def work(session: aiohttp.ClientSession) -> None:
        for line in lines:
            body = msgspec.json.encode(line.request.body)
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
            async with session.post(line.request.url, data=body, headers=headers) as response:
                is_json = response.content_type == "application/json"
                answer = await (response.json() if is_json else response.text())
            if client.failure:  # which is no fault of this line's
                return
            record = line.record(response.status, answer)
            if error := record["error"]:
                report_error(f"line {line.number}: {error['message']}")
            output.add_record(line.number, record)
            advance()

    async with aiohttp.ClientSession(
        f"http://{server.http.addresses[0]}",
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        # One batch that runs, and one to follow it.
        await asyncio.gather(*(work(session) for _ in range(2 * batch_size)))
