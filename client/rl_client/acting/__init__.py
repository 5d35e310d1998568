"""From observation to action: checks the game's input, runs the ONNX model and samples from its output.

Thread: the game's. Nothing here waits for a socket, a file or a lock.
May import: `rl_shared`.
"""
