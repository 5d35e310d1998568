"""Decides when a client with a long download ahead gets a preview: a detour that it can play at once.

The first preview leads from the seed, or from the client's old version, most of the way to the newest one.
Later ones refine it and follow the learner, in between the parts of the download. They end once the download
has reached the version that was the newest at the start. A slow link may never catch up altogether.
"""

_MAX_WAIT_S = 20.0
"""A client whose download takes less than this simply waits for it."""
_PREVIEW_S = 6.0
"""The most of the link's time that one preview takes."""
_MAX_REFINEMENTS = 4
_DOWNLOAD_BYTES_PER_PREVIEW_BYTE = 3


class Previews:
    """One connection's previews. The event loop owns it."""

    def __init__(self, *, wanted: bool) -> None:
        self._is_open, self._sent, self._download_bytes_due = wanted, 0, 0

    @property
    def are_possible(self) -> bool:
        """False once the download is over, and for a client that takes no previews."""
        return self._is_open

    @property
    def have_begun(self) -> bool:
        """Whether the client plays a preview, and its download is not over."""
        return self._is_open and self._sent > 0

    def is_due(self, bytes_left: int, rate: float, *, is_outdated: bool) -> bool:
        """`bytes_left` is the rest of the download. `is_outdated` means that a newer version has come."""
        if not self._is_open or self._download_bytes_due > 0:
            return False
        if not self._sent:
            return bytes_left > _MAX_WAIT_S * rate
        return (is_outdated or self._sent <= _MAX_REFINEMENTS) and bytes_left > self.budget_bytes(rate)

    def budget_bytes(self, rate: float) -> float:
        return _PREVIEW_S * rate

    def note_preview(self, size: int) -> None:
        self._sent, self._download_bytes_due = self._sent + 1, _DOWNLOAD_BYTES_PER_PREVIEW_BYTE * size

    def note_download(self, size: int, *, is_complete: bool) -> None:
        self._download_bytes_due -= size
        self._is_open &= not is_complete
