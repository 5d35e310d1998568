"""A learner that is stored and taken up again, with no network in between."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest
import torch
from torch import nn

from rl_server.runs.factory import RunFactory
from rl_server.storage import checkpoints
from rl_server.storage.counters import Counters
from rl_server.storage.data_folder import DataFolder, NewerFormatError, StorageError
from rl_server.storage.journal import Journal
from rl_server.training.interface import StoppingError
from rl_server.training.model.bodies import ModelError
from rl_server.training.trainer import Trainer
from rl_shared.errors import InputError
from rl_shared.protocol.messages import Delta
from tests.support.games import CONTINUOUS, DISCRETE, NESTED, fragment
from tests.support.learners import CPU, settings

SENDER = bytes(16)


class Stored:
    """One start of a server with one policy."""

    def __init__(self, folder, *assignments, spaces=DISCRETE, factory=None, device=CPU):
        chosen = settings(f"data_dir={folder}", "train.batch_size=24", "train.lr=0.01", *assignments)
        run_factory = RunFactory(lambda own, *rest: Trainer(own, device, factory, *rest), chosen)
        (prepared,) = run_factory.resume_all() or [run_factory.create("default", spaces, None)]
        self.run, self.trainer, self.checkpointer, self.files, *_ = prepared

    def receive(self, steps=24):
        inbox, start = self.run.intake.inbox, self.run.policy
        made = fragment(
            steps, start.spaces, inbox.received, start.model.memory, version=self.run.stream.version
        )
        inbox.put(SENDER, made)

    def train(self, updates=1):
        for _ in range(updates):
            if self.run.intake.inbox.room:
                self.receive(self.run.intake.inbox.room)
            update = self.trainer.train(self.run.intake.inbox.take())
            self.checkpointer.journal_job(update)()
            self.run.publish(update, now=0)
        return update.encoded

    def save(self):
        self.checkpointer.checkpoint_job()()


@pytest.mark.parametrize(
    ("spaces", "assignments"),
    [
        (DISCRETE, ["algo=ppo"]),
        (CONTINUOUS, ["algo=appo", "train.entropy=0:0.1, 200:0"]),
        (NESTED, ["model.memory=lstm", "model.memory_size=8"]),
        (DISCRETE, ["stream.mode=lossless"]),
    ],
)
def test_the_updates_after_a_restart_are_bit_identical_to_an_unbroken_runs(spaces, assignments, tmp_path):
    unbroken = Stored(tmp_path / "one", *assignments, spaces=spaces)
    unbroken.train(3)
    unbroken.receive(10)
    unbroken.save()
    shutil.copytree(tmp_path / "one", tmp_path / "other")
    resumed = Stored(tmp_path / "other", *assignments)
    assert (resumed.run.id, resumed.run.counters()) == (unbroken.run.id, unbroken.run.counters())
    for _ in range(4):
        ours, theirs = resumed.train(), unbroken.train()
        assert (ours.data, ours.keyframe) == (theirs.data, theirs.keyframe)
        np.testing.assert_equal(resumed.trainer.state(), unbroken.trainer.state())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_run_moves_between_devices(tmp_path):
    for version, device in enumerate(["cuda", "cpu", "cuda"], 1):
        stored = Stored(tmp_path, device=torch.device(device))
        stored.train()
        stored.save()
        assert stored.run.stream.history.version == version


def test_an_update_that_a_stop_cut_short_is_done_again_to_the_same_bits(tmp_path, monkeypatch):
    unbroken, stopped = both = Stored(tmp_path / "one"), Stored(tmp_path / "other")
    for each in both:
        each.train()
        each.receive(30)
    batch, rllib = stopped.run.intake.inbox.take(), stopped.trainer.learner.rllib
    stopped.receive(7)
    step = rllib.step
    monkeypatch.setattr(rllib, "step", lambda *given: (step(*given), stopped.trainer.interrupt())[0])
    with pytest.raises(StoppingError):
        stopped.trainer.train(batch)
    stopped.run.intake.inbox.give_back()
    stopped.save()
    resumed = Stored(tmp_path / "other")
    assert resumed.train().data == unbroken.train().data
    np.testing.assert_equal(resumed.trainer.state(), unbroken.trainer.state())
    assert (resumed.run.intake.inbox.queued, resumed.run.intake.inbox.dropped) == (7, {})


def test_a_start_that_changes_nothing_pushes_out_no_checkpoint(tmp_path):
    Stored(tmp_path)
    (again := Stored(tmp_path)).save()
    assert [path.name for path in again.files.checkpoints.iterdir()] == ["00000001.zip"]


def test_a_journal_that_is_full_or_locked_loses_nothing(tmp_path, monkeypatch):
    first, connect = Stored(tmp_path), sqlite3.connect
    first.train()
    first.save()

    def without_room(path):
        (database := connect(path, timeout=0)).execute("PRAGMA max_page_count = 1")
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", without_room)
        too_much = [Delta(2, b"", b""), Delta(3, b"", bytes(100_000))]
        with pytest.raises(StorageError, match="disk is full"):
            Journal(first.files.journal).append(too_much, 0, Counters(), [])
        with contextlib.closing(connect(first.files.journal)) as other:
            other.execute("BEGIN EXCLUSIVE")
            with pytest.raises(StorageError, match="locked"):
                Stored(tmp_path)
    resumed = Stored(tmp_path).run
    assert (resumed.id, resumed.stream.history.version, resumed.counters()) == (
        first.run.id,
        1,
        first.run.counters(),
    )


def test_after_a_crash_the_learner_is_the_checkpoints_and_one_delta_leads_the_clients_back(tmp_path, caplog):
    crashed = Stored(tmp_path)
    crashed.train(2)
    crashed.save()
    stored = crashed.trainer.learner.snapshot()
    crashed.train(12)
    resumed = Stored(tmp_path)
    assert "goes back from version 14 to 2" in caplog.text
    torch.testing.assert_close(resumed.trainer.learner.snapshot(), stored, rtol=0, atol=0)
    assert (resumed.run.intake.inbox.trained, resumed.run.intake.inbox.dropped) == (
        2 * 24,
        {"crash": 12 * 24},
    )
    assert resumed.run.stream.history.replica.checksum == crashed.run.stream.history.replica.checksum

    resumed.train()
    figures = resumed.run.status().last_update
    assert resumed.run.stream.history.version == 15
    assert figures["fitted_kl"] < figures["replica_kl"] / 10


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_put_aside(tmp_path, caplog):
    first = Stored(tmp_path, "checkpoint.keep=2")
    for _ in range(3):
        first.train()
        first.save()
    older, newest = sorted(first.files.checkpoints.iterdir())
    whole, rng = newest.read_bytes(), np.random.default_rng(0)
    good = checkpoints.newest(first.files.checkpoints)
    for at in rng.integers(len(whole), size=60):
        newest.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        found = checkpoints.newest(first.files.checkpoints)
        if found.path == newest:  # The bit was in a date, or some other field that means nothing.
            np.testing.assert_equal((found.header, found.arrays), (good.header, good.arrays))

    newest.write_bytes(whole[:-100])
    caplog.clear()
    assert Stored(tmp_path).run.stream.history.version == 3
    assert f"{newest} is DAMAGED" in caplog.text
    assert newest.with_suffix(".damaged").read_bytes() == whole[:-100]
    older.write_bytes(b"no zip")
    with pytest.raises(StorageError, match=r"no checkpoint in .* can be read"):
        Stored(tmp_path)
    assert older.read_bytes() == b"no zip"


def test_a_later_releases_checkpoint_is_not_taken_for_a_damaged_one(tmp_path, monkeypatch):
    first = Stored(tmp_path)
    first.train()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        first.save()
    with pytest.raises(NewerFormatError, match="upgrade the server"):
        Stored(tmp_path)


@pytest.mark.parametrize("damage", ["lost", "garbled", "one bit", "table", "column"])
def test_without_its_journal_a_learner_goes_on_in_a_new_run(damage, tmp_path, caplog):
    first = Stored(tmp_path)
    data = first.train(2).data
    first.save()
    whole = first.files.journal.read_bytes()
    flipped = whole.replace(data, bytes([data[0] ^ 1]) + data[1:])
    damaged = {"lost": b"", "garbled": whole[::-1], "one bit": flipped}
    damaged |= {"table": whole.replace(b"tally", b"tallz"), "column": whole.replace(b"crc32", b"crc33")}
    first.files.journal.write_bytes(damaged[damage])
    resumed = Stored(tmp_path)
    assert "download it again" in caplog.text
    assert (resumed.run.id != first.run.id, resumed.run.intake.inbox.trained) == (True, 48)
    torch.testing.assert_close(
        resumed.trainer.learner.snapshot(), first.trainer.learner.snapshot(), rtol=0, atol=1e-6
    )
    resumed.train()
    assert Stored(tmp_path).run.id == resumed.run.id


def test_settings_that_do_not_fit_are_refused_with_every_difference_and_others_may_change(tmp_path):
    Stored(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError) as refused:
        Stored(tmp_path, "algo=appo", "model.hidden=8", "model.normalise=off", "train.lr=0.5")
    assert str(refused.value).splitlines()[1:-1] == [
        "  algo is appo now, but was ppo",
        "  model.hidden is [8] now, but was [16, 16]",
        "  model.normalise is False now, but was True",
    ]
    assert {path: path.read_bytes() for path in before} == before
    Stored(tmp_path, "train.lr=0.5", "train.batch_size=10", "stream.kl_fraction=0.5").train()


def test_clients_never_keep_the_graph_of_a_custom_model_whose_code_has_changed(tmp_path):
    def body(width, activation):
        return lambda *_: nn.Sequential(nn.Linear(4, width), activation)

    first = Stored(tmp_path, factory=body(8, nn.ReLU()))
    assert Stored(tmp_path, factory=body(8, nn.ReLU())).run.id == first.run.id
    with pytest.raises(ModelError, match=r"is \(8,\) there, but \(9,\) here"):
        Stored(tmp_path, factory=body(9, nn.ReLU()))
    assert Stored(tmp_path, factory=body(8, nn.Tanh())).run.id != first.run.id


def test_a_copy_of_a_policys_folder_is_not_trained_over_the_original(tmp_path):
    folder = Stored(tmp_path).files.latest.parent
    shutil.copytree(folder, folder.with_name("a backup"))
    with pytest.raises(InputError, match="a backup holds policy 'default'"):
        Stored(tmp_path)


def test_one_server_at_a_time_has_the_folder_and_clears_what_a_crash_left_half_written(tmp_path):
    draft = Stored(tmp_path).files.checkpoints / ".draft-abc"
    draft.touch()
    with DataFolder(tmp_path).locked():
        assert not draft.exists()
        with pytest.raises(InputError, match="another server is using"), DataFolder(tmp_path).locked():
            pass
    with DataFolder(tmp_path).locked():
        pass
