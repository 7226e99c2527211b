"""The routes, and the checks that a request passes on its way to them."""

import asyncio
import secrets
from concurrent.futures import Future
from pathlib import Path
from queue import Full
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from slp_lightning.errors import InputError
from slp_lightning.runtime.options import ServeOptions
from slp_lightning.runtime.predictor import BasePredictor
from slp_lightning.runtime.server.batching import Scheduler
from slp_lightning.runtime.server.messages import SEND_JSON, Answer, Description, Problem, Query, input_type
from slp_lightning.runtime.server.monitoring import Monitor

_PAGE = Path(__file__).with_name("page.html")
_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"
_CLIENT_LEFT = 499  # As nginx logs it.


def create_app(model: BasePredictor, options: ServeOptions | None = None, model_id: str = "") -> Starlette:
    """The ASGI application."""
    options = options or ServeOptions()
    monitor, most_bytes = Monitor(model.rule, model_id), options.max_request_mb * 1_000_000
    scheduler = Scheduler(model, monitor, options.max_queue, options.show_training_ids)
    query_type: Any = Query[input_type(model)]  # type: ignore[misc]
    description = Description.of(model, model_id, most_bytes).model_dump_json()

    def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if options.api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), options.api_key.encode())
        ):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def predict(request: Request) -> Response:
        check_key(request)
        content = await request.body()
        # A form on any web page can send the other types, without the browser asking first.
        if not request.headers.get("content-type", "").partition(";")[0].strip().lower().endswith("json"):
            raise InputError(SEND_JSON)
        query = query_type.read(content)
        request.state.inputs = len(query.given)
        try:
            records = await _unless_the_client_leaves(request, scheduler.submit(query, len(content)))
        except Full:
            raise HTTPException(503, "The server's queue is full. Try again.", {"Retry-After": "1"}) from None
        content = b'{"model_id":"%s","predictions":[%s]}' % (model_id.encode(), b",".join(records))
        return Response(content, media_type="application/json")

    async def describe(request: Request) -> Response:
        check_key(request)
        return Response(description, media_type="application/json")

    async def metrics(request: Request) -> Response:
        check_key(request)
        return Response(monitor.text(), media_type="text/plain; version=0.0.4")

    async def health(request: Request) -> Response:
        status, code = ("stalled", 503) if scheduler.is_stalled else ("ok", 200)
        return JSONResponse({"status": status}, code)

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/model", describe),
        Route("/metrics", metrics),
        Route("/health", health),
        Route("/openapi.json", lambda _: JSONResponse(_openapi(query_type, bool(options.api_key)))),
        Route(
            "/", lambda _: HTMLResponse(_PAGE.read_bytes(), 200, {"Content-Security-Policy": _PAGE_POLICY})
        ),
    ]
    app = Starlette(routes=routes)
    app.state.scheduler = scheduler
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=most_bytes)
    if hosts := options.allowed_hosts.replace(",", " ").split():
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)
    app.add_middleware(monitor.middleware)
    for refusal in (InputError, HTTPException, ClientDisconnect):
        app.add_exception_handler(refusal, _refuse)
    return app


async def _unless_the_client_leaves(request: Request, work: Future[list[bytes]]) -> list[bytes]:
    # After the body, the only message that can come is that the client has left.
    left = asyncio.ensure_future(request.receive())
    left.add_done_callback(lambda _: work.cancel())
    try:
        return await asyncio.wrap_future(work)
    except asyncio.CancelledError:
        if left.done():
            raise ClientDisconnect from None
        raise HTTPException(503, "The server stopped before this request was done.") from None
    finally:
        left.cancel()


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
    status = _CLIENT_LEFT if isinstance(error, ClientDisconnect) else 422
    return JSONResponse({"detail": str(error).encode(errors="backslashreplace").decode()}, status)


def _openapi(query_type: Any, has_key: bool) -> dict[str, Any]:
    bodies: Any = [(body, "validation") for body in (query_type, Answer, Description, Problem)]
    references, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")

    def content(meaning: str, body: Any = None) -> dict[str, Any]:
        schema = {"content": {"application/json": {"schema": references[body, "validation"]}}} if body else {}
        return {"description": meaning, **schema}

    def get(meaning: str, body: Any = None, **more: Any) -> dict[str, Any]:
        return {"get": {"responses": {"200": content(meaning, body)}, **more}}

    responses = {
        "200": content("The labels.", Answer),
        "422": content("Bad input.", Problem),
        "503": content("The queue is full.", Problem),
    }
    request = {"required": True, **content("One input or many.", query_type)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "slp-lightning", "version": "1"},
        "security": [{"key": []}] if has_key else [],
        "paths": {
            "/predict": {"post": {"requestBody": request, "responses": responses}},
            "/model": get("What the model takes, and the labels that it knows.", Description),
            "/metrics": get("Counts, latencies and drift, in Prometheus' text format."),
            "/health": get("The model is loaded, and no step of scoring has stalled.", security=[]),
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
