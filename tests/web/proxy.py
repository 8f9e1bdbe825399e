"""A TCP proxy on loopback, as a network that a test can take away."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Lock, Thread
from urllib.parse import urlsplit


class Proxy(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target_url: str):
        super().__init__(("127.0.0.1", 0), _Relay)
        target = urlsplit(target_url)
        self.target = ("127.0.0.1", target.port)
        self.url = f"{target.scheme}://127.0.0.1:{self.server_address[1]}"
        self._up = True
        self._clients = []
        self._lock = Lock()

    def verify_request(self, request, client_address):
        with self._lock:
            self._clients.append(request)
            return self._up

    def cut(self):
        """Breaks every connection, and refuses new ones until `mend`."""
        with self._lock:
            self._up = False
            while self._clients:
                _hang_up(self._clients.pop())

    def mend(self):
        self._up = True


class _Relay(BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as upstream:
            back = Thread(target=_copy, args=(upstream, self.request), daemon=True)
            back.start()
            _copy(self.request, upstream)
            back.join()


def _copy(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy_to(url: str) -> Iterator[Proxy]:
    with Proxy(url) as proxy:
        Thread(target=proxy.serve_forever, args=(0.05,)).start()
        try:
            yield proxy
        finally:
            proxy.cut()
            proxy.shutdown()
