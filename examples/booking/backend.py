"""The booking agent's backend: it books tables, and prints each call's transcript.

Give it and the server the same secret:

    export DUPLEX_WEBHOOK_SECRET=$(openssl rand -hex 24)
    python examples/booking/backend.py [PORT]
"""

import base64
import hmac
import json
import os
import secrets
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

SECRET = os.environ["DUPLEX_WEBHOOK_SECRET"].encode()
bookings: dict[str, dict[str, Any]] = {}
delivered: set[str] = set()


def book(arguments: dict[str, Any]) -> str:
    """The model wrote the arguments, so check them. It reads the answer, so write that for a reader."""
    if str(arguments.get("guests")) not in map(str, range(1, 13)):
        return "Not booked. We seat parties of 1 to 12."
    while (code := str(1000 + secrets.randbelow(9000))) in bookings:
        pass
    bookings[code] = arguments
    print(f"Booked {code}: {json.dumps(arguments)}", flush=True)
    return f"The table is booked. The confirmation code is {code}."


def keep(event: dict[str, Any]) -> str:
    if event["id"] not in delivered:  # a webhook whose answer was lost comes again
        delivered.add(event["id"])
        lines = (f"{item['role']}: {item['text']}" for item in event["data"]["items"] if item["type"] == "message")
        print(f"Call {event['data']['id']} has ended.", *lines, sep="\n  ", flush=True)
    return "ok"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), 2**23))
        if not self.is_signed(body):
            return self.send_error(401)
        event = json.loads(body)
        answer = (book(event["arguments"]) if self.path == "/book" else keep(event)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)
        return None

    def is_signed(self, body: bytes) -> bool:
        sent_at = self.headers.get("webhook-timestamp", "0")
        signature = hmac.digest(SECRET, f"{self.headers['webhook-id']}.{sent_at}.".encode() + body, "sha256")
        given = self.headers.get("webhook-signature", "").encode()
        return hmac.compare_digest(given, b"v1," + base64.b64encode(signature)) and time.time() - int(sent_at) < 300


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8001), Handler)
    print(f"The backend is at http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
