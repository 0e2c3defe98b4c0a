"""/tokenize and /detokenize, with vLLM's fields."""

from functools import partial

from zoo.server.bodies import ConversationFields, DetokenizeBody, TokenizeBody
from zoo.server.conversations import chat_options, with_conversation
from zoo.server.errors import refused
from zoo.server.http_call import HttpCall, to_json


async def tokenize(http: HttpCall) -> None:
    body = await http.read(TokenizeBody)
    served = http.served
    if (body.prompt is None) == (body.messages is None):
        raise refused("prompt", "or messages must be given, and not both")
    others = ConversationFields.model_fields.keys() if body.messages is None else {"add_special_tokens"}
    if unused := sorted(body.model_fields_set & set(others)):
        raise refused(unused[0], f"does not go with {'a prompt' if body.messages is None else 'messages'}")

    def text() -> str:
        if body.messages is None:
            ids = served.text_ids(body.prompt or "", body.add_special_tokens)
        else:
            read = partial(served.chat_ids, options=chat_options(body, served.template))
            ids = with_conversation(body.messages, served.template, read)
        return to_json({"tokens": ids, "count": len(ids), "max_model_len": served.max_length})

    # To cut pairs, scoring changes a setting of the tokenizer, so the two must not run at once.
    run = http.prepare if served.task == "generate" else http.score
    await http.answer(await run(text))


async def detokenize(http: HttpCall) -> None:
    body = await http.read(DetokenizeBody)
    http.served.require_tokenizer()

    def text() -> str:
        ids = http.served.prompt_ids([body.tokens])[0] if body.tokens else []
        return to_json({"prompt": http.texts.decode(ids)})

    await http.answer(await http.prepare(text))
