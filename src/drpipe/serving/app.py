"""The HTTP routes."""

import secrets
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST

from drpipe.serving import schemas
from drpipe.serving.metrics import Metrics
from drpipe.serving.results import grade_upload
from drpipe.serving.tracking import AliasTracker
from drpipe.serving.uploads import Limits, check_request_size, read_upload
from drpipe.serving.workers import WorkerPool

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
}
ASSETS = {  # by route: the package's file and its media type
    "/": ("serving/page.html", "text/html"),
    "/page.js": ("serving/page.js", "text/javascript"),
    "/page.css": ("serving/page.css", "text/css"),
    "/screening.css": ("grading/screening.css", "text/css"),
}
# FastAPI would otherwise hand requests and exceptions to any OpenTelemetry exporter in the process.
NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def _add_asset(app: FastAPI, route: str, name: str, media_type: str) -> None:
    content = (files("drpipe") / name).read_bytes()

    @app.get(route, include_in_schema=False)
    async def get_asset() -> Response:
        return Response(content, headers=HEADERS, media_type=media_type)


def create_app(tracker: AliasTracker, token: str, limits: Limits) -> FastAPI:
    pool = WorkerPool(limits.max_queue)
    metrics = Metrics(tracker, pool)
    app: FastAPI = FastAPIOffline(  # FastAPI's own docs page loads its scripts from a CDN
        title="drpipe",
        summary="Grades retinal photographs. Research software, not a medical device.",
        version=version("drpipe"),
        redoc_url=None,
        telemetry=NO_TELEMETRY,
    )
    for route, asset in ASSETS.items():
        _add_asset(app, route, *asset)

    def check_token(credentials: Credentials) -> None:
        received = credentials.credentials if credentials else ""
        if not secrets.compare_digest(received.encode(), token.encode()):
            message = "The bearer token is missing or wrong."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    @app.post(
        "/v1/grade",
        responses=schemas.describe_responses(limits),
        openapi_extra={"requestBody": schemas.describe_request(limits)},
    )
    async def grade_images(request: Request, credentials: Credentials) -> Response:
        """Grade photographs as `drpipe predict` does. They are neither stored nor logged."""
        with metrics.record_request():
            check_token(credentials)
            check_request_size(int(request.headers.get("content-length", 0)), limits)
            with pool.reserve_slot():
                upload = await read_upload(request, limits)
                result = await pool.run_job(
                    lambda: grade_upload(tracker.resolve_predictor(), upload)
                )
            metrics.record_result(result)
            return JSONResponse(result, headers=HEADERS)

    @app.get("/health")
    def get_health() -> schemas.Health:
        """The versions that a request would use now. It needs no token."""
        title = tracker.resolve_predictor().title
        return schemas.Health(status="stale" if tracker.error else "ok", model=title)

    @app.get("/metrics", response_class=Response)
    def get_metrics(credentials: Credentials) -> Response:
        """Metrics in Prometheus's text format."""
        check_token(credentials)
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    return app
