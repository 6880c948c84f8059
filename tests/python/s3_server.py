"""A real S3 server (moto) on loopback, behind a layer that records requests and can spoil them."""

import logging
import socket
import threading

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class S3Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.requests = []
        #: Given the request, says "busy", "conflict", "drop", "lose the answer", "no such upload",
        #: "forbidden", "ignore the condition", or nothing.
        self.spoil = lambda request: None
        #: Called with a request that has taken effect, before the client hears of it.
        self.before_answering = lambda request: None
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _answer(self, request, start_response):
        self.requests.append({key: value for key, value in request.items() if isinstance(value, str)})
        fault = self.spoil(request)
        if fault == "ignore the condition":
            request.pop("HTTP_IF_NONE_MATCH", None)
        if fault in (None, "ignore the condition"):
            answer = self._moto(request, start_response)
            self.before_answering(request)
            return answer
        if fault == "lose the answer":
            list(self._moto(request, lambda *arguments: None))
        elif fault == "drop":
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        else:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        if fault == "no such upload":
            start_response("404 Not Found", [("Content-Type", "application/xml")])
            return [b"<Error><Code>NoSuchUpload</Code><Message>It is gone.</Message></Error>"]
        if fault == "forbidden":
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>No.</Message></Error>"]
        if fault == "conflict":
            start_response("409 Conflict", [("Content-Type", "application/xml")])
            return [b"<Error><Code>ConditionalRequestConflict</Code><Message>Try again.</Message></Error>"]
        start_response("503 Slow Down", [("Content-Type", "application/xml")])
        return [b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"]

    def close(self):
        self._server.shutdown()
