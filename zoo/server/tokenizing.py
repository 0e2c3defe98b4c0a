"""/tokenize and /detokenize, with vLLM's fields."""

from functools import partial

from zoo.server.bodies import ConversationFields, DetokenizeBody, TokenizeBody
from zoo.server.conversations import chat_options, with_conversation
from zoo.server.errors import refused
from zoo.server.exchange import Exchange, to_json


async def tokenize(exchange: Exchange) -> None:
    body = await exchange.read(TokenizeBody)
    served = exchange.served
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
        return to_json({"tokens": ids, "count": len(ids), "max_model_len": served.model.max_length})

    # To cut pairs, scoring changes a setting of the tokenizer, so the two must not run at once.
    run = exchange.prepare if served.model.task == "generate" else exchange.score
    await exchange.answer(await run(text))


async def detokenize(exchange: Exchange) -> None:
    body = await exchange.read(DetokenizeBody)
    exchange.served.require_tokenizer()

    def text() -> str:
        ids = exchange.served.prompt_ids([body.tokens])[0] if body.tokens else []
        return to_json({"prompt": exchange.texts.decode(ids)})

    await exchange.answer(await exchange.prepare(text))
