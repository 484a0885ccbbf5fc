"""Turns what users send into prompts, and hands those to what builds the engine's requests."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jaxllm.config.engine import EngineConfig
from jaxllm.config.image_options import media_limits
from jaxllm.config.pooling import PoolingConfig
from jaxllm.frontend.chat.messages import checked_messages
from jaxllm.frontend.chat_format import ChatFormat
from jaxllm.frontend.choose_format import chat_format_for
from jaxllm.frontend.generation import Generation
from jaxllm.frontend.images.prompts import ImagePrompts
from jaxllm.frontend.parsed_generation import ParsedGeneration
from jaxllm.frontend.pooling.frontend import PoolingFrontend, wrong_task
from jaxllm.frontend.pooling.texts import TextTokenizer
from jaxllm.frontend.prompt import (
    Prompt,
    checked_token_ids,
    media_of,
    split_prompt,
)
from jaxllm.frontend.requests import RequestBuilder
from jaxllm.frontend.tokenizer import Tokenizer, needed_for
from jaxllm.frontend.tokenizer.detokenizer import Pieces
from jaxllm.frontend.tokenizer.encoding import Overflow, TextEncoder
from jaxllm.progress import phase
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import AdapterRef
from jaxllm.types.sampling import (
    SamplingParams,
)


class Frontend:
    """Turns prompts and chats into engine requests. It is thread-safe.

    `trusted` says that requests are the operator's own, so their images may be on any host.
    """

    def __init__(self, config: EngineConfig, *, trusted: bool = False) -> None:
        self.config = config
        self._vocab_size = config.model.vocab_size
        self._tokenizer: Tokenizer | None = None
        self._encoder: TextEncoder | None = None
        self._literal_encoder: TextEncoder | None = None
        self._chat: ChatFormat | None = None
        if not config.options.skip_tokenizer_init:
            with phase("Loading the tokenizer"):
                self._tokenizer = Tokenizer(config.options)
                self._chat = chat_format_for(self._tokenizer, config.options)
            self._encoder = TextEncoder(self._tokenizer, config.max_model_len)
            self._literal_encoder = TextEncoder(self._tokenizer.literal(), config.max_model_len)
        self._images: ImagePrompts | None = None
        if config.images is not None:
            self._images = ImagePrompts(config, self._tokenizer, trusted=trusted)
        self._pooling = None if config.pooling is None else self._new_pooling(config.pooling)
        ends_of_turns = self._chat.stop_token_ids if self._chat else ()
        self._requests = RequestBuilder(
            config, self._tokenizer, self._encoder, self._images, ends_of_turns
        )
        self.constraints = self._requests.constraints

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return needed_for("A tokenizer", self._tokenizer).public

    @property
    def pieces(self) -> Pieces | None:
        """The text or bytes of each token id, or None if there is no tokenizer."""
        return self._tokenizer.pieces if self._tokenizer else None

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return frozenset(self._requests.eos_token_ids)

    @property
    def has_chat_template(self) -> bool:
        return self._chat is not None and self._chat.exists

    @property
    def parser_names(self) -> tuple[str, str] | None:
        """The tool call and reasoning parsers that the model's chat format has built in, if any."""
        return self._chat.parser_names if self._chat else None

    def pooling(self, wanted: str) -> PoolingFrontend:
        """Return what prepares requests to embed, classify or score, if the model does that."""
        if self._pooling is None or wanted not in ("score", self._pooling.config.task):
            raise wrong_task(self.config, wanted)
        return self._pooling

    def check_generates(self) -> None:
        if self._pooling is not None:
            raise wrong_task(self.config, "generate text")

    def check_template_kwargs(self, variables: Mapping[str, Any] | None) -> None:
        if self._chat is not None:
            self._chat.checked_extras(variables)

    def shorten_context(self, max_model_len: int) -> None:
        """Lower `max_model_len` to what fits in memory. Call it before any request starts."""
        self.config = dataclasses.replace(self.config, max_model_len=max_model_len)
        parts = (self._encoder, self._literal_encoder, self._images, self._pooling, self._requests)
        for part in parts:
            if part is not None:
                part.max_model_len = max_model_len

    def use_reasoning_markers(self, opener: str, closer: str) -> None:
        """Take a reasoning parser's markers for budgets. Call it before any request starts."""
        self._requests.use_reasoning_markers(opener, closer)

    def prioritize(self, generations: Sequence[Generation], priority: Any) -> None:
        """Check a request's priority, and give it to generations that have not been sent."""
        if not (priority := checks.integer("priority", priority, -(2**63), 2**63 - 1)):
            return
        if self.config.options.scheduling_policy != "priority":
            raise RequestError(
                f"priority is {priority}, but requests are served in the order of arrival. Leave "
                "it out, or start with --scheduling-policy priority."
            )
        for generation in generations:
            generation.use_priority(priority)

    def default_sampling_params(self, **overrides: Any) -> SamplingParams:
        return SamplingParams(**self.config.sampling_defaults | overrides)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, overflow: Overflow = Overflow.KEEP_ALL
    ) -> list[int]:
        encoder = needed_for("A text prompt", self._encoder)
        return encoder.encode(text, add_special_tokens=add_special_tokens, overflow=overflow)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of these tokens, special ones included."""
        tokenizer = needed_for("Decoding", self._tokenizer)
        if self._images:
            return tokenizer.decode(self._images.checked_token_ids("token_ids", token_ids))
        return tokenizer.decode(checked_token_ids("token_ids", token_ids, self._vocab_size))

    def token_names(self, token_ids: Sequence[int]) -> list[str | None]:
        """Return the vocabulary's own strings for these ids, without copying the tokenizer."""
        backend = needed_for("Naming tokens", self._tokenizer).pretrained.backend_tokenizer
        return list(map(backend.id_to_token, token_ids))

    def prompt(self, prompt: Any, mm_processor_kwargs: Any = None) -> Prompt:
        """Tokenize any of vLLM's prompt forms. Its own `mm_processor_kwargs` take precedence."""
        text, token_ids = split_prompt(prompt)
        extras = prompt if isinstance(prompt, Mapping) else {}
        images = media_of(extras.get("multi_modal_data"))
        if extras.get("mm_processor_kwargs") is not None:
            mm_processor_kwargs = extras["mm_processor_kwargs"]
        if token_ids is None:
            ready = self.from_text(text or "", images, mm_processor_kwargs)
        else:
            ready = self.from_token_ids(Prompt(token_ids, text), images, mm_processor_kwargs)
        salt = extras.get("cache_salt")
        return ready if salt is None else dataclasses.replace(ready, cache_salt=salt)

    def from_text(
        self,
        text: str,
        images: Sequence[Any],
        mm_processor_kwargs: Any,
        *,
        add_special_tokens: bool = True,
        overflow: Overflow = Overflow.REFUSE,
    ) -> Prompt:
        """Tokenize a text with its images: PIL images, arrays, files' bytes, `Path`s or URLs.

        Any that is a `Video` is a video.
        """
        needed_for("A text prompt", self._tokenizer)
        if images and overflow is not Overflow.KEEP_ALL:  # a prompt with images is never cut
            overflow = Overflow.REFUSE
        encode = partial(self.encode, add_special_tokens=add_special_tokens, overflow=overflow)
        if self._images is None and not images and not mm_processor_kwargs:
            return Prompt(encode(text), text)
        prompts = self._image_prompts(images)
        return prompts.from_text(text, images, prompts.settings(mm_processor_kwargs), encode)

    def from_token_ids(
        self, prompt: Prompt, images: Sequence[Any], mm_processor_kwargs: Any
    ) -> Prompt:
        """Add images to a tokenized prompt. With none, an image token is an ordinary token."""
        if not images and not mm_processor_kwargs:
            return prompt
        prompts = self._image_prompts(images)
        settings = prompts.settings(mm_processor_kwargs)
        return prompts.from_token_ids(prompt, images, settings) if images else prompt

    def read_images(self, sources: Sequence[str | Path]) -> list[bytes]:
        """Read the files at these URLs and paths, for a caller that will use them repeatedly."""
        return [self._image_prompts(sources).urls.read(source) for source in sources]

    def render_chat(
        self,
        messages: Any,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        overflow: Overflow = Overflow.REFUSE,
    ) -> Prompt:
        """Render and tokenize a conversation. `chat_template` is text, never a file's name."""
        chat = needed_for("Chat", self._chat)
        conversation, images = checked_messages(messages)
        if images:
            self._image_prompts(images)  # a template for text would fail less clearly
        rendered = chat.render(
            conversation,
            placeholder=lambda kind: self._image_prompts(images).placeholder(kind),
            template=chat_template,
            content_format=chat_template_content_format,
            arguments={
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "tools": tools or None,
            },
            extras=chat_template_kwargs,
        )
        if isinstance(rendered, str):  # the template writes its own special tokens
            prompt = self.from_text(
                rendered, images, mm_processor_kwargs, add_special_tokens=False, overflow=overflow
            )
        else:
            prompt = self._from_parts(rendered, overflow)
            prompt = self.from_token_ids(prompt, images, mm_processor_kwargs)
        answer_format = chat.answer_format(prompt.token_ids, tools)
        return dataclasses.replace(prompt, answer_format=answer_format)

    def with_special_tokens(self, prompt: Prompt) -> Prompt:
        """Add to a prompt with no images the tokens that the tokenizer adds to a text."""
        encoder = needed_for("A text prompt", self._encoder)
        return dataclasses.replace(prompt, token_ids=encoder.with_special_tokens(prompt.token_ids))

    def start_parsed(
        self, prompt: Prompt, params: SamplingParams, adapter: AdapterRef | None = None
    ) -> Generation:
        """As `start`, but answers are parsed if the prompt's chat format says how.

        A request for special tokens, or for no text, gets its answers as the model wrote them.
        """
        if prompt.answer_format is None:
            return self.start(prompt, params, adapter)
        params = params.clone()
        planned, new_parser = prompt.answer_format.plan(params)
        if params.skip_special_tokens and params.detokenize:
            parsed = partial(ParsedGeneration, new_parser=new_parser)
            return self.start(prompt, planned, adapter, new_generation=parsed)
        params.structured_outputs = planned.structured_outputs
        return self.start(prompt, params, adapter)

    def start(
        self,
        prompt: Prompt,
        params: SamplingParams,
        adapter: AdapterRef | None = None,
        *,
        new_generation: Callable[..., Generation] = Generation,
    ) -> Generation:
        """Check a request and prepare it in the current cache scope, without sending it."""
        self.check_generates()
        return self._requests.start(prompt, params, adapter, new_generation)

    def _new_pooling(self, config: PoolingConfig) -> PoolingFrontend:
        tokenizer, texts = self._tokenizer, None
        if tokenizer is not None and self._encoder is not None:
            # The model's own is for chats, and most rerankers inherit one that does not suit them.
            template = self.config.options.chat_template and tokenizer.pretrained.chat_template
            texts = TextTokenizer(tokenizer, self._encoder, config, template)
        return PoolingFrontend(self.config, texts)

    def _from_parts(self, parts: Sequence[str | int], overflow: Overflow) -> Prompt:
        """Tokenize special tokens' ids among texts, in which such a token's name is only text."""
        name = needed_for("Chat", self._tokenizer).pieces.text
        text = "".join(name(part) if isinstance(part, int) else part for part in parts)
        encoder = needed_for("Chat", self._literal_encoder)
        return Prompt(encoder.encode_parts(parts, overflow=overflow), text)

    def _image_prompts(self, media: Sequence[Any]) -> ImagePrompts:
        """Return the image processor, or refuse a request that may not have these media."""
        if self._images is None:
            options = self.config.options
            if not media_limits(options.limit_mm_per_prompt, options.language_model_only)[0]:
                flag = (
                    "language-model-only" if options.language_model_only else "limit-mm-per-prompt"
                )
                raise RequestError(
                    f"Images and videos are turned off by --{flag}. Send text only, or start "
                    "without it."
                )
            raise RequestError(
                f"{options.model!r} has no vision tower that jaxllm runs, so it takes text only: "
                "no images and no mm_processor_kwargs. Use a model such as google/gemma-3-4b-it."
            )
        self._images.check_counts(media)
        return self._images
