"""A virtual environment for each client, made on first use. The peers need different releases of Ray."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_INSTALLERS = {"pip", "setuptools", "pkg_resources"}
TORCH = "torch==2.13.0"
# torch goes alone and first, so that pip takes a CPU build where it is offered one.
PEERS = {
    "rllink": [[TORCH], ["ray[rllib]==2.61.0", "msgpack-numpy==0.4.8"]],
    "classic": [[TORCH], ["ray[rllib]==2.38.0"]],
}


def prepare(client: str) -> Path:
    """rl-client's holds only what it depends on: its code comes from this checkout, so it is never stale."""
    installs = PEERS.get(client) or [
        [r for r in importlib.metadata.requires("rl-client") if "extra" not in r]
    ]
    folder = ROOT / ".venv" / "peers" / client
    stamp, pins = folder / "pins", " ".join(pin for packages in installs for pin in packages)
    if not stamp.exists() or stamp.read_text() != pins:
        print(f"Installing {pins} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for packages in installs:
            subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *packages], check=True)
        stamp.write_text(pins)  # Last, so that an interrupted install is done again.
    return folder


def size_bytes(folder: Path) -> int:
    """Without the installers that every new environment holds."""
    files = (path for path in (folder / "lib").rglob("*") if path.is_file())
    return sum(
        path.lstat().st_size for path in files if _INSTALLERS.isdisjoint(path.relative_to(folder).parts[:4])
    )
