"""The games' WebSocket protocol.

`connection.py` does the I/O. `session.py` is the state machine that it drives, with `weight_sender.py` for
the weights that go out and `upload_receiver.py` for the steps that come in. Those three do no I/O.
Thread: the event loop.
May import: the gateway's shared modules, and what the gateway may. Not `http`.
"""
