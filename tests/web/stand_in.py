"""A stand-in server, for what a real one cannot be made to say on cue."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
from playwright.sync_api import Page

from tests.web.browsing import expect_state, press, wait_until

ROOT = Path(__file__).parents[2]


@contextmanager
def page_files() -> Iterator[str]:
    """Under a path prefix, as behind a proxy, so that an absolute URL in the page would fail."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 64  # the page asks for many modules at once

    with Server(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=ROOT)) as files:
        Thread(target=files.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{files.server_port}/web/"
        finally:
            files.shutdown()


class StandIn:
    def __init__(self, page: Page, url: str):
        self.page = page
        self.url = url
        self.ready_status = 200
        self.greeting = {"type": "session.queue_done"}
        self.engine = {"name": "stand-in", "speech": True, "scripted": False}
        self.created = {"extensions": {"audio": {"input": "pcm16", "output": "pcm16"}, "playback": True, "pause": True}}
        self.socket = None
        self.received = []
        self.voices, self.agents = [], []
        page.route("**/web/readyz", lambda route: route.fulfill(status=self.ready_status, json={"engine": self.engine}))
        page.route("**/web/v1/voices", lambda route: route.fulfill(json={"data": [{"id": id} for id in self.voices]}))
        page.route("**/web/v1/agents", lambda route: route.fulfill(json={"data": [{"id": id} for id in self.agents]}))
        page.route_web_socket("**/web/v1/realtime*", self._accept)

    def _accept(self, socket):
        self.socket = socket
        socket.on_message(self._receive)
        self.send(**self.greeting)

    def _receive(self, message):
        event = {"type": "frame"} if isinstance(message, bytes) else json.loads(message)
        self.received.append(event)
        if event["type"] == "session.init":
            self.send(type="session.created", engine=self.engine, **self.created)

    def send(self, **event):
        self.socket.send(json.dumps(event))

    def delta(self, kind, **fields):
        self.send(type="response.output.delta", kind=kind, **fields)

    def speak(self, samples, reply=1):
        self.socket.send(struct.pack("<BBHI", 1, 0, reply, 0) + np.rint(samples * 32767).astype("<i2").tobytes())

    def events(self, kind):
        return [event for event in self.received if event["type"] == kind]

    def latest(self, kind):
        wait_until(self.page, lambda: self.events(kind))
        return self.events(kind)[-1]

    def in_another_tab(self):
        other = StandIn(self.page.context.new_page(), self.url)
        other.engine = self.engine
        other.page.goto(self.url)
        return other

    def answer(self, text, reply=1):
        self.delta("text", reply=reply, text=text)
        self.delta("listen", reply=reply, text="")

    def dial(self):
        self.page.goto(self.url)
        press(self.page, "Start call")

    def start_call(self):
        self.dial()
        expect_state(self.page, "Listening")
