"""/v1/chat/completions."""

import json
from collections.abc import Iterable

from zoo.client.generation.output import Delta, Output
from zoo.client.generation.request import Request
from zoo.server.bodies import ChatBody, Json
from zoo.server.conversations import chat_options, with_conversation
from zoo.server.errors import refused
from zoo.server.generation import (
    Answer,
    Choice,
    ObjectNames,
    alternatives,
    constraint_option,
    sampling_options,
    submit_samples,
)
from zoo.server.http_call import HttpCall
from zoo.server.served_model import ServedModel
from zoo.server.token_texts import TokenTexts
from zoo.server.tool_choice import ForcedCalls, forced_schema
from zoo.text.grammars.constraint import KINDS
from zoo.text.replies.parsers import CALLS, CONTENT, REASONING, Piece


async def chat(http: HttpCall) -> None:
    body = await http.read(ChatBody)
    served = http.served
    served.require_generator("/v1/chat/completions")
    sampling = await http.prepare(sampling_options, body, served.temperature)
    http.take_places(body.n)

    def start() -> list[ChatChoice]:
        forced = forced_schema(body)
        options = sampling | _options(served, body, forced)

        def submit(chat: list[Json]) -> list[Request]:
            length = body.max_completion_tokens or body.max_tokens
            if length is None and not options.keys() & KINDS:  # a constrained reply runs to its end
                length = served.default_max_tokens(chat, options)
            return submit_samples(http, body, chat, options | {"max_tokens": length})

        requests = with_conversation(body.messages, served.template, submit)
        return [ChatChoice(request, body, http.texts, forced is not None) for request in requests]

    choices = await http.prepare(start)
    names = ObjectNames(id_prefix="chatcmpl", whole="chat.completion", chunk="chat.completion.chunk")
    await Answer(http, body, choices, names).send()


def _options(served: ServedModel, body: ChatBody, forced: Json | None) -> Json:
    """The options of `submit` that only a chat has, and its constraint. `forced` is the schema of a call."""
    options = dict(chat_options(body, served.template))
    constraint = constraint_option(body)
    if body.tool_choice == "none":
        options["tools"] = []
    if forced is not None:
        if body.continue_final_message:
            raise refused("continue_final_message", "cannot go with a tool_choice that demands a call")
        constraint = {"json_schema": forced}  # the reply is only calls, so it has no content to constrain
    elif constraint and options["tools"] and "grammar" not in constraint:
        raise refused("tools", 'could never be called in a constrained reply; set tool_choice to "none"')
    if body.top_logprobs:
        if not body.logprobs:
            raise refused("top_logprobs", "needs logprobs to be true")
        options["top_logprobs"] = body.top_logprobs
    return options | constraint


class ChatChoice(Choice):
    def __init__(self, request: Request, body: ChatBody, texts: TokenTexts, is_forced: bool) -> None:
        super().__init__(request)
        self._body = body
        self._texts = texts
        self._parser = ForcedCalls(body) if is_forced else request.parser()
        self._calls = 0

    def whole(self, output: Output) -> Json:
        fields = self._fields([*self._parser.feed(output), *self._parser.finish()])
        for call in fields.get(CALLS, ()):
            del call["index"]
        message = {"role": "assistant", CONTENT: None if self._calls else ""} | fields
        return {"message": message, "logprobs": self._logprobs(output), "finish_reason": self._reason(output)}

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", CONTENT: ""}}

    def advance(self, delta: Delta) -> Json | None:
        fields = self._fields(self._parser.feed(delta))
        if fields or self._body.logprobs or self._body.return_token_ids:
            return {"delta": fields, "logprobs": self._logprobs(delta)}
        return None

    def closing(self, output: Output) -> Json:
        return {"delta": self._fields(self._parser.finish()), "finish_reason": self._reason(output)}

    def _reason(self, output: Output) -> str:
        return "tool_calls" if self._calls and output.finish_reason == "stop" else output.finish_reason

    def _fields(self, pieces: Iterable[Piece]) -> Json:
        fields: Json = {}
        for field, value in pieces:
            if field != CALLS:
                fields[field] = fields.get(field, "") + value
            elif self._body.parallel_tool_calls or not self._calls:
                arguments = json.dumps(value["function"]["arguments"], ensure_ascii=False)
                function = {"name": value["function"]["name"], "arguments": arguments}
                fields.setdefault(CALLS, []).append(value | {"index": self._calls, "function": function})
                self._calls += 1
        if REASONING in fields:
            fields["reasoning"] = fields[REASONING]  # clients differ in which name they read
        return fields

    def _logprobs(self, new: Delta | Output) -> Json | None:
        if not self._body.logprobs:
            return None
        entries = []
        for token, logprob, top in zip(new.token_ids, new.logprobs, alternatives(new), strict=True):
            entry = self._texts.entry(token, logprob)
            entry["top_logprobs"] = [self._texts.entry(other, value) for other, value in top.items()]
            entries.append(entry)
        return {"content": entries}
