"""Child processes in a client's own environment, none of which outlives its parent or leaves a file."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import rl_client
import rl_shared
from benchmarks.peers import terms
from benchmarks.peers.environments import ROOT

_PR_SET_PDEATHSIG = 1
_VARIABLES = {
    # These stop Ray from starting a cluster, from reporting usage, and from looking for a public address.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "ORT_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": str(terms.THREADS),
    "PYTHONPATH": os.pathsep.join(str(Path(each.__file__).parents[1]) for each in (rl_client, rl_shared)),
}


class Children(contextlib.ExitStack):
    def __init__(self, environment: Path) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rl-peers-")))
        self._python = environment / "bin/python"
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, module: str, *arguments: object) -> subprocess.Popen[bytes]:
        # RLlib's logs and rl-client's cache go under HOME.
        own = {"PATH": os.defpath, "HOME": str(self.folder), "TMPDIR": str(self.folder)}
        with (self.folder / f"{module}.log").open("wb") as log:
            child = self._children[module] = subprocess.Popen(
                [self._python, "-m", f"benchmarks.peers.{module}", *map(str, arguments)],
                cwd=ROOT,
                env=_VARIABLES | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        self.callback(child.wait)
        self.callback(child.kill)
        return child

    def check(self) -> None:
        for module, child in self._children.items():
            if child.poll():
                log = (self.folder / f"{module}.log").read_text(errors="replace")[-4000:]
                raise RuntimeError(f"{module} stopped with status {child.returncode}:\n{log}")
