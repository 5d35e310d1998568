"""Every release opens a recorded project whole: settings, league, lessons, stored play, fork and caches."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box
from PIL import Image

from rl_client import ExportedPolicy, RefusedError
from rl_server.storage.data_folder import DataFolder
from tests.compatibility import record_project
from tests.compatibility.record_project import CACHED_URL, FIELDS, FORK, POLICY, join, play_alone
from tests.support.waiting import eventually

PROJECTS = sorted((Path(__file__).parents[1] / "data").glob("format-*/project"))


@pytest.fixture(params=PROJECTS, ids=lambda path: path.parent.name)
def project(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "project")


@pytest.fixture
def expected(project):
    return json.loads((project / "expected.json").read_text())


@pytest.fixture
def token(project):
    return json.loads((project / "data" / "players.json").read_text())["players"]["friend"]


def test_its_export_stacks_shrinks_and_acts_as_it_did(project, expected):
    shipped = ExportedPolicy(DataFolder(project / "data").policy(POLICY).latest)
    assert set(shipped.observation_space) == {"screen", "word"}
    assert play_alone(shipped.episode(), 12) == expected["actions"]
    assert len(set(expected["actions"])) > 1


def test_its_cache_plays_without_a_server(project, expected, token):
    record_project.rename_cache(project / "cache", CACHED_URL, url := "ws://127.0.0.1:1")
    with join(url, token, project / "cache") as client:
        assert client.status().version == expected["policy"]["version"]
        assert client.episode().parameters == {"size": 7, "map": "caves"}
        assert play_alone(client.episode(explore=False), 12) == expected["actions"]
        met = {client.episode().opponent().version for _ in range(500)}
        assert met == {*expected["opponents"], client.status().version}


def test_its_data_folder_opens_whole_and_trains_on(project, expected, token, caplog):
    with record_project.serve(project) as server:
        assert record_project.state(server).items() <= expected.items()
        for version in range(expected["policy"]["version"]):
            assert server.export(f"policy={POLICY}&version={version}")[0].version == version
        stored = server.get(f"/api/episode?policy={POLICY}&which=best")
        with server.open(f"/api/episode/frames?policy={POLICY}&id={stored['id']}&count=1") as response:
            (left_red, _, left_blue) = np.asarray(Image.open(response).convert("RGB"))[:, 0].mean(axis=0)
        assert (stored["end_step"], left_red > left_blue + 100) == (10, True)
        assert DataFolder(project / "data").policy(POLICY).starter() == "friend"
        with pytest.raises(RefusedError, match="may play only"):
            join(server.url, token, project / "other", policy="other")

        wider = FIELDS | {"gold": Box(0, 9, (1,))}
        with join(server.url, token, project / "other", FORK, wider) as changed:
            assert play_alone(changed.episode(explore=False), 12, gold=[5]) == expected["actions"]

        record_project.rename_cache(project / "cache", CACHED_URL, server.url)
        with join(server.url, token, project / "cache"):
            before = expected["policy"]
            eventually(lambda: server.policy(POLICY)["version"] > before["version"])
            eventually(
                lambda: (
                    server.policy(POLICY)["steps_trained"] == before["steps_trained"] + expected["late_steps"]
                )
            )
            assert server.policy(POLICY)["steps_replayed"] > before["steps_replayed"]
    own = [each.getMessage() for each in caplog.records if each.name.startswith("rl_")]
    assert [each for each in own if "may play only" not in each] == []
