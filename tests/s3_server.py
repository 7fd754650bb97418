"""An S3 server on loopback (moto), with dummy credentials, that can be made slow or faulty.

Import the `s3` fixture into a test file, or use `with S3Server() as server`. While the server runs,
the environment points this process and its children at it, and at nothing else.
"""

import contextlib
import itertools
import os
import threading
import time
from typing import NamedTuple
from unittest import mock

import pytest

from titanlite import storage

SECRET = "dummy-secret-3f9a"
_ERRORS = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}
_BUCKETS = (f"bucket-{number}" for number in itertools.count())


class Request(NamedTuple):
    method: str
    path: str  # /bucket/key
    query: str
    range: str  # "bytes=0-99", or empty


class S3Server(contextlib.ExitStack):
    """`latency` delays each request. `before(request)` runs ahead of each one, in its thread: it may
    block, or kill a client, and if it returns 403, 500 or 503, that is the answer. `requests` lists all."""

    def __init__(self):
        super().__init__()
        self.latency, self.before, self.requests = 0.0, lambda request: None, []

    def __enter__(self):
        import s3fs
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *args):
                pass

        self._moto = create_backend_app("s3")
        server = make_server("127.0.0.1", 0, self._answer, threaded=True, request_handler=Quiet)
        self.endpoint = f"http://127.0.0.1:{server.server_port}"
        others = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "FSSPEC_S3"))}
        ours = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # so that a fault reaches titanlite's own retries
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.enter_context(mock.patch.dict(os.environ, others | ours, clear=True))
        self.enter_context(mock.patch.object(storage, "FIRST_WAIT_SECONDS", 0.001))
        s3fs.S3FileSystem.clear_instance_cache()  # a cached client keeps its endpoint
        self.callback(s3fs.S3FileSystem.clear_instance_cache)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)
        self.filesystem = storage.open_url("s3://")[0]
        bucket = next(_BUCKETS)
        self.filesystem.mkdir(bucket)
        self.url = f"s3://{bucket}"  # a new, empty bucket
        self.requests.clear()
        return self

    def fail(self, times, when=lambda request: True, status=500):
        """Answer the next `times` requests for which `when` holds with an error."""
        seen = itertools.count()
        self.before = lambda request: status if when(request) and next(seen) < times else None

    def _answer(self, environ, start_response):
        keys = ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE")
        request = Request(*(environ.get(key, "") for key in keys))
        self.requests.append(request)
        time.sleep(self.latency)
        if (status := self.before(request)) not in _ERRORS:
            return self._moto(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(f"{status} Injected", [("Content-Type", "application/xml")])
        return [
            f"<Error><Code>{_ERRORS[status]}</Code><Message>injected</Message></Error>".encode()
        ]


@pytest.fixture
def s3():
    with S3Server() as server:
        yield server
