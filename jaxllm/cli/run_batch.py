"""Answer a file of requests in the format of OpenAI's Batch API."""

import secrets
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import replace

from jaxllm.cli import serve
from jaxllm.cli.batch import batch_file
from jaxllm.cli.batch.output_file import OutputFile
from jaxllm.cli.parser import UsageError
from jaxllm.config.declaring import INT32_MAX
from jaxllm.server.options import HTTP_PORT

USAGE = "-i FILE -o FILE [MODEL] [flags]"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input-file",
        metavar="FILE",
        required=True,
        help="JSON Lines, each with `custom_id`, `method`, `url` and `body`.",
    )
    parser.add_argument(
        "-o",
        "--output-file",
        metavar="FILE",
        required=True,
        help="Gets each response as it finishes. If the file exists, only the lines that it does "
        "not answer yet are run.",
    )
    parser.add_argument(
        "--enable-metrics",
        action=BooleanOptionalAction,
        help=f"Serve /metrics on a fixed --port, by default {HTTP_PORT}, and not on a free one.",
    )
    serve.add_arguments(parser)


def run(args: Namespace) -> int:
    for name in (args.input_file, args.output_file):
        if name.startswith(("http://", "https://")):
            raise UsageError("The input and the output must be local files. Copy them yourself.")
    engine_options, options = serve.read_options(args)
    if options.ssl_certfile:
        raise UsageError("run-batch has no clients, so it takes no --ssl-certfile. Leave it out.")
    # The requests go through a server of our own, so each is answered as `serve` would answer it.
    options = replace(
        options,
        port=options.port if args.enable_metrics or "port" in args else 0,
        grpc=False,
        api_key=[secrets.token_hex(16)],
        max_queued_requests=INT32_MAX,
        shutdown_timeout=0,
        disable_uvicorn_access_log=True,
        response_store_mb=0,
    )
    hashes = batch_file.hashes(args.input_file, args)
    with OutputFile.opened(args.output_file, args.input_file, hashes) as output:
        if len(output.answered) < len(hashes):
            from jaxllm.cli.batch.posting import post_all
            from jaxllm.server.lifecycle import started

            with started(engine_options, options) as server:
                lines = batch_file.read(args.input_file)
                left = (line for line in lines if line.number not in output.answered)
                post_all(server, left, len(hashes) - len(output.answered), output)
        return int(len(output.answered) < len(hashes))
