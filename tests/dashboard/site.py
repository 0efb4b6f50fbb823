"""A deployment as teams run it: two replicas on one Redis, behind a proxy that can move between them."""

import socket
import threading
from contextlib import contextmanager, suppress

from tests.processes import PATIENT, RedisServer, Server

BODY_LIMIT = 200_000


@contextmanager
def running_site(folder, redis_program):
    with RedisServer(folder, redis_program) as redis:
        settings = PATIENT | {"redis_url": redis.url, "max_body_bytes": BODY_LIMIT}
        with (
            Server(folder, **settings) as first,
            Server(folder, no_worker=True, **settings) as second,
            Proxy(first.port) as proxy,
        ):
            yield Site(proxy, [first, second])


class Site:
    """`url` is the proxy's. `http` goes straight to the replica that the proxy is not using."""

    def __init__(self, proxy, replicas):
        self.url, self._proxy = proxy.url, proxy
        self.serving, self._spare = replicas

    @property
    def http(self):
        return self._spare.http

    def move(self):
        self.serving, self._spare = self._spare, self.serving
        self._proxy.move_to(self.serving.port)


class Proxy:
    def __init__(self, port):
        self._target, self._open = port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _cut([self._listener, *self._open])

    def move_to(self, port):
        """Later connections go to `port`, and those that are open break."""
        self._target, broken, self._open = port, self._open, []
        _cut(broken)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    client.close()
                    continue
                self._open += [client, server]
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=_relay, args=ends, daemon=True).start()


def _relay(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _cut([source, sink])


def _cut(sockets):
    for one in sockets:
        with suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)
        one.close()
