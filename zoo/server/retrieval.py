"""/v1/embeddings and /v1/rerank."""

import base64
import secrets

from zoo.server import limits
from zoo.server.bodies import EmbeddingBody, Json, RerankBody, prompts_in
from zoo.server.exchange import Exchange, to_json


async def embeddings(exchange: Exchange) -> None:
    body = await exchange.read(EmbeddingBody)
    inputs = await exchange.prepare(prompts_in, body.input, "input")
    limits.require_at_most(len(inputs), limits.INPUTS, "inputs", "input")
    options = (body.prompt_name, body.truncate, body.dimensions)
    vectors, tokens = await exchange.score(exchange.served.embed, inputs, *options)

    def text() -> str:
        rows = vectors.numpy().astype("<f4")
        is_packed = body.encoding_format == "base64"
        values = [base64.b64encode(row.tobytes()).decode() for row in rows] if is_packed else rows.tolist()
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(values)]
        return to_json({"object": "list", "data": data} | _ending(exchange, tokens))

    await exchange.answer(await exchange.prepare(text))


async def rerank(exchange: Exchange) -> None:
    body = await exchange.read(RerankBody)
    limits.require_at_most(len(body.documents), limits.INPUTS, "documents", "documents")
    documents = [each if isinstance(each, str) else each.text for each in body.documents]
    scores, tokens = await exchange.score(exchange.served.relevance, body.query, documents, body.truncate)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if body.return_documents else {})
        for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n]
    ]
    answer = {"id": f"rerank-{secrets.token_hex(12)}", "results": results} | _ending(exchange, tokens)
    await exchange.answer(await exchange.prepare(to_json, answer))


def _ending(exchange: Exchange, tokens: int) -> Json:
    exchange.service.metrics.prompt_tokens.inc(tokens)
    return {
        "model": exchange.model_name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
