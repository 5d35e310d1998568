"""What a standalone ONNX policy says about itself, as JSON in its metadata. docs/export.md describes it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from rl_shared import schema
from rl_shared.errors import InputError
from rl_shared.spaces.description import Description

KEY = "rl_client"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    format: int
    policy: str
    observation_space: Description
    action_space: Description
    memory: int
    tensors: tuple[str, ...]
    """The names of the initializers that are weights, and not constants of the graph."""
    version: int
    steps: int
    """Trained on so far, over all starts of the server."""
    evaluation_return: float | None = None

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def find(cls, metadata: Mapping[str, str]) -> "Manifest":
        if KEY not in metadata:
            raise InputError("it was not written by rl-server")
        raw = json.loads(metadata[KEY])
        if isinstance(raw, dict) and raw.get("format") != FORMAT:
            raise InputError(f"it has format {raw.get('format')}, and this release reads {FORMAT}: upgrade")
        manifest: Manifest = schema.read(cls, raw, "its description")
        return manifest
