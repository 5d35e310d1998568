"""A release may add signatures, flags, settings, routes, metrics and message fields, and may change none."""

from pathlib import Path

from tests.compatibility import surface


def test_every_name_that_a_release_made_public_is_still_there(serve, join):
    server = serve(*surface.SERVER_SETTINGS)
    today = set(surface.everything(server, join(server)))
    recordings = sorted((Path(__file__).parents[1] / "data").glob("format-*/surface.txt"))
    assert recordings
    for recording in recordings:
        assert [line for line in recording.read_text().splitlines() if line not in today] == []
