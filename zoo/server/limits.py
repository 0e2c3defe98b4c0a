"""How much one request may ask for. docs/serving.md states these."""

from zoo.server.errors import ApiError

BODY_BYTES = 32 * 2**20
BODY_SECONDS = 60.0  # for a body to arrive, since it holds a place in the queue meanwhile
SAMPLES = 128
IMAGES = 16
PIXELS = 2**26  # of all of a request's images
STOP_CHARACTERS = 1024  # of all its stop texts, which are looked for after every token
LISTED_TOKENS = 2**20  # in its logit_bias or its stop_token_ids, times its outputs
TOP_LOGPROBS = 20
SCORED_TOKENS = 2**20  # of the prompts that it echoes with log-probs
INPUTS = 2048  # to embed or to rerank


def require_at_most(count: int, limit: int, what: str, field: str | None) -> None:
    if count > limit:
        raise ApiError(413, f"the request has {count} {what}, past the limit of {limit}", field)
