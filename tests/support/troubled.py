"""A game for workers. Its target says how it goes wrong, and it writes down all that happens to it."""

import ctypes
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from gymnasium.spaces import Box, Discrete

STEPS = 5
_HOLD = """
import filelock, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
with filelock.FileLock(sys.argv[1]):
    print()
    time.sleep(600)
"""


def call_log(folder, target):
    path = Path(folder) / f"{target}.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def calls(folder, target, name):
    return [entry for entry in call_log(folder, target) if entry["call"] == name]


def is_running(folder, name):
    """Each process holds a lock for as long as it lives."""
    try:
        with FileLock(Path(folder) / f"{name}.lock", timeout=0):
            return False
    except Timeout:
        return True


class Unpicklable(dict):
    def __reduce_ex__(self, protocol):
        raise AssertionError("an object of the game's was pickled")


class Troubled:
    """It fails once, on the third step of its first life. tests/data/troubled.onnx is a policy for it."""

    __reduce_ex__ = Unpicklable.__reduce_ex__

    def __init__(self, target="steady"):
        self.observation_space = Box(-10, 10, (5 if target == "other" else 4,))
        self.action_space = Discrete(3)
        self._target, self._first_life = target, not call_log(".", target)
        self._alive = FileLock(f"{os.getpid()}.lock")
        self._alive.acquire()
        if str(target).startswith("launches"):
            command = [sys.executable, "-u", "-c", _HOLD, f"{os.getpid()}-program.lock"]
            self._program = subprocess.Popen(command, stdout=subprocess.PIPE)
            self._program.stdout.readline()
        self._note("make", repr(target))
        if target == "missing":
            raise OSError("no such program")

    def reset(self, *, seed=None, options=None):
        self._note("reset", seed)
        self._steps = 0
        return [0.0] * self.observation_space.shape[0], Unpicklable()

    def step(self, action):
        self._note("step")
        self._steps += 1
        value = self._go_wrong() if self._first_life and self._steps == 3 else None
        info = Unpicklable(metrics=Unpicklable(score=np.float32(7)), handle=self)
        return np.full(4, value or 0.0), 1, self._steps == STEPS, False, info

    def close(self):
        self._note("close")

    def _go_wrong(self):
        match self._target:
            case "raises":
                raise RuntimeError("the program said no")
            case "exits":
                sys.exit(0)
            case "dies":
                os._exit(3)
            case "launches and hangs":
                # With the GIL held, so that no thread of the worker can help.
                windows = sys.platform == "win32"
                ctypes.PyDLL("kernel32").Sleep(600_000) if windows else ctypes.PyDLL(None).sleep(600)
            case "gives nan":
                return np.nan
            case "prints":
                print("ゲーム", flush=True)
        return None

    def _note(self, call, value=None):
        entry = {"call": call, "value": value, "pid": os.getpid(), "thread": threading.get_ident()}
        entry["has_console"] = sys.stdout is not None
        with Path(f"{self._target}.jsonl").open("a") as file:
            file.write(json.dumps(entry) + "\n")
