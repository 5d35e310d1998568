"""Talks to the server: receives weights, uploads steps, reconnects, and keeps the weights cached on disk.

Thread: the network thread, which `network_thread.py` starts. `session.py`, `weight_receiver.py`,
`uploader.py` and the `upload_*.py` modules are the protocol's state machine, and do no I/O.
May import: `acting`, `buffer`, `rl_shared`.
"""
