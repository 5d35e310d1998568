"""One server for the client's tests. On another platform, it runs outside of the tests' Python."""

from tests.support.games import DISCRETE

LINK_VARIABLE = "TEST_SERVER_LINK"
SETTINGS = (
    "model.hidden=16",
    "train.batch_size=128",
    "train.epochs=2",
    "train.lr=0.01",
    "train.fragment_s=0.05",
    "device=cpu",
    "tls.mode=on",
    "observation_space=Box(-10, 10, (4,), float32)",
    "action_space=Discrete(3)",
)
SPACES = {"observation_space": DISCRETE.observation, "action_space": DISCRETE.action}
IDLE = {"policy": "idle", **SPACES}
"""Joins a policy that gets less than a batch from all tests together, so that no step goes stale."""
