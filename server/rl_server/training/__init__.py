"""Trains a policy and encodes each new version. `trainer.py` joins the folders below.

    parallel/   shares an update between several learner processes, on Ray
    encoder/    turns the new weights into a small delta
    algo/       one PPO or APPO update, one round of replay, and the losses added to them
    forking/    carries one policy's weights over to a fork with other spaces
    rllib/      the adapter to RLlib's learners
    model/      the actor and the critics

`footprint.py` refuses a batch that cannot fit in memory.

Thread: the training thread. `interface.py` is all that the event loop sees of this folder.
May import: `storage`, `stream`, `config` and the modules below them.
Only this folder imports torch and Ray.
"""

import os

# Ray reads these once, as it is imported. They stop it from starting a cluster by itself, from reporting
# usage, and from swapping a loopback address for the machine's public one.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# The export is checked with onnxruntime, whose wheels send telemetry unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# On a GPU, torch swaps a few of its kernels for Triton's, which need a C compiler and Python's headers at
# their first use. Many servers have neither. torch reads this once, as it is imported.
NATIVE_JIT_SWITCH = "TORCH_DISABLE_NATIVE_JIT"
os.environ.setdefault(NATIVE_JIT_SWITCH, "1")
