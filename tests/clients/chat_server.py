"""A chat server on loopback that follows a script."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def scripted_chat(cues):
    """Yields its URL, and the requests that had a result. It reads a result out, and otherwise answers by `cues`.

    Their keys are words of the caller's, and each value is a text or a tool's name and arguments.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(json.dumps({"data": [{"id": "mock"}]}))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            last = (request.get("messages") or [{}])[-1]
            answer = next((cues[cue] for cue in cues if cue in str(last.get("content")).lower()), "Yes.")
            if last.get("role") == "tool":
                requests.append(request)
                answer = last["content"]
            delta = {"content": answer}
            if isinstance(answer, tuple):
                function = {"name": answer[0], "arguments": json.dumps(answer[1])}
                delta = {"tool_calls": [{"index": 0, "id": answer[0], "type": "function", "function": function}]}
            chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
            self.answer(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

        def answer(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{mock.server_port}/v1", requests
        finally:
            mock.shutdown()
