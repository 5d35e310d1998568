"""The slow part of receiving an upload, which runs off the event loop: decode it, check it, store it."""

from dataclasses import dataclass
from typing import NamedTuple

from rl_server.storage import demonstrations
from rl_server.storage.data_folder import StorageError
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


class CheckedUpload(NamedTuple):
    """What has become of an upload that is not malformed."""

    played: list[CheckedFragment]
    store_error: StorageError | None
    """Why the recorded steps are not on disk, if they are not."""


@dataclass(frozen=True)
class UploadJob:
    """One upload to process on a worker thread. Its result goes to `UploadReceiver.finish`."""

    upload: Upload
    client: bytes
    policy: PolicyInfo
    store: demonstrations.Demonstrations
    steps_trained: int
    confirms: bool
    """A client without confirmations cannot play on past a refusal, so `imitation.max_size` spares it."""

    @property
    def writes_to_disk(self) -> bool:
        return bool(self.upload.demonstrations)

    def run(self) -> CheckedUpload | ProtocolError:
        """Returns the error if the upload is malformed."""
        upload, spaces = self.upload, self.policy.spaces
        try:
            played = fragment.decode(upload.data, spaces, self.policy.model.memory)
            for outcome in upload.outcomes:
                _check_outcome(outcome)
            recorded_steps = sum(each.steps for each in demonstrations.decode(upload.demonstrations, spaces))
        except ProtocolError as error:
            return error
        checked = list(map(CheckedFragment, played, fragment.invalid_reasons(played, spaces)))
        return CheckedUpload(checked, self._store(recorded_steps) if recorded_steps else None)

    def _store(self, steps: int) -> StorageError | None:
        upload = self.upload
        try:
            self.store.add(
                self.client,
                upload.sequence,
                steps,
                upload.demonstrations,
                self.steps_trained,
                limited=self.confirms,
            )
        except StorageError as error:
            return error
        return None


def _check_outcome(outcome: Outcome) -> None:
    if not all(abs(number) < MAX_TOTAL for number in (outcome.total, *outcome.metrics.values())):
        raise ProtocolError("an episode's return or metric is not finite")
    if len(outcome.metrics) > MAX_METRICS or any(len(name) > MAX_METRIC_NAME for name in outcome.metrics):
        raise ProtocolError(
            f"an episode may have {MAX_METRICS} metrics, with names of {MAX_METRIC_NAME} characters"
        )
