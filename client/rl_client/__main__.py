"""Runs the `rl-client` command for `python -m rl_client`."""

from rl_client.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
