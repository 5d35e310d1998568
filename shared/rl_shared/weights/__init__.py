"""The replica (the actor's weights as clients hold them), the edits that change it, and their encoding.

The server chooses the edits, in `rl_server.training.encoder`.
May import: `spaces`.
"""
