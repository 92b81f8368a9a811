"""A loopback proxy in front of a test's own database, for breaking the network to it."""

import contextlib
import socket
import threading

from psycopg.conninfo import conninfo_to_dict


class Proxy:
    """`url` is the given URL by way of the proxy. Use it with `with`."""

    def __init__(self, url):
        target = conninfo_to_dict(url.partition("?")[0])
        self._target = (target["host"], int(target["port"]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(
            f"{target['host']}:{target['port']}", f"127.0.0.1:{self._listener.getsockname()[1]}"
        )
        self.connections = 0
        self.answers = bytearray()
        """All that the server has sent."""
        self.requests = 0
        """How many times a client has written."""
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self.reset()
        self.resume()
        for each in (self._listener, *self._sockets):
            each.close()

    def hold(self):
        """Pass nothing on, not even a hang-up, as a pulled cable would."""
        self._flowing.clear()

    def resume(self):
        """Deliver all that was held, late."""
        self._flowing.set()

    def reset(self):
        """Hang up on both ends of every connection."""
        for each in list(self._sockets):
            _hang_up(each)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                self.connections += 1
                self._sockets += (client, server)
                for source, sink in ((client, server), (server, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = (source, sink, source is client)
                    threading.Thread(target=self._pump, args=arguments, daemon=True).start()

    def _pump(self, source, sink, from_client):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if from_client:
                    self.requests += 1
                else:
                    self.answers += data
                self._flowing.wait()
                sink.sendall(data)
        self._flowing.wait()
        _hang_up(sink, socket.SHUT_WR)


def _hang_up(end, how=socket.SHUT_RDWR):
    with contextlib.suppress(OSError):
        end.shutdown(how)
