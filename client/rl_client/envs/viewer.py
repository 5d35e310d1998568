"""Shows a game while it is played, for `--render`, or records it, for `--video`."""

import importlib
import inspect
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from rl_client.envs import wrappers
from rl_shared.errors import InputError
from rl_shared.packing import Array

_DEFAULT_FPS = 30


class Viewer:
    """Does nothing, for a game that nobody watches. The thread that made the game owns a viewer."""

    def show(self) -> None:
        """Call it after each reset and each step."""

    def end_episode(self) -> None:
        pass

    def close(self) -> None:
        self.end_episode()


class Window(Viewer):
    """Makes a game draw itself. One whose `render_mode` is "human" does so without being asked."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def show(self) -> None:
        if getattr(self._env, "render_mode", None) == "human":
            return
        if isinstance(drawn := _render(self._env, "human"), str):
            print(drawn)
        elif isinstance(drawn, np.ndarray):
            raise InputError('the game draws no window. Make it with render_mode="human", or use --video')


class VideoRecorder(Viewer):
    """Writes each episode to an MP4 file as it is played. The numbers go on from those in the folder."""

    def __init__(self, env: Any, folder: str, fps: float | None) -> None:
        try:
            self._ffmpeg = importlib.import_module("imageio_ffmpeg")
        except ImportError:
            raise InputError("--video needs one more package. Run: pip install imageio-ffmpeg") from None
        self._env, self._folder = env, Path(folder).expanduser().absolute()
        self._fps = fps or getattr(env, "metadata", {}).get("render_fps") or _DEFAULT_FPS
        self._first: Array | None = None
        """An episode's first frame. Its file is begun at the second, so a last reset leaves none."""
        self._writer: Generator[None, Any, None] | None = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            numbers = (re.fullmatch(r"episode-(\d+)\.mp4", each.name) for each in self._folder.iterdir())
            self._number = max((int(match[1]) for match in numbers if match), default=0)
        except OSError as error:
            raise InputError(f"cannot write videos to {folder}: {error.strerror}") from error

    def show(self) -> None:
        frame = self._frame()
        if self._first is None:
            self._first = frame
            return
        if frame.shape != self._first.shape:
            raise InputError(f"the game's frames have changed from {self._first.shape} to {frame.shape}")
        try:
            self._writer = self._writer or self._begin_file(self._first)
            self._writer.send(frame)
        except OSError as error:
            raise InputError(f"cannot write videos to {self._folder}: {error!s:.200}") from error

    def end_episode(self) -> None:
        writer, self._writer, self._first = self._writer, None, None
        if writer is not None:
            writer.close()

    def _frame(self) -> Array:
        frame = _render(self._env, "rgb_array")
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
            raise InputError(
                '--video needs a game whose render() returns a frame, as with render_mode="rgb_array"'
            )
        height, width, _ = frame.shape  # The codec needs even sides.
        return np.pad(
            frame[..., :3].astype(np.uint8, order="C"), ((0, height % 2), (0, width % 2), (0, 0)), "edge"
        )

    def _begin_file(self, first: Array) -> Generator[None, Any, None]:
        self._number += 1
        path, (height, width, _) = self._folder / f"episode-{self._number:06}.mp4", first.shape
        path.touch()  # This fails with a clearer message than ffmpeg's.
        writer: Generator[None, Any, None] = self._ffmpeg.write_frames(
            str(path), (width, height), fps=self._fps, macro_block_size=2, ffmpeg_log_level="error"
        )
        next(writer)
        writer.send(first)
        return writer


def _render(env: Any, mode: str) -> object:
    """Returns what the game draws. Of a vector environment, that is its first environment's."""
    if not callable(render := getattr(env, "render", None)):
        raise InputError("the game has no render method")
    # Up to gym 0.25, the mode was an argument of each call.
    takes_mode = "mode" in inspect.signature(getattr(wrappers.layers(env)[-1], "render", render)).parameters
    try:
        drawn = render(mode=mode) if takes_mode else render()
    except NotImplementedError:
        raise InputError("the game has no render method") from None
    return drawn[0] if hasattr(env, "num_envs") and isinstance(drawn, tuple | list) else drawn
