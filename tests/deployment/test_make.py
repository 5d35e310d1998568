"""What `make` installs on made-up machines. pip is real, and its only sources are folders of empty wheels."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pip
import pytest
import tomli
from packaging.requirements import Requirement

from rl_server import __main__ as command
from rl_server import builds
from scripts import create_venv

ROOT = Path(__file__).parents[2]
WORKING = "Python 3.10, 3.11, 3.12, 3.13 or 3.14"


def publish(index, version):
    (index / "torch").mkdir(parents=True, exist_ok=True)
    name = f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(index / "torch" / name, "w") as wheel:
        info = f"torch-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    with (index / "torch" / "index.html").open("a") as page:
        page.write(f'<a href="{name}">{name}</a>')


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a function that installs torch, given a script for nvidia-smi, and lists what it got."""
    publish(tmp_path / "pypi", "2.13.0")
    for build in ("cpu", "cu126"):
        publish(tmp_path / build, f"2.13.0+{build}")
    monkeypatch.setattr(builds, "torch_index", lambda build: (tmp_path / build).as_uri())
    for name in [name for name in os.environ if name.startswith(("PIP_", "TORCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (tmp_path / "pypi").as_uri())
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    # The new environment borrows this one's pip, because installing its own takes seconds.
    venv.create(".venv", symlinks=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "pip").symlink_to(Path(pip.__file__).parent)

    def install(nvidia_smi=None):
        if nvidia_smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        worked = create_venv.install_torch("torch==2.13.0")
        found = [each.stem.removeprefix("torch-") for each in packages.glob("torch-*")]
        assert worked == bool(found)
        return found

    return install


@pytest.mark.parametrize(
    ("nvidia_smi", "version"),
    [
        pytest.param(None, "2.13.0+cpu", id="no driver"),
        pytest.param("echo No devices were found; exit 6", "2.13.0+cpu", id="no card"),
        pytest.param("echo 6.1, 580.95.05", "2.13.0+cu126", id="GTX 1080"),
        pytest.param("echo 8.9, 550.54", "2.13.0+cu126", id="RTX 4070 with an old driver"),
        pytest.param("echo 8.9, 580.95.05", "2.13.0", id="RTX 4070"),
    ],
)
def test_torchs_build_fits_the_machine(machine, nvidia_smi, version):
    assert machine(nvidia_smi) == [version]


def test_a_mirror_that_has_the_cpu_build_is_enough(machine, tmp_path):
    shutil.rmtree(tmp_path / "cpu")
    assert machine() == []  # It does not fall back to the CUDA build.
    publish(tmp_path / "pypi", "2.13.0+cpu")
    assert machine() == ["2.13.0+cpu"]


def test_the_users_own_choice_is_taken_and_kept(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_INDEX", (tmp_path / "cu126").as_uri())
    assert machine() == ["2.13.0+cu126"]
    monkeypatch.delenv("TORCH_INDEX")
    assert machine() == ["2.13.0+cu126"]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("disguise", "named"),
    [
        ("sys.version_info = (3, 9, 2)", "Python 3.9"),
        ("sys.version_info = (3, 15, 0)", "Python 3.15"),
        ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "the free-threaded build"),
    ],
)
def test_make_stops_at_once_on_a_python_without_ray(tmp_path, disguise, named):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "scripts", "server"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "sitecustomize.py").write_text(f"import sys, sysconfig\n{disguise}")
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    environment["TORCH_INDEX"] = tmp_path.as_uri()
    make = "make", "demo", f"PYTHON={sys.executable}"
    result = subprocess.run(make, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"{WORKING}, because Ray has no wheel for {named}" in result.stderr
    assert (result.returncode, (tmp_path / ".venv").exists()) == (2, False)


def test_after_pip_on_a_newer_python_the_command_names_those_that_work(monkeypatch):
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == ">={}.{}".format(*builds.OLDEST_PYTHON)
    marked = [each for each in map(Requirement, project["optional-dependencies"]["server"]) if each.marker]

    def taken(minor):
        return {each.name for each in marked if each.marker.evaluate({"python_version": f"3.{minor}"})}

    newest = builds.NEWEST_PYTHON[1]
    assert (taken(newest), taken(newest + 1)) == ({"ray", "torch"}, set())
    monkeypatch.setattr(command.signals, "exit_at_once", lambda: None)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(sys, "version_info", (3, newest + 1, 0))
    with pytest.raises(SystemExit, match=WORKING):
        command.main()
