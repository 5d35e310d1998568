"""The bridge's port. It is on loopback, so only programs on this machine can reach it."""

import contextlib
import logging
import select
import socket
import threading
from collections.abc import Callable
from io import BufferedIOBase

from rl_shared.errors import Error

_log = logging.getLogger(__name__)

HOST = "127.0.0.1"
MAX_GAMES = 256
_LEAVE_S = 1.0

Serve = Callable[[BufferedIOBase, BufferedIOBase], None]
"""Talks to one game until it leaves, given what comes from it and what goes to it."""


class Listener:
    """Gives each game that connects a thread. The main thread owns it."""

    def __init__(self, port: int, serve: Serve) -> None:
        try:
            self._socket = socket.create_server((HOST, port))
        except OSError as error:
            raise Error(
                f"cannot listen on port {port}; is another bridge or trainer on it? {error}"
            ) from None
        self.port: int = self._socket.getsockname()[1]
        self._serve = serve
        self._games: dict[socket.socket, threading.Thread] = {}

    @property
    def games(self) -> int:
        """How many are connected."""
        self._games = {game: thread for game, thread in self._games.items() if thread.is_alive()}
        return len(self._games)

    def accept(self, timeout_s: float) -> None:
        """Waits that long for a game to connect."""
        if not select.select([self._socket], [], [], timeout_s)[0]:
            return
        with contextlib.suppress(ConnectionError):
            game, _ = self._socket.accept()
            if self.games >= MAX_GAMES:
                _log.warning("A game was turned away, since %d are connected.", MAX_GAMES)
                game.close()
                return
            # A game's thread may be waiting for a policy, which must not keep the program from ending.
            self._games[game] = threading.Thread(target=self._talk, args=(game,), name="game", daemon=True)
            self._games[game].start()

    def close(self) -> None:
        """Gives the games' threads a moment to say goodbye, and then cuts their connections."""
        self._socket.close()
        self._wait_for_threads()
        for game in self._games:
            with contextlib.suppress(OSError):
                game.shutdown(socket.SHUT_RD)
        self._wait_for_threads()

    def _wait_for_threads(self) -> None:
        for thread in self._games.values():
            thread.join(_LEAVE_S / len(self._games))

    def _talk(self, game: socket.socket) -> None:
        with contextlib.suppress(OSError), game, game.makefile("rb") as incoming, game.makefile("wb") as out:
            game.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                self._serve(incoming, out)
            except Error as error:
                _log.error("A game was disconnected: %s", error)
