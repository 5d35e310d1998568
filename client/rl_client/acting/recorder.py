"""Turns a game's checked observation into the record that the model sees and the learner gets."""

from rl_client.acting.stacking import Stacker
from rl_shared.spaces import images
from rl_shared.spaces.layout import Spaces


class Recorder:
    """Shrinks images, and then stacks frames and actions. It is immutable, so any thread may use it."""

    def __init__(self, spaces: Spaces) -> None:
        self.layout, self.image_sizes = spaces.observations, spaces.image_sizes
        self.stacker = None if spaces.game is spaces else Stacker(spaces)
        self.changes_records = bool(self.stacker or self.image_sizes)
        self._frame_layouts = spaces.full.game.observations, spaces.game.observations

    def record(self, observation: bytes, before: tuple[bytes, bytes] | None) -> bytes:
        """`before` has the episode's last record and the action that followed it, if there are stacks."""
        if self.image_sizes:
            observation = images.converted(observation, *self._frame_layouts)
        if self.stacker is None:
            return observation
        return self.stacker.next(*before, observation) if before else self.stacker.first(observation)
