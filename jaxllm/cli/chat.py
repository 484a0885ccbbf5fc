"""Talk with a model."""

from __future__ import annotations

import importlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from jaxllm.cli import flags, inputs
from jaxllm.cli.flags import images, lora, sampling
from jaxllm.cli.parser import UsageError
from jaxllm.cli.printing import report, report_error, stream_answer
from jaxllm.interrupts import ended_by_signals
from jaxllm.types.errors import ConfigError, GenerationError, RequestError

if TYPE_CHECKING:
    from jaxllm.frontend import Frontend, Generation
    from jaxllm.launch import Client
    from jaxllm.types.requests import AdapterRef

USAGE = "[flags]"

_KEYS = "Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D leaves."
_MAKE_ROOM = "Type /clear to start over, or restart with a larger --max-model-len."


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = _KEYS
    parser.add_argument("--system-prompt", metavar="TEXT", help="The system message.")
    images.add_arguments(parser, "the first message")
    lora.add_arguments(parser)
    sampling.add_arguments(parser, without=("n", "logprobs", "prompt_logprobs", "detokenize"))
    flags.add(parser, "engine", flags.engine_flags())


def run(args: Namespace) -> int:
    options = flags.engine_options(args)
    sampling.check(args)
    if options.skip_tokenizer_init:
        raise UsageError("Chat needs the tokenizer. Leave out --skip-tokenizer-init.")

    from jaxllm.frontend import Frontend
    from jaxllm.launch import Client
    from jaxllm.models.resolve import resolve

    config = resolve(lora.with_adapter(options, args))
    frontend = Frontend(config, trusted=True)
    if not frontend.has_chat_template:
        raise ConfigError(
            f"{options.model!r} has no chat template. Choose an instruction-tuned model, "
            "give one with --chat-template, or continue text with `jaxllm generate`."
        )
    conversation = _Conversation(frontend, args)
    conversation.start("Hello")  # a bad setting, system prompt or image shows before loading

    interactive = not inputs.stdin_is_piped()
    failed = False
    with Client.in_thread(frontend, warm_up=False) as client:
        conversation.adapter = lora.load(client, args)
        for line in _typed_lines() if interactive else inputs.stdin_lines():
            if line.strip() == "/exit":
                break
            try:
                with ended_by_signals():  # a Ctrl-C that has stopped an answer is then over
                    conversation.take(line, client)
            except (RequestError, GenerationError) as error:
                report_error(str(error))
                failed = True
            except KeyboardInterrupt:
                if not interactive:
                    raise
                report("Stopped.")
    return int(failed and not interactive)


class _Conversation:
    def __init__(self, frontend: Frontend, args: Namespace) -> None:
        self.adapter: AdapterRef | None = None
        self._frontend = frontend
        self._args = args
        self._opening = []
        if args.system_prompt is not None:
            self._opening.append({"role": "system", "content": args.system_prompt})
        self._images = images.read(frontend, args)
        self._turns: list[dict[str, Any]] = []

    @property
    def _max_model_len(self) -> int:
        return self._frontend.config.max_model_len

    def start(self, text: str) -> Generation:
        messages = [*self._opening, *self._turns, self._message(text)]
        prompt = self._frontend.render_chat(messages)
        if self._turns and len(prompt.token_ids) >= self._max_model_len:
            raise RequestError(
                f"The context is full: with this message the conversation has "
                f"{len(prompt.token_ids)} tokens, of {self._max_model_len}. {_MAKE_ROOM}"
            )
        params = sampling.params(self._frontend, self._args)
        return self._frontend.start_parsed(prompt, params, self.adapter)

    def take(self, line: str, client: Client) -> None:
        if line.strip() == "/clear":
            self._turns.clear()
            report("Starting over.")
        elif line.strip():
            self._answer(line, client)

    def _message(self, text: str) -> dict[str, Any]:
        return images.user_message(text, [] if self._turns else self._images)

    def _answer(self, text: str, client: Client) -> None:
        generation = self.start(text)
        try:
            stream_answer(client, generation)
        finally:
            # The user has read a stopped answer too, and may refer to it.
            if answer := generation.result().outputs[0].text:
                self._turns.append(self._message(text))
                self._turns.append({"role": "assistant", "content": answer})
        if len(generation.prompt.token_ids) + generation.num_output_tokens >= self._max_model_len:
            report(f"The context is full, at {self._max_model_len} tokens. {_MAKE_ROOM}")


def _typed_lines() -> Iterator[str]:
    on_screen = sys.stdout.isatty()
    if on_screen:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
    report(_KEYS)
    try:
        while True:
            if not on_screen:  # `input` would put its prompt among the answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if on_screen else "")
    except EOFError:
        report("")
    except KeyboardInterrupt:
        report("")
        raise
