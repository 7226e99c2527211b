"""The routes."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from slp_lightning.errors import InputError
from slp_lightning.serving.messages import MOST_INPUTS, Answer, Cell, Description, Problem, Query, answer_of
from slp_lightning.serving.served import Served

_PAGE = Path(__file__).with_name("page.html")
_PAGE_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'"


def create_app(model: Served, api_key: str | None = None, max_request_bytes: int = 10_000_000) -> FastAPI:
    """The ASGI application. With an `api_key`, /predict and /model need it as a bearer token."""
    # FastAPI's own pages are left out, since they load their scripts from another host.
    app = FastAPI(title="slp-lightning", version="1", docs_url=None, redoc_url=None)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_request_bytes)
    app.add_exception_handler(InputError, _refuse)
    app.add_exception_handler(RequestValidationError, _refuse)
    guards = [Depends(_key_check(api_key))] if api_key else []
    # One thread scores, so an answer never depends on other requests, and memory does not grow with them.
    worker = ThreadPoolExecutor(max_workers=1)
    query_type: Any = Query[dict[str, Cell]] if model.kind == "table" else Query[str]

    def answer(query: Query[Any]) -> Response:
        function = model.explain if query.explain else model.predict
        records = function(query.model_inputs(model.kind), min_probability=query.min_probability)
        return JSONResponse(answer_of(records, query.top_k))

    @app.post("/predict", dependencies=guards, response_model=Answer, responses={422: {"model": Problem}})
    async def predict(query: query_type) -> Response:
        """Label one input or many."""
        return await asyncio.wrap_future(worker.submit(answer, query))

    @app.get("/model", dependencies=guards)
    async def describe() -> Description:
        """What the model takes, and the labels that it knows."""
        return Description(
            kind=model.kind,
            label_names=model.label_names,
            unproven_labels=list(model.unproven_labels),
            columns=model.columns,
            max_inputs=MOST_INPUTS,
            max_request_bytes=max_request_bytes,
        )

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the model is loaded, also while it is busy."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return HTMLResponse(_PAGE.read_bytes(), headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _key_check(api_key: str) -> Any:
    bearer = Depends(HTTPBearer(auto_error=False))

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, bearer]) -> None:
        if not (given and secrets.compare_digest(given.credentials.encode(), api_key.encode())):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return check


async def _refuse(request: Request, error: Exception) -> Response:
    """One sentence. FastAPI's own answer repeats the input, which may be huge or not fit for JSON."""
    detail = str(error) if isinstance(error, InputError) else _first_problem(error)
    return JSONResponse({"detail": detail.encode(errors="backslashreplace").decode()}, 422)


def _first_problem(error: Any) -> str:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"][1:]))
    if problem["type"] == "json_invalid":
        return f"The body is not JSON, at character {place}: {problem['ctx']['error']}."
    if not place:
        return 'Send a JSON object such as {"inputs": [...]}, with Content-Type: application/json.'
    return f"{place}: {problem['msg']}."
