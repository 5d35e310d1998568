"""A TCP proxy on loopback that counts what crosses it, and can slow, stall or cut the link."""

import bisect
import contextlib
import itertools
import math
import socket
import threading
import time

SEGMENT, HEADERS = 1448, 52


class Proxy:
    def __init__(self, target_port, down_bps=None, up_bps=None):
        self.down_bps = down_bps  # Shared by all connections, as a server's uplink is. It may be changed.
        self.up_bps = up_bps
        self._wire = threading.Lock()
        self._free_at = {"down_bps": 0.0, "up_bps": 0.0}
        self.up, self.down = [], []  # (time, bytes), towards the server and from it
        self.connections = 0
        self._target_port = target_port
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self):
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        _shut(*sockets)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self.resume()

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            self.connections += 1
            threading.Thread(target=self._join, args=(client,), daemon=True).start()

    def _join(self, client):
        with contextlib.suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", self._target_port))
            self._sockets += [client, server]
            back = threading.Thread(target=self._pump, args=(server, client, self.down), daemon=True)
            back.start()
            self._pump(client, server, self.up)
            back.join()

    def _pump(self, source, sink, log):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            rate = "down_bps" if log is self.down else "up_bps"
            while data := source.recv(SEGMENT if getattr(self, rate) else 65536):
                self._flowing.wait()
                if bps := getattr(self, rate):
                    self._queue_for(rate, 8 * (len(data) + HEADERS * math.ceil(len(data) / SEGMENT)) / bps)
                log.append((time.monotonic(), len(data)))
                sink.sendall(data)
        _shut(source, sink)

    def _queue_for(self, rate, seconds):
        with self._wire:
            self._free_at[rate] = done = max(self._free_at[rate], time.monotonic()) + seconds
        time.sleep(max(0, done - time.monotonic()))


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def total(log):
    return sum(size for _, size in log)


def busiest(log, window_s=10.0):
    """The highest rate in bit/s over any window."""
    times, sizes = zip(*sorted(log), strict=True)
    sums = [0, *itertools.accumulate(sizes)]
    most = max(sums[bisect.bisect_right(times, t + window_s)] - sums[i] for i, t in enumerate(times))
    return 8 * most / window_s
