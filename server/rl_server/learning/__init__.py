"""The model and RLlib's learners. Their API is alpha, so no other package touches it."""

import os

# Ray reads these once, as it is imported. They stop it from starting a cluster by itself, from reporting
# usage, and from swapping a loopback address for the machine's public one.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# The export is checked with onnxruntime, whose wheels send telemetry unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
