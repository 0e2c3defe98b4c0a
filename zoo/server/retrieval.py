"""/v1/embeddings and /v1/rerank."""

import base64
import secrets

from zoo.server import limits
from zoo.server.bodies import EmbeddingBody, Json, RerankBody, prompts_in
from zoo.server.http_call import HttpCall, to_json


async def embeddings(http: HttpCall) -> None:
    body = await http.read(EmbeddingBody)
    inputs = await http.prepare(prompts_in, body.input, "input")
    limits.require_at_most(len(inputs), limits.INPUTS, "inputs", "input")
    options = (body.prompt_name, body.truncate, body.dimensions)
    vectors, tokens = await http.score(http.served.embed, inputs, *options)

    def text() -> str:
        rows = vectors.numpy().astype("<f4")
        is_packed = body.encoding_format == "base64"
        values = [base64.b64encode(row.tobytes()).decode() for row in rows] if is_packed else rows.tolist()
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(values)]
        return to_json({"object": "list", "data": data} | _ending(http, tokens))

    await http.answer(await http.prepare(text))


async def rerank(http: HttpCall) -> None:
    body = await http.read(RerankBody)
    limits.require_at_most(len(body.documents), limits.INPUTS, "documents", "documents")
    documents = [item if isinstance(item, str) else item.text for item in body.documents]
    scores, tokens = await http.score(http.served.relevance, body.query, documents, body.truncate)
    best_first = sorted(range(len(scores)), key=lambda index: scores[index], reverse=True)
    results = []
    for index in best_first[: body.top_n]:
        result: Json = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            result["document"] = {"text": documents[index]}
        results.append(result)
    answer = {"id": f"rerank-{secrets.token_hex(12)}", "results": results} | _ending(http, tokens)
    await http.answer(await http.prepare(to_json, answer))


def _ending(http: HttpCall, tokens: int) -> Json:
    http.service.metrics.prompt_tokens.inc(tokens)
    return {
        "model": http.model_name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
