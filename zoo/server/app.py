"""The routes."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from zoo.server import metrics
from zoo.server.access import Access, Guard
from zoo.server.bodies import Json
from zoo.server.chat import chat
from zoo.server.completions import completions
from zoo.server.errors import ApiError
from zoo.server.http_call import HttpCall, to_json
from zoo.server.retrieval import embeddings, rerank
from zoo.server.service import Service
from zoo.server.tokenization import detokenize, tokenize

_POSTS = {
    "/v1/chat/completions": chat,
    "/v1/completions": completions,
    "/v1/embeddings": embeddings,
    "/v1/rerank": rerank,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}


def make_app(service: Service, access: Access) -> Guard:
    def endpoint(handler: Callable[[HttpCall], Awaitable[None]]) -> Callable[[], Awaitable[Response]]:
        async def post() -> Response:
            return HttpCall(service, handler)

        return post

    handlers: dict = {ApiError: _error_response, HTTPException: _error_response}
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=handlers)
    for path, handler in _POSTS.items():
        app.post(path)(endpoint(handler))

    def card(name: str) -> Json:
        described = {"id": name, "object": "model", "created": service.created, "owned_by": "zoo"}
        return described | {"max_model_len": service.served.max_length}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        service.require_health()
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(card, service.names))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return card(service.adapter(name) or service.name)

    @app.get("/metrics")
    def scrape() -> Response:  # in a thread, since it takes the engine's lock
        return Response(service.metrics.text(), media_type=metrics.CONTENT_TYPE)

    return Guard(app, access)


async def _error_response(request: Request, error: ApiError | HTTPException) -> Response:
    headers = error.headers
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.200}")
    return Response(to_json(error.body), error.status, headers, "application/json")
