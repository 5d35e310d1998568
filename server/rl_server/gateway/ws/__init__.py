"""The games' WebSocket protocol.

    connection.py       does the socket's I/O, and drives the session
    session.py          is the state machine, and decides what is sent next
    weight_sender.py    picks the weights that go out, when the `LinkMeter` has room for them
    upload_receiver.py  counts the steps that come in, and grants more
    upload_job.py       decodes an upload, and stores it if it is a demonstration

Thread: the event loop, except that an upload job runs on a worker thread.
May import: the gateway's shared modules, and what the gateway may. Not `http`.
"""
