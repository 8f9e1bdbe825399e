"""The program of a front end that has a process of its own."""

import logging
import socket

from duplex_server.coordinator.coordinator import RemoteCoordinator
from duplex_server.frontend.front_end import FrontEnd, FrontEndConfig
from duplex_server.ipc.channel import SocketChannel
from duplex_server.ipc.process import run_child
from duplex_server.ipc.rpc import Peer
from duplex_server.telemetry import logs


class _Loader:
    def __init__(self, sockets: SocketChannel) -> None:
        self.peer, self._sockets = Peer(self), sockets

    async def load(self, config: FrontEndConfig, number: int, count: int) -> None:
        logs.choose(config.options)
        front_end = FrontEnd(config, RemoteCoordinator(self.peer), self._route_socket, number, count)
        logging.disable(logging.INFO)  # the main process has logged the same start
        await front_end.start()
        logging.disable(logging.NOTSET)
        self._sockets.listen(front_end.on_socket)
        self.peer.served = front_end

    def _route_socket(self, passed: socket.socket, call_id: str) -> None:
        with passed:
            self._sockets.send(passed, call_id)


async def _serve(end: socket.socket, sockets: SocketChannel) -> None:
    channel = _Loader(sockets).peer.channel
    await channel.connect(end)
    await channel.lost.wait()


if __name__ == "__main__":
    run_child(_serve)
