"""The `rl-server` command. It is installed with the thin client too, so it first looks for its own extra."""

import sys

from rl_server.cli import signals

_NEEDED = (
    "cryptography",
    "fastapi",
    "onnx",
    "onnxscript",
    "openskill",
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
    # Every other import comes after this, so that Ctrl+C cannot raise in one.
    signals.exit_at_once()
    from importlib.util import find_spec

    from rl_server import builds

    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        if problem := builds.python_problem():
            sys.exit(f"{problem}. Install the server in one of those. The client works in this one too")
        sys.exit(
            f"rl-server needs the 'server' extra (missing: {', '.join(missing)}). Install it with\n"
            '  pip install ".[server]"                        in a checkout, or\n'
            '  pip install "rl-client[server] @ git+URL"      from the repository'
        )
    from rl_server.cli import commands

    commands.main()


if __name__ == "__main__":
    main()
