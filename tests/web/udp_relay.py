"""A UDP relay on loopback between the page and its call's port, as a network that a test can take away."""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from playwright.sync_api import Page, Route

_CANDIDATE = re.compile(r"(?<=127\.0\.0\.1 )\d+(?= typ host)")


class UdpRelay:
    def __init__(self, udp: socket.socket):
        self.up = True
        self.dropped = 0  # packets
        self._udp, self._server, self._browser = udp, None, None

    def rewrite_answer(self, route: Route) -> None:
        response = route.fetch()
        self._server, self._browser = ("127.0.0.1", int(_CANDIDATE.search(response.text())[0])), None
        route.fulfill(response=response, body=_CANDIDATE.sub(str(self._udp.getsockname()[1]), response.text()))

    def run(self) -> None:
        """Until an empty packet comes. Only the first of the browser's addresses gets through."""
        while True:
            data, source = self._udp.recvfrom(2**16)
            if not data:
                return
            self._browser = self._browser or (None if source == self._server else source)
            if not self.up:
                self.dropped += 1
            elif self._browser and source in (self._server, self._browser):
                self._udp.sendto(data, self._browser if source == self._server else self._server)


@contextmanager
def relayed(page: Page) -> Iterator[UdpRelay]:
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        relay = UdpRelay(udp)
        page.route("**/v1/realtime/calls?*", relay.rewrite_answer)
        (thread := Thread(target=relay.run, daemon=True)).start()
        try:
            yield relay
        finally:
            udp.sendto(b"", udp.getsockname())
            thread.join()
