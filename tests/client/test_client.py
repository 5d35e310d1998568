"""A client's life in its process: threads, forks, garbage collection and the program's exit."""

import gc
import os
import subprocess
import sys
import threading

import pytest

from rl_client import Client, ExportedPolicy, InstallationError
from tests.support.games import DISCRETE
from tests.support.programs import complaints
from tests.support.waiting import eventually

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


@pytest.fixture
def run(link, tmp_path):
    def run(script):
        """Runs a program that has `LINK` and `CACHE`, and returns the words that it prints."""
        source = f"import sys; LINK, CACHE = sys.argv[1:]\n{script}"
        named_link = link.replace("127.0.0.1", "localhost")
        command = sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, named_link, tmp_path
        done = subprocess.run(command, capture_output=True, timeout=300)
        assert (done.returncode, complaints(done.stderr).decode()) == (0, ""), done.stderr.decode()
        return done.stdout.decode().split()

    return run


WORKER = """
import threading

def work():
    threading.main_thread().join()
    from rl_client import Client

    with Client(LINK, cache_dir=CACHE, timeout=60) as client:
        episode = client.episode()
        while not client.status().steps_sent:
            client.wait_for_learner()
            episode.act([0, 0, 0, 0])
    print("played")

threading.Thread(target=work).start()
"""


def test_a_worker_imports_connects_by_name_and_plays_after_the_main_thread_has_ended(run):
    assert run(WORKER) == ["played"]


UNCLOSED = """
import atexit
atexit.register(lambda: print(client.status().steps_sent, classic.status().steps_sent))
from rl_client import Client, PolicyClient
from rl_client.sync import network_thread, uploader
from tests.support.shared_server import IDLE

network_thread.FLUSH_S, Client.close.__defaults__ = 60, (60,)
next_upload = uploader.Uploader.next
uploader.Uploader.next = lambda *a, flush: next_upload(*a, flush=True) if flush else None

atexit.register(lambda: episode.end())
client, classic = Client(LINK, cache_dir=CACHE, **IDLE), PolicyClient(LINK, cache_dir=CACHE, **IDLE)
client.wait_for_learner(), classic._clients["idle"].wait_for_learner()
episode, game = client.episode(), classic.start_episode()
episode.act([0, 0, 0, 0])
classic.get_action(game, [0, 0, 0, 0]), classic.end_episode(game, None)
"""


def test_the_last_steps_of_an_unclosed_client_leave_at_exit_after_the_games_own_exit_handlers(run):
    assert run(UNCLOSED) == ["1", "1"]


FORKS = """
import gc, os, threading
from rl_client import Client, ClosedError, PolicyClient

client, classic = Client(LINK, cache_dir=CACHE), PolicyClient(LINK, cache_dir=CACHE)
episode, game, zeros = client.episode(), classic.start_episode(), [0, 0, 0, 0]
episode.act(zeros), classic.get_action(game, zeros)
socket, locked, forked = client._network.connection.socket, threading.Event(), threading.Event()

def hold_locks():
    with client._outbox._lock, classic._start_lock:
        locked.set()
        forked.wait()

def play(client, steps):
    while client.status().steps_sent < steps:
        client.wait_for_learner()
        each = client.episode()
        each.act(zeros)
        each.end()

threading.Thread(target=hold_locks).start()
locked.wait()
if not os.fork():
    for call in (
        "client.episode()", "client.wait_for_learner()", "client.set_max_upload(None)",
        "client.set_max_download(None)", "episode.act(zeros)", "episode.record(zeros, 0)",
        "episode.reward(1)", "episode.end()", "classic.start_episode()", "classic.get_action(game, zeros)",
        "classic.log_action(game, zeros, 0)", "classic.log_returns(game, 1)",
        "classic.end_episode(game, zeros)", "classic.update_policy_weights()",
    ):
        try:
            eval(call)
            sys.exit(f"{call} did not raise")
        except ClosedError as error:
            assert "create a new client in the child" in str(error)
    assert "forked" in client.status().error and not classic.status().connected
    assert socket.transport.get_extra_info("socket").fileno() == -1
    episode.abandon(), client.close(), classic.close()
    del client, classic, episode, socket
    gc.collect()
    with Client(LINK, cache_dir=CACHE) as own:
        play(own, 5)
    sys.exit()
forked.set()
print(os.wait()[1])
play(client, 300)
print(client._network.connection.socket is socket)
"""


@needs_fork
def test_a_forked_child_is_told_to_make_its_own_client_and_the_parent_plays_on(run):
    assert run(FORKS) == ["0", "True"]


FORKS_DURING_A_TRANSACTION = """
import os, pathlib, threading, time
from rl_client import Client
from rl_client.sync.cache import Cache
from rl_shared.protocol.link import Link

begun = threading.Event()

def write():
    with Cache(pathlib.Path(CACHE), Link.parse(LINK).url, "default")._database.transaction():
        begun.set()
        time.sleep(0.3)

threading.Thread(target=write).start()
begun.wait()
if not os.fork():
    Client(LINK, cache_dir=CACHE).close()
    sys.exit()
print(os.wait()[1])
"""


@needs_fork
def test_a_child_can_use_the_cache_that_its_parent_was_writing(run):
    assert run(FORKS_DURING_A_TRANSACTION) == ["0"]


def test_a_dropped_client_ends_its_thread_once_its_last_episode_is_gone(link, cache):
    before = set(threading.enumerate())
    client = Client(link, cache_dir=cache)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "rl-client network")
    episode, uploader = client.episode(), client._session.uploader
    del client
    gc.collect()
    eventually(lambda: episode.act([0, 0, 0, 0]) is not None and uploader.steps_sent)
    assert thread.is_alive()
    episode = None
    eventually(lambda: not thread.is_alive())


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("raise ImportError('DLL load failed')", r"DLL load failed.* Visual C\+\+ .* PyQt5"),
        ("", "AttributeError.* pip install"),
    ],
)
def test_a_broken_onnxruntime_is_named_at_once(source, advice, dead_link, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)  # So that the broken one is forgotten afterwards.
    del sys.modules["onnxruntime"]
    with pytest.raises(InstallationError, match=advice):
        Client(dead_link, observation_space=DISCRETE.observation, action_space=DISCRETE.action, timeout=0)
    with pytest.raises(InstallationError, match=advice):
        ExportedPolicy(__file__)
