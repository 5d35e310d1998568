"""The wire protocol: messages, their encoding, keepalives, join links and bandwidth caps.

A new message or field is declared in `messages.py` and described in docs/protocol.md.
May import: `weights`, `spaces`.
"""
