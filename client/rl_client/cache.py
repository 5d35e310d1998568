"""The last replica on disk, so that a restarted game downloads only the versions that it missed.

The file is a msgpack array of two protocol messages: the run's `welcome` and a `keyframe`. It is only ever
a saving: a missing, damaged or unwritable one costs a download and nothing else.
"""

import hashlib
import logging
import uuid
from pathlib import Path

import msgpack

from rl_client.follower import Follower
from rl_shared import wire
from rl_shared.errors import Error
from rl_shared.messages import PROTOCOL, Keyframe, Welcome

_log = logging.getLogger(__name__)


class Cache:
    def __init__(self, folder: Path, url: str, policy: str) -> None:
        key = hashlib.sha256(f"{url} {policy}".encode()).hexdigest()[:24]
        self._path = folder / f"{key}.replica"

    def load(self) -> Follower | None:
        try:
            match [wire.decode(message) for message in msgpack.unpackb(self._path.read_bytes())]:
                case [Welcome(run=run, model=model), Keyframe() as keyframe] if model is not None:
                    follower = Follower(run, model)
                    follower.apply(keyframe)
                    return follower
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, Error) as error:
            _log.warning("Ignoring the cached policy in %s: %s", self._path, error)
        return None

    def save(self, follower: Follower) -> None:
        welcome = Welcome(PROTOCOL, follower.run, follower.version, 0, 0, follower.model)
        # Several games may share the folder, so each writes a file of its own and then renames it.
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}.draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(msgpack.packb([wire.encode(welcome), wire.encode(follower.keyframe())]))
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            _log.warning("Could not cache the policy in %s: %s", self._path.parent, error)
