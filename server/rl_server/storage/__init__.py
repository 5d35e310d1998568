"""The data folder: checkpoints, the journal, demonstrations, exports and tokens. docs/storage.md lists them.

Threads: every call blocks, so while the server runs the event loop hands them to a worker thread. The one
exception is the small file of players' tokens, which the loop reads itself.
May import: `stream`, `config`.
"""
