"""Keeps Ray off the network in the two places where it has no setting for that.

1. Ray starts its dashboard process even with `include_dashboard=False`, and that process then probes the
   cloud providers' metadata addresses.
2. RLlib's learner processes find each other through torch's TCP store, which listens on every interface.

tests/server/training/parallel/test_distributed_learner.py checks both on a running Ray.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray
from ray._private.node import Node
from ray.train.torch import config as torch_backend


@contextlib.contextmanager
def kept_off_the_network(shared_folder: str) -> Iterator[None]:
    """Inside this context Ray starts no dashboard, and learners rendezvous through a file in that folder."""

    def rendezvous_by_file(**options: Any) -> None:
        # This runs in the learner's process, where the import gives Ray's own function.
        from ray.train.torch.config import _setup_torch_process_group

        group = ray.util.get_current_placement_group().id.hex()  # A new one for each start of the learners.
        _setup_torch_process_group(**options | {"init_method": f"file://{shared_folder}/rendezvous-{group}"})

    originals = Node.start_api_server, torch_backend._setup_torch_process_group
    Node.start_api_server, torch_backend._setup_torch_process_group = (
        lambda *_, **__: None,
        rendezvous_by_file,
    )
    try:
        yield
    finally:
        Node.start_api_server, torch_backend._setup_torch_process_group = originals
