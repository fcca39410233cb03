"""A small S3 server on loopback, in this process, with switches for the quirks of real ones."""

import contextlib
import hashlib
import hmac
import os
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET, KEY_ID, SECRET = "boards", "board", "a/secret+of+the+mock"
URL = f"s3://{BUCKET}/home"


def error(status, code, message="The mock says no"):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class S3Mock(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.tokens, self.lock = {}, set(), threading.Lock()
        self.if_none_match = "honoured"  # Or "refused", or "ignored".
        self.has_bulk_delete = True
        self.region, self.redirects = None, False
        self.meddle = lambda method, name, carry_out: carry_out()
        """Gives each answer, as a status and a body. With None, the connection is dropped."""

    def names(self):
        return sorted(key.removeprefix("home/") for key in self.objects)

    def handle_error(self, request, client_address):
        """A client may give up a request."""


@contextlib.contextmanager
def s3_mock(monkeypatch):
    """While it runs, the AWS_ variables lead only to it."""
    with S3Mock() as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT", server.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def _answer(self):
        body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        self.server.tokens.add(self.headers.get("x-amz-security-token"))

        def carry_out():
            with self.server.lock:
                return self._carry_out(key, dict(parse_qsl(url.query)), body)

        answer = self._refusal(url, bucket) or self.server.meddle(
            self.command, key.removeprefix("home/"), carry_out
        )
        if answer is None:
            self.close_connection = True
            return
        self.send_response(answer[0])
        self.send_header("Content-Length", len(answer[1]))
        self.send_header("ETag", '"0"')
        self.send_header("Last-Modified", formatdate(usegmt=True))
        self.end_headers()
        self.wfile.write(answer[1])

    do_GET = do_PUT = do_POST = do_DELETE = _answer

    def _refusal(self, url, bucket):
        form = r"Credential=(.*?)/(.*), SignedHeaders=(.*), Signature=(.*)"
        key_id, scope, signed, signature = re.search(form, self.headers["Authorization"]).groups()
        if self.server.region not in (None, region := scope.split("/")[1]):
            if self.server.redirects:
                return error(301, "PermanentRedirect")
            words = f"the region '{region}' is wrong; expecting '{self.server.region}'"
            return error(400, "AuthorizationHeaderMalformed", words)
        if key_id != KEY_ID:
            return error(403, "InvalidAccessKeyId")
        if signature != self._signature(url, scope, signed):
            return error(403, "SignatureDoesNotMatch")
        return None if bucket == BUCKET else error(404, "NoSuchBucket")

    def _signature(self, url, scope, signed):
        query = "&".join(sorted(part if "=" in part else f"{part}=" for part in url.query.split("&") if part))
        headers = "".join(f"{name}:{self.headers[name]}\n" for name in signed.split(";"))
        request = [self.command, url.path, query, headers, signed, self.headers["x-amz-content-sha256"]]
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        key = f"AWS4{SECRET}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{self.headers['x-amz-date']}\n{scope}\n{digest}"):
            key = hmac.digest(key, part.encode(), "sha256")
        return key.hex()

    def _carry_out(self, key, query, body):
        server, objects = self.server, self.server.objects
        if self.command == "PUT":
            if "If-None-Match" in self.headers:
                if server.if_none_match == "refused":
                    return error(501, "NotImplemented")
                if server.if_none_match == "honoured" and key in objects:
                    return error(412, "PreconditionFailed")
            objects[key] = body, time.time()
            return 200, b""
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, b""
        if self.command == "POST":
            if not server.has_bulk_delete:
                return error(501, "NotImplemented")
            keys = re.findall("<Key>(.*?)</Key>", body.decode())
            for each in keys:
                objects.pop(each, None)
            deleted = "".join(f"<Deleted><Key>{each}</Key></Deleted>" for each in keys)
            return 200, f"<DeleteResult>{deleted}</DeleteResult>".encode()
        if key:
            return (200, objects[key][0]) if key in objects else error(404, "NoSuchKey")
        prefix = query.get("prefix", "")
        rows = "".join(
            f"<Contents><Key>{name}</Key><Size>{len(data)}</Size>"
            f"<LastModified>{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime(at))}</LastModified></Contents>"
            for name, (data, at) in sorted(objects.items())
            if name.startswith(prefix) and not ("delimiter" in query and "/" in name.removeprefix(prefix))
        )
        return 200, f"<ListBucketResult>{rows}</ListBucketResult>".encode()
