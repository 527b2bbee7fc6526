"""A loopback TCP proxy that can go silent, as a network does when it fails."""

import contextlib
import socket
import threading


class Proxy:
    """While it is cut, connections stay open and nothing passes."""

    def __init__(self, port):
        self.cut_at = None  # bytes from a client that cut it, once they have passed
        self._target = "127.0.0.1", port
        self._server = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._server]
        self._silenced = set()
        self._whole = threading.Event()
        self._whole.set()
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def is_cut(self):
        return not self._whole.is_set()

    def cut(self):
        self._whole.clear()

    def mend(self):
        """What was held back arrives late."""
        self.cut_at = None
        self._whole.set()

    def forget_connections(self):
        """Those that are open go silent for good, as when a firewall drops them. New ones work."""
        self._silenced.update(self._sockets)

    def close(self):
        self.mend()
        for end in self._sockets:
            _hang_up(end)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._server.accept()
                server = socket.create_connection(self._target)
                self._sockets += client, server
                for ends in (client, server, True), (server, client, False):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, from_client):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                self._whole.wait()
                if from_client and self.cut_at and self.cut_at in data:
                    self.cut()
                if source not in self._silenced:
                    sink.sendall(data)
        self._whole.wait()
        if source not in self._silenced:
            _hang_up(sink)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
