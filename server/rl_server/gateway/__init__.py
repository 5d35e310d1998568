"""The server's one port: the listening socket, TLS, tokens and upload caps, with `ws/` and `http/` on top.

Thread: the event loop. Slow work is handed to other threads.
May import: `runs`, `storage`, `stream`, `config`, `status`, `logs`.
Only this folder imports FastAPI and uvicorn.
"""
