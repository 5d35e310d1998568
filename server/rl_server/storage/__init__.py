"""The data folder: checkpoints, the journal, demonstrations, exports and tokens. docs/storage.md lists them.

Threads: every call blocks, so while the server runs the event loop hands them to a worker thread.
May import: `stream`, `config`.
"""
