"""The admin's side of the port: the JSON API, Prometheus metrics and the dashboard (in `static/`).

Thread: the event loop.
May import: the gateway's shared modules, and what the gateway may. Not `ws`.
"""
