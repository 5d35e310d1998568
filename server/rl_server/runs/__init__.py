"""A run is one policy in training, with its weight stream, intake of steps, statistics and health.

`run.py` lists that state and who writes each part. `training_loop.py` drives it.
Thread: the event loop, so nothing here is locked. Training and disk writes are handed to other threads.
May import: `storage`, `stream`, `config`, `status`, `logs`, and of `training` only `interface.py`.
"""
