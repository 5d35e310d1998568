"""The server, which needs the `server` extra. docs/architecture.md follows a step and a delta through it.

    cli/        the `rl-server` command                                 main thread
    app.py      builds the parts below and connects them                main thread
    gateway/    the port: WebSocket for games, HTTP for the admin       event loop
    runs/       each policy's state, and the loop that drives training  event loop
    training/   the model, PPO and APPO, and the delta encoder          training thread
    storage/    the data folder                                         disk threads
    stream/     the recent deltas and keyframes, and their byte budget  event loop
    config/     the settings                                            read-only after the start
    status.py   the typed status that the API, the terminal and the metrics show
    logs.py     the log's format
    builds.py   which Pythons and which builds of torch fit
    reaper.py   ends child processes, even after a kill -9 of their parent

Each may import only what is listed below it.
"""
