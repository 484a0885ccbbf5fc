"""Answer one prompt, or a file of them."""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from jaxllm.cli import flags, inputs
from jaxllm.cli.batch.jobs import Job, OrderedPrinter, Writer
from jaxllm.cli.batch.output_file import OutputFile
from jaxllm.cli.batch.request_hashes import request_hashes
from jaxllm.cli.batch.runner import run_batch
from jaxllm.cli.flags import images, lora, sampling
from jaxllm.cli.inputs import Entry
from jaxllm.cli.parser import UsageError
from jaxllm.cli.printing import stream_answer
from jaxllm.config.options import FIT_MEMORY, EngineOptions
from jaxllm.types.errors import RequestError

if TYPE_CHECKING:
    from jaxllm.frontend import Frontend, Prompt

USAGE = "[flags] [PROMPT | --input FILE [--output FILE]]"

_LOGPROBS_NEED_JSON = "Log probabilities are printed in JSON only. Add --json."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "prompt", nargs="?", metavar="PROMPT", help="By default, all of standard input."
    )
    parser.add_argument(
        "--input",
        metavar="FILE",
        help="A file of prompts, one a line, as text or JSON Lines. `-` is standard input.",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="Write the answers of --input here as JSON Lines, each as it finishes. If the file "
        "exists, only the lines that it does not answer yet are run.",
    )
    parser.add_argument(
        "--json",
        action=BooleanOptionalAction,
        help="Print a line of JSON for each prompt, in input order.",
    )
    parser.add_argument(
        "--raw",
        action=BooleanOptionalAction,
        help="Continue the text as it is, without the model's chat template.",
    )
    images.add_arguments(parser, "the prompt")
    lora.add_arguments(parser)
    sampling.add_arguments(parser)
    flags.add(parser, "engine", flags.engine_flags())


def run(args: Namespace) -> int:
    options = flags.engine_options(args)
    sampling.check(args)
    if args.output is not None and (args.input is None or args.json is False):
        raise UsageError("--output takes the answers of --input, and always as JSON.")
    args.json = args.json or args.output is not None
    if not args.json and ("logprobs" in args or "prompt_logprobs" in args):
        raise UsageError(_LOGPROBS_NEED_JSON)
    if args.raw and options.chat_template and args.input is None:
        raise UsageError("--raw leaves out the chat template. Drop it, or --chat-template.")
    entries = _read_entries(args)
    if args.output is None:
        return _answer(entries, OrderedPrinter(entries, as_json=bool(args.json)), options, args)
    with OutputFile.opened(args.output, args.input, request_hashes(entries, args)) as output:
        entries = [entry for entry in entries if entry.line not in output.answered]
        return _answer(entries, output, options, args) if entries else 0


def _answer(entries: list[Entry], writer: Writer, options: EngineOptions, args: Namespace) -> int:
    from jaxllm.frontend import Frontend
    from jaxllm.launch import Client
    from jaxllm.models.resolve import resolve

    frontend = Frontend(resolve(lora.with_adapter(options, args)), trusted=True)
    with ExitStack() as stack:
        engine = cache(lambda: stack.enter_context(Client.in_thread(frontend, warm_up=False)))
        # Every prompt is checked before any weight is downloaded, if the context's length is known.
        if options.max_model_len == FIT_MEMORY:
            engine()
        jobs = [_prepare(entry, frontend, args) for entry in entries]
        for job in jobs:
            if job.done:
                writer.add(job)
        if runnable := [job for job in jobs if not job.done]:
            adapter = lora.load(engine(), args)
            for job in runnable:  # they were checked before there was an engine to load it
                job.use_adapter(adapter)
            if args.input is None and not args.json and (only := jobs[0].single_text):
                stream_answer(engine(), only)
            else:
                run_batch(engine(), runnable, writer)
    return int(any(job.error for job in jobs))


def _read_entries(args: Namespace) -> list[Entry]:
    if args.input is not None:
        if args.prompt is not None:
            raise UsageError("Give a PROMPT or --input, not both.")
        if args.image:
            raise UsageError(
                "--image goes with one PROMPT. In an --input file, give each line `messages` with "
                "image_url parts."
            )
        return inputs.read_entries(args.input)
    prompt = args.prompt
    if prompt == "-" or (prompt is None and inputs.stdin_is_piped()):
        prompt = inputs.read_stdin().rstrip("\n")
    if not prompt:
        raise UsageError(
            'There is no prompt. Give one, as in `jaxllm generate "Why is the sky blue?"`, '
            "pipe it in, or use --input FILE."
        )
    return [Entry(content=prompt)]


def _prepare(entry: Entry, frontend: Frontend, args: Namespace) -> Job:
    job = Job(entry)
    try:
        if entry.error is not None:
            raise RequestError(entry.error)
        params = sampling.params(frontend, args, **entry.settings)
        if not args.json and (params.logprobs, params.prompt_logprobs) != (None, None):
            raise RequestError(_LOGPROBS_NEED_JSON)
        job.generation = frontend.start_parsed(_prompt(entry, frontend, args), params)
        job.has_text = params.detokenize and not getattr(args, "skip_tokenizer_init", False)
    except RequestError as error:
        job.fail(str(error))
    return job


def _prompt(entry: Entry, frontend: Frontend, args: Namespace) -> Prompt:
    if entry.kind == "messages":
        return frontend.render_chat(entry.content)
    files = images.read(frontend, args)
    if entry.kind == "prompt" and frontend.has_chat_template and not args.raw:
        return frontend.render_chat([images.user_message(entry.content, files)])
    return frontend.prompt({entry.kind: entry.content, "multi_modal_data": {"image": files}})
