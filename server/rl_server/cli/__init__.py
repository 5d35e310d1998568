"""The `rl-server` command: `serve`, `doctor`, `demo` and the commands that read the data folder.

Thread: the main thread, which becomes the event loop once `serve` runs.
May import: anything in `rl_server` and `rl_shared`.
"""
