"""Says in words what a fork has kept of each field."""

from collections import Counter

from rl_server.training.forking.axes import Block, Match, placed

_MAX_LISTED = 12


class Tally:
    """Counts how much of each field has been carried over, for the log. The training thread owns it."""

    def __init__(self) -> None:
        self.kept, self.sizes, self.used = Counter[str](), Counter[str](), set[str]()

    def add(self, old: list[Block], new: list[Block], matched: Match) -> None:
        old_matched, new_matched = set(matched.old.tolist()), set(matched.new.tolist())
        self.used |= {x.field for x in placed(old) if old_matched.intersection(x.places.ravel().tolist())}
        for block in placed(new):
            self.sizes[block.field] += block.places.size
            self.kept[block.field] += len(new_matched.intersection(block.places.ravel().tolist()))

    def describe(self, old_fields: list[str], new_fields: list[str]) -> str:
        groups = {
            "kept": [x for x in new_fields if 0 < self.kept[x] == self.sizes[x]],
            "kept in part": [x for x in new_fields if 0 < self.kept[x] < self.sizes[x]],
            "new": [x for x in new_fields if not self.kept[x]],
            "dropped": [x for x in old_fields if x not in self.used],
        }
        return "; ".join(f"{label}: {_listed(names)}" for label, names in groups.items() if names)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more
