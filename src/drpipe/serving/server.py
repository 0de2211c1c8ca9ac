"""Binds the socket, and runs the application under uvicorn."""

import ipaddress
import logging
import re
import secrets
import socket
import warnings
from collections.abc import Callable
from typing import Any

import uvicorn
from upath import UPath

from drpipe.errors import InputError
from drpipe.grading.predictor import PathLike
from drpipe.grading.threads import limit_blas_threads
from drpipe.registry.loading import References
from drpipe.serving.app import create_app
from drpipe.serving.tracking import AliasTracker
from drpipe.serving.uploads import Limits

SHUTDOWN_TIMEOUT_SECONDS = 25  # for requests in progress; Kubernetes kills after 30
log = logging.getLogger("drpipe")


def open_listener(host: str, port: int) -> socket.socket:
    if not host or not 0 <= port <= 65535:
        raise InputError(f"--host {host!r} --port {port} is not an address to listen on.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from error
    # asyncio sets this only on its own sockets. Without it, a response waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(
    workspace: UPath,
    models: References,
    address: tuple[str, int],
    token: str | None,
    tls_files: tuple[PathLike | None, PathLike | None],
    limits: Limits,
    on_ready: Callable[[dict[str, Any]], None],
) -> None:
    """`tls_files` are the certificate and its key. Only a generated token reaches `on_ready`."""
    generated_token = None if token else secrets.token_urlsafe(32)
    if not re.fullmatch(r"[!-~]+", token := (token or generated_token or "").strip()):
        raise InputError("DRPIPE_SERVE_TOKEN must be printable ASCII with no spaces.")
    certificate, key = tls_files
    if key and not certificate:
        raise InputError("--tls-key needs --tls-cert.")
    with open_listener(*address) as listener:
        tracker = AliasTracker(workspace, models)
        config = uvicorn.Config(
            create_app(tracker, token, limits),
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        try:
            config.load()
        except OSError as error:
            raise InputError(
                f"Cannot load --tls-cert {certificate} with --tls-key {key}: {error.strerror}."
            ) from error
        host, port = listener.getsockname()[:2]
        if not (certificate or ipaddress.ip_address(host).is_loopback):
            log.warning("Traffic to %s is not encrypted. Use --tls-cert or a TLS proxy.", host)
        url = (
            f"{'https' if certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        )
        # A browser does not send the fragment, so no proxy logs the token.
        page = f"{url}/#token={generated_token}" if generated_token else f"{url}/"
        on_ready(
            {"model": tracker.predictor.title, "url": url, "page": page, "token": generated_token}
        )
        # A decoder's warning can quote DICOM tags, and its own filter is not thread-safe.
        with warnings.catch_warnings(action="ignore"), limit_blas_threads():
            uvicorn.Server(config).run([listener])
