"""Writes TensorBoard's event files.

`SummaryWriter` is not used, because its background thread stops silently when the disk is full.
"""

import contextlib
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from rl_server.storage.curves import Point
from rl_server.storage.data_folder import StorageError


class TensorBoardWriter:
    """Writes one event file for each start of the server, and a new one after a failed write.

    Disk threads call `add`, one at a time. The event loop calls `close` after the last of them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def add(self, point: Point) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in point.figures.items()]
        try:
            if self._writer is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._writer = RecordWriter(str(self._folder / f"events.out.tfevents.{time.time():.6f}"))
                self._write(file_version="brain.Event:2")
                # A START event makes TensorBoard discard later steps, which were lost in a crash.
                self._write(step=point.steps, session_log=SessionLog(status=SessionLog.START))
            self._write(step=point.steps, summary=Summary(value=values))
            self._writer.flush()
        except OSError as error:
            self.close()
            raise StorageError(f"cannot write to {self._folder}: {error.strerror}") from error

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(OSError):
                writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
