"""The distribution, installed away from the checkout. These tests use the package index."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from rl_shared.protocol.link import Link
from tests.support.server import TOKEN
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def shipped(folder):
    return [*folder.rglob("*.py"), *folder.glob("rl_server/gateway/http/static/*")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    (folder / "source").mkdir()
    run("tar", "-xzf", sdist, "-C", folder / "source")
    (source,) = (folder / "source").iterdir()
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "The source"]):
        run(*git, *step)
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_every_form_installs_every_module(built, form, tmp_path):
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path, built[form]
    )
    expected = {
        path.relative_to(ROOT / side)
        for side in ("shared", "client", "server")
        for path in shipped(ROOT / side)
    }
    assert len(expected) > 40
    assert {path.relative_to(tmp_path) for path in shipped(tmp_path)} == expected


def test_a_plain_install_is_a_thin_client_that_trains(built, serve, tmp_path):
    venv.create(tmp_path, with_pip=False, symlinks=True)
    bin_ = tmp_path / "bin"
    pip = (sys.executable, "-m", "pip", "--python", bin_ / "python")
    run(*pip, "install", "--constraint", ROOT / "constraints.txt", built["wheel"])
    (packages,) = tmp_path.glob("lib/*/site-packages")
    assert not {"torch", "ray", "fastapi", "onnx"} & {path.name for path in packages.iterdir()}
    assert sum(path.stat().st_size for path in packages.rglob("*")) < 200e6

    refused = subprocess.run([bin_ / "rl-server", "serve"], capture_output=True, text=True, cwd=tmp_path)
    assert refused.returncode == 1
    assert 'pip install ".[server]"' in refused.stderr

    server = serve()
    link = Link(server.url, TOKEN).with_secret()
    run(bin_ / "rl-client", "play", "CartPole-v1", "--server", link, "--episodes", "30", cwd=tmp_path)
    eventually(lambda: server.policy()["version"] >= 2)


def test_telemetry_is_off_before_onnxruntime_loads(serve):
    script = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(watch)
from gymnasium.spaces import Box, Discrete
from rl_client import Client
Client(sys.argv[1], observation_space=Box(0, 1), action_space=Discrete(2)).close()
"""
    link, environment = Link(serve().url, TOKEN).with_secret(), os.environ.copy()
    del environment["ORT_DISABLE_TELEMETRY"]
    assert run(sys.executable, "-c", script, link, env=environment).split() == ["1"]
