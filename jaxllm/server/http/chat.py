"""POST /v1/chat/completions."""

from collections.abc import Iterator

from jaxllm.frontend.tools import Answer, AnswerParser, ToolCall
from jaxllm.server import chats
from jaxllm.server.http import conversations, fields, logprobs, settings
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.long_json import LongArray
from jaxllm.server.http.reply import Json, Reply
from jaxllm.server.service import Service
from jaxllm.server.truncation import overflow_for
from jaxllm.types import checks
from jaxllm.types.outputs import Delta
from jaxllm.types.sampling import MAX_LOGPROBS, check_max_logprobs


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(
        self, service: Service, asked: fields.Chat, conversation: fields.Conversation
    ) -> None:
        frontend, options = service.frontend, service.options
        service.adapter_for(asked.model)  # to refuse before any image is fetched
        self._top_logprobs = checks.integer("top_logprobs", asked.top_logprobs, 0, MAX_LOGPROBS)
        check_max_logprobs("top_logprobs", self._top_logprobs, frontend.config.options.max_logprobs)
        if asked.top_logprobs and not asked.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        max_tokens = settings.named_max_tokens(asked)
        params = settings.sampling_params(
            frontend,
            asked,
            max_tokens=max_tokens,
            logprobs=asked.top_logprobs if asked.logprobs else None,
        )
        keep_first = asked.truncation_side == "right"
        overflow = overflow_for(asked.truncate_prompt_tokens, keep_first=keep_first)
        prompt = conversations.prompt(service, conversation, overflow)
        if conversation.reasoning_effort == "none" and chats.must_reason(options, prompt):
            message = 'reasoning_effort cannot be "none": the chat template opens the reasoning.'
            raise HttpError(400, message, param="reasoning_effort")
        last_role, last_text = chats.final_turn(conversation.messages)
        params, self._new_parser = chats.plan(
            options,
            params,
            prompt,
            tools=conversation.tools,
            tool_choice=asked.tool_choice,
            parallel_tool_calls=asked.parallel_tool_calls,
            continued=last_text if conversation.continue_final_message else None,
        )
        prompt = settings.fitted(prompt, asked, max_tokens, frontend.config)
        generation = frontend.start(prompt, params, service.adapter_for(asked.model))
        super().__init__(service, asked, [generation])

        opens_turn = chats.opens_turn(
            conversation.add_generation_prompt, conversation.continue_final_message
        )
        self._role = options.response_role if opens_turn else last_role
        self._echo = last_text if asked.echo and last_role == self._role else ""
        self._about_prompt: Json = {}
        if asked.return_token_ids:
            self._about_prompt["prompt_token_ids"] = prompt.token_ids
        if asked.return_prompt_text:
            self._about_prompt["prompt_text"] = prompt.text or frontend.decode(prompt.token_ids)
        self._hides_reasoning = bool(options.reasoning_parser) and not asked.include_reasoning
        if self._hides_reasoning:  # which its tokens would give away, and so would their logprobs
            self._with_token_ids = False
        self._parsers: dict[int, AnswerParser] = {}  # of the answers that have begun

    def _events(self, prompt: int, delta: Delta) -> Iterator[bytes]:
        if delta.index not in self._parsers:
            yield self._opening(delta.index)
        piece = self._parsers[delta.index].feed(delta.text, delta.finish_reason)
        choice = self._parsed_choice(delta, piece)
        choice["delta"] = said = self._said(piece)
        if said or piece.finish_reason or choice["logprobs"] or self._with_token_ids:
            yield self._event(choice)

    def _opening(self, index: int) -> bytes:
        """It waits for the first token, since benchmarks take the first chunk's time for that."""
        extras = None if self._parsers else self._about_prompt
        self._parsers[index] = self._new_parser()
        delta = {"role": self._role, "content": self._echo}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._event(choice, extras)

    def _whole(self) -> Json:
        [generation] = self.generations
        choices = LongArray([self._whole_choice(each)] for each in generation.whole_deltas())
        scores = logprobs.prompt_logprobs(next(generation.whole_deltas()).prompt_logprobs)
        return {"choices": choices, "prompt_logprobs": scores} | self._about_prompt

    def _whole_choice(self, output: Delta) -> Json:
        answer = self._new_parser().feed(output.text, output.finish_reason)
        answer.content = self._echo + answer.content
        said = self._said(answer)
        for call in said.get("tool_calls", ()):
            del call["index"]
        message = {"role": self._role, "content": None if said else "", "reasoning": None}
        return self._parsed_choice(output, answer) | {"message": message | said}

    def _parsed_choice(self, output: Delta, answer: Answer) -> Json:
        choice = self._choice(output.index, output)
        choice["finish_reason"] = answer.finish_reason
        if output.logprobs is not None and not self._hides_reasoning:
            content = logprobs.chat_logprobs(
                self._spelling, output.token_ids, output.logprobs, self._top_logprobs
            )
            choice["logprobs"] = {"content": content}
        return choice

    def _said(self, answer: Answer) -> Json:
        said: Json = {"content": answer.content} if answer.content else {}
        if answer.reasoning and not self._hides_reasoning:
            # Many clients still read the name that vLLM used before.
            said["reasoning"] = said["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            said["tool_calls"] = list(map(_tool_call, answer.tool_calls))
        return said


def _tool_call(call: ToolCall) -> Json:
    if call.id is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
