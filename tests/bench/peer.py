"""A scripted stand-in for the server, on loopback, for behaviour that the real one should never show."""

import json
import struct
import threading
from base64 import b64decode
from contextlib import contextmanager, suppress

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

ENGINE = {"name": "peer", "max_calls": 2, "speech": True, "scripted": False, "details": {"gpu": "[none]"}}
READY = json.dumps({"ready": True, "engine": ENGINE, "calls": 0})


def samples_of(message):
    return np.frombuffer(b64decode(json.loads(message)["input"]["audio"], validate=True), "<f4")


def send(socket, event, **fields):
    socket.send(json.dumps({"type": event, **fields}))


def await_init(socket):
    """Returns the call's config."""
    send(socket, "session.queue_done")
    return json.loads(socket.recv())["payload"]["config"]


def accept(socket, **fields):
    """Opens the call, and grants the extensions that it asks for."""
    send(socket, "session.queue_done")
    send(socket, "session.created", extensions=json.loads(socket.recv())["payload"].get("extensions"), **fields)


def frame(kind, reply, body, seq=0):
    return struct.pack("<BBHI", kind, 0, reply, seq) + body


@contextmanager
def peer(script, status=200, body=READY):
    """Yields its URL. `script` is run with each call's socket, and `/readyz` answers `status` and `body`."""

    def route(socket, request):
        return socket.respond(status, body) if request.path.endswith("/readyz") else None

    def handle(socket):
        with suppress(ConnectionClosed):
            script(socket)

    with serve(handle, "127.0.0.1", 0, process_request=route) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        finally:
            server.shutdown()
            thread.join()
