"""A reverse proxy on loopback that serves another port under /rl, in the ways that nginx and Caddy do."""

import asyncio
import contextlib
import threading

RECIPES = {
    # The prefix, what takes its place, and the answer to /rl if that does not match.
    "nginx, location /rl/": ("/rl/", "/", "301 Moved Permanently\r\nLocation: http://127.0.0.1:{port}/rl/"),
    "nginx, location /rl": ("/rl", "/", None),
    "Caddy, handle_path /rl/*": ("/rl/", "/", "200 OK"),
    "Caddy, handle_path /rl*": ("/rl", "", None),
}


class PathProxy:
    def __init__(self, target_port, recipe, tls=None):
        self._target_port, self._tls = target_port, tls
        self._prefix, self._replacement, self._unmatched = RECIPES[recipe]
        self._listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True)
        self._thread.start()
        self._listening.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._answer, "127.0.0.1", 0, ssl=self._tls)
        self.port = listener.sockets[0].getsockname()[1]
        self._listening.set()
        await self._closing.wait()
        listener.close()

    async def _answer(self, reader, writer):
        """Takes one request on each connection."""
        ends = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*ends):
            method, path, rest = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split(" ", 2)
            if not path.startswith(self._prefix):
                _reply(writer, self._unmatched.format(port=self.port) if path == "/rl" else "404 Not Found")
                return
            try:
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target_port)
            except OSError:
                _reply(writer, "502 Bad Gateway")
                return
            path = self._replacement + path.removeprefix(self._prefix) or "/"
            rest = rest.replace("Connection: keep-alive", "Connection: close")
            to_server.write(f"{method} {path} {rest}".encode("latin-1"))
            await asyncio.gather(_pump(reader, to_server), _pump(from_server, writer))


def _reply(writer, status):
    writer.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())


async def _pump(source, sink):
    with contextlib.closing(sink), contextlib.suppress(OSError):
        while data := await source.read(65536):
            sink.write(data)
            await sink.drain()
