"""What client and server must agree on, bit for bit. Nothing here uses a socket, a thread, a file or a clock.

    protocol/   the messages, their encoding, join links and bandwidth caps
    rollouts/   recorded steps, and their encoding for upload
    weights/    the actor's weights as clients hold them, and the deltas that change them
    spaces/     observation and action spaces, and their layout as flat arrays

Each folder may import those below it and the modules beside this file, but `protocol` and `rollouts` not each
other. Nothing here imports `rl_client` or `rl_server`.
"""
