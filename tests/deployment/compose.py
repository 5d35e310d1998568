"""The Compose files, as Compose itself reads them. `make test-compose` fetches it and runs these."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from rl_server import config

ROOT = Path(__file__).parents[2]
GPU = "-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml"


@pytest.fixture
def services(tmp_path):
    for name in ("docker-compose.yml", "docker-compose.gpu.yml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "docker", tmp_path / "docker")

    def services(*flags, env=None):
        if env is not None:
            (tmp_path / ".env").write_bytes(env)
        command = "docker-compose", *flags, "config", "--format", "json"
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)["services"]

    return services


def settings_of(server):
    (mount,) = (each for each in server["volumes"] if each["target"] == "/config")
    file = server["environment"]["RL_CONFIG"].replace("/config", mount["source"], 1)
    return config.load(Path(file), server["environment"])


@pytest.mark.parametrize("env", [None, (ROOT / ".env.example").read_bytes()], ids=["no .env", "the example"])
def test_with_nothing_edited_it_is_one_server_with_the_defaults(services, env):
    (server,) = services(env=env).values()
    assert settings_of(server) == config.load(assignments=["host=0.0.0.0", "data_dir=/data"])
    assert [(port["published"], port["target"]) for port in server["ports"]] == [("8765", 8765)]
    assert [each["type"] for each in server["volumes"] if each["target"] == "/data"] == ["volume"]


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")], ids=["Linux", "Notepad"])
def test_any_setting_comes_from_the_env_file(services, start, newline):
    lines = "RL_PORT=9000", "RL_MAX_UPLOAD=2 Mbit/s", "RL_ALGO=appo", "RL_TOKEN=s3cret", "RL_TRAIN_EPOCHS=3"
    env = start + newline.join([*lines, "RL_ADDRESS=rl.example.org", ""])
    server = services(env=env.encode())["server"]
    found = settings_of(server)
    assert (found.max_upload, found.algo, found.token) == (2_000_000, "appo", "s3cret")
    assert (found.address, found.train.epochs) == ("rl.example.org", 3)
    assert int(server["ports"][0]["published"]) == server["ports"][0]["target"] == found.port == 9000


@pytest.mark.parametrize("written", ["mine", "./mine", "my files/rl", "{here}/mine", "../{name}/mine"])
def test_config_dir_is_a_folder_however_it_is_written(services, tmp_path, written):
    written = written.format(here=tmp_path, name=tmp_path.name)
    (folder := tmp_path / written).mkdir(parents=True)
    (folder / "settings.toml").write_text('algo = "appo"')
    server = services(env=f"CONFIG_DIR={written}".encode())["server"]
    (mount,) = (each for each in server["volumes"] if each["target"] == "/config")
    assert (mount["type"], mount["source"], mount["read_only"]) == ("bind", str(folder.resolve()), True)
    assert settings_of(server).algo == "appo"


def test_the_env_file_chooses_the_cuda_build(services):
    index = "https://download.pytorch.org/whl/cu126"
    assert services(*GPU, env=f"TORCH_INDEX={index}".encode())["server"]["build"]["args"] == {
        "TORCH_INDEX": index
    }


def test_the_override_asks_for_gpus_a_cuda_torch_and_no_fallback(services):
    server = services(*GPU)["server"]
    assert server["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert "cpu" not in server["build"]["args"]["TORCH_INDEX"]
    assert settings_of(server).device == "cuda"


def test_the_demo_profile_adds_players_that_wait_for_the_server(services):
    assert services("--profile", "demo")["player"]["depends_on"]["server"]["condition"] == "service_healthy"
