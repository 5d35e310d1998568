"""The `rl-server` command. It is installed with the thin client too, so it first looks for its own extra."""

import sys
from importlib.util import find_spec

_NEEDED = (
    "cryptography",
    "fastapi",
    "onnx",
    "onnxscript",
    "prometheus_client",
    "psutil",
    "pydantic",
    "ray",
    "rich",
    "tensorboardX",
    "tomli",
    "torch",
    "typer",
    "uvicorn",
)


def main() -> None:
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        sys.exit(
            f"rl-server needs the 'server' extra (missing: {', '.join(missing)}). Install it with\n"
            '  pip install ".[server]"                        in a checkout, or\n'
            '  pip install "rl-client[server] @ git+URL"      from the repository'
        )
    try:
        from rl_server.cli import commands

        commands.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
