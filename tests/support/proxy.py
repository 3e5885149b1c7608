"""A TCP proxy on loopback that makes the tests' MinIO slow or unreliable, and counts the requests to it.

`stores.Bucket(Proxy(minio))` is a bucket behind it.
"""

import collections
import contextlib
import re
import socket
import threading
import time

_BLOCK_BYTES = 2**17
# Clients wait for each answer, so a request begins where a read does.
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")


class Proxy:
    def __init__(self, server, bytes_per_second=None, bytes_per_second_in_all=None):
        self.server = server
        self.bytes_per_second = bytes_per_second  # of each connection, in each direction
        self._limit_of_all = _Limit(bytes_per_second_in_all)
        self.requests = collections.Counter()  # by method
        self.bytes_carried = 0
        self.dropped = 0  # connections
        self._drops_at = []  # values of `bytes_carried`
        self._lock, self._sockets, self._port = threading.Lock(), set(), 0
        self.start()

    def start(self):
        self._listener = socket.create_server(("127.0.0.1", self._port), backlog=1024)
        self._port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()

    def close(self):
        _shut_down(self._listener, *self._sockets.copy())
        self._listener.close()

    def drop_after(self, *counts):
        """For each count, drops the connection that carries the byte which is that many from now."""
        with self._lock:
            self._drops_at = sorted(self.bytes_carried + count for count in counts)

    def _accept(self, listener):
        with contextlib.suppress(OSError):  # it has been closed
            while True:
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        host, _, port = self.server.address.partition(":")
        with contextlib.suppress(OSError), client, socket.create_connection((host, int(port))) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(client)
            answers = threading.Thread(target=self._forward, args=[server, client], daemon=True)
            answers.start()
            self._forward(client, server)
            answers.join()
        self._sockets.discard(client)

    def _forward(self, source, target):
        limit = _Limit(self.bytes_per_second)
        with contextlib.suppress(OSError):
            while (block := source.recv(_BLOCK_BYTES)) and self._admits(block):
                limit.wait_for(block)
                self._limit_of_all.wait_for(block)
                target.sendall(block)
        _shut_down(source, target)

    def _admits(self, block):
        """Counts the block, and returns False if its connection is to be dropped."""
        with self._lock:
            if request := _REQUEST.match(block):
                self.requests[request[1].decode()] += 1
            self.bytes_carried += len(block)
            if self._drops_at and self.bytes_carried >= self._drops_at[0]:
                del self._drops_at[0]
                self.dropped += 1
                return False
            return True


class _Limit:
    def __init__(self, bytes_per_second):
        self.bytes_per_second, self._due, self._lock = bytes_per_second, 0.0, threading.Lock()

    def wait_for(self, block):
        if self.bytes_per_second is None:
            return
        with self._lock:
            # A late wake-up is made up for, but idle time saves up no more than one block.
            earliest = time.monotonic() - _BLOCK_BYTES / self.bytes_per_second
            due = self._due = max(self._due, earliest) + len(block) / self.bytes_per_second
        time.sleep(max(due - time.monotonic(), 0))


def _shut_down(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
