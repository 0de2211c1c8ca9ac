"""An S3 server (moto) on loopback, behind a proxy that records requests and injects faults."""

import itertools
import logging
import os
import threading
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

STATUS_CODES = {"AccessDenied": 403, "ExpiredToken": 400, "InternalError": 500, "SlowDown": 503}


class S3Request(NamedTuple):
    operation: str  # LIST, or the HTTP method
    key: str  # the prefix of a listing; "" for a request about the bucket


class FaultProxy:
    """`choose_fault` maps a request to an S3 error code, "truncate", "disconnect" or None."""

    def __init__(self, app):
        self.app, self.requests, self.choose_fault = app, [], lambda request: None

    def __call__(self, environ, start_response):
        http_request = Request(environ, shallow=True)
        request = S3Request(http_request.method, http_request.path[1:].partition("/")[2])
        if "list-type" in http_request.args:
            request = S3Request("LIST", http_request.args.get("prefix", ""))
        elif "delete" in http_request.args:
            request = S3Request("BULK_DELETE", "")
        self.requests.append(request)
        fault = self.choose_fault(request)
        if fault == "disconnect":
            environ["werkzeug.socket"].shutdown(2)
            raise ConnectionResetError
        if fault == "truncate":
            body = b"".join(self.app(environ, start_response))
            return [body[: len(body) // 2]]
        if fault:
            body = f"<Error><Code>{fault}</Code><Message>Injected.</Message></Error>"
            return Response(body, STATUS_CODES[fault])(environ, start_response)
        return self.app(environ, start_response)


class Bucket:
    def __init__(self, proxy):
        self.proxy, self.name = proxy, f"eyes-{uuid.uuid4().hex[:8]}"
        self.url, self.backend = f"s3://{self.name}", s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.backend.create_bucket(self.name, "us-east-1")

    def put_objects(self, contents):
        for key, content in contents.items():
            data = content.encode() if isinstance(content, str) else content
            self.backend.put_object(self.name, key, data)

    def upload_directory(self, directory, prefix):
        files = filter(Path.is_file, Path(directory).rglob("*"))
        self.put_objects({f"{prefix}/{f.relative_to(directory)}": f.read_bytes() for f in files})
        return f"{self.url}/{prefix}"

    def delete_object(self, key):
        self.backend.delete_object(self.name, key)

    def pop_requests(self):
        requests, self.proxy.requests = self.proxy.requests, []
        return requests

    def inject_fault(self, fault, suffix="", count=float("inf"), skip_count=0):
        """For `count` requests whose key ends in `suffix`, after the first `skip_count`."""
        indices = itertools.count(-skip_count)
        self.proxy.choose_fault = lambda request: (
            fault if request.key.endswith(suffix) and 0 <= next(indices) < count else None
        )

    def restrict_to_prefix(self, prefix):
        """As a policy with the resource `BUCKET/PREFIX*` and the same `s3:prefix` condition."""
        self.proxy.choose_fault = lambda request: (
            None
            if request.key.startswith(prefix) or request.operation == "BULK_DELETE"
            else "AccessDenied"
        )


@pytest.fixture(scope="session")
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, FaultProxy(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty bucket, and the environment variables that point S3 clients at it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_server.port}",
        "AWS_ACCESS_KEY_ID": "AKIATESTACCESSKEY",
        "AWS_SECRET_ACCESS_KEY": "test/secret+key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # leaves only the retries of s3fs
    }.items():
        monkeypatch.setenv(name, value)
    proxy = s3_server.app
    proxy.requests, proxy.choose_fault = [], lambda request: None
    return Bucket(proxy)
