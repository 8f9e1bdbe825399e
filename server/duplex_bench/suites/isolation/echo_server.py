"""A chat server on loopback that repeats the last message, so that a caller chooses what the voice must read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._answer("application/json", orjson.dumps({"data": [{"id": "echo"}]}))

    def do_POST(self) -> None:
        messages = orjson.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        choice = {"delta": {"content": messages[-1]["content"]}, "finish_reason": "stop"}
        self._answer("text/event-stream", b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps({"choices": [choice]}))

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not logged."""

    def _answer(self, kind: str, body: bytes) -> None:
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)


@contextmanager
def echo_server() -> Iterator[str]:
    """Yields its address, for `--llm-url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
