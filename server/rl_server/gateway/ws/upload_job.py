"""The slow part of receiving an upload, which runs off the event loop: decode it, check it, store it."""

from dataclasses import dataclass
from typing import NamedTuple

from rl_server.storage.demonstrations import Demonstrations
from rl_server.training.interface import PolicyInfo
from rl_shared.errors import ProtocolError
from rl_shared.protocol.messages import MAX_METRIC_NAME, MAX_METRICS, MAX_TOTAL, Outcome, Upload
from rl_shared.rollouts import fragment
from rl_shared.rollouts.fragment import Fragment


class CheckedFragment(NamedTuple):
    """A decoded fragment, which a worker thread hands to the event loop."""

    fragment: Fragment
    invalid_reason: str | None
    """Why the learner must not see it, if it must not."""


@dataclass(frozen=True)
class UploadJob:
    """One upload to process on a worker thread. Its result goes to `UploadReceiver.finish`."""

    upload: Upload
    client: bytes
    policy: PolicyInfo
    demonstrations: Demonstrations
    steps_trained: int

    @property
    def writes_to_disk(self) -> bool:
        return bool(self.upload.demonstrations)

    def run(self) -> list[CheckedFragment] | ProtocolError:
        """Returns the played fragments, or what is malformed. Raises `StorageError` if the disk fails."""
        spaces = self.policy.spaces
        try:
            played = fragment.decode(self.upload.data, spaces, self.policy.model.memory)
            for outcome in self.upload.outcomes:
                _check_outcome(outcome)
            if self.writes_to_disk:
                self._store_demonstrations()
        except ProtocolError as error:
            return error
        return [CheckedFragment(each, fragment.invalid_reason(each, spaces)) for each in played]

    def _store_demonstrations(self) -> None:
        data, spaces, steps = self.upload.demonstrations, self.policy.spaces, 0
        for each in fragment.decode(data, spaces, memory_size=0):
            if reason := fragment.invalid_reason(each, spaces):
                raise ProtocolError(f"in a demonstration, {reason}")
            steps += each.steps
        self.demonstrations.add(self.client, self.upload.sequence, steps, data, self.steps_trained)


def _check_outcome(outcome: Outcome) -> None:
    if not all(abs(number) < MAX_TOTAL for number in (outcome.total, *outcome.metrics.values())):
        raise ProtocolError("an episode's return or metric is not finite")
    if len(outcome.metrics) > MAX_METRICS or any(len(name) > MAX_METRIC_NAME for name in outcome.metrics):
        raise ProtocolError(
            f"an episode may have {MAX_METRICS} metrics, with names of {MAX_METRIC_NAME} characters"
        )
