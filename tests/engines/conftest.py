import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.fixtures import between, serve, trained_on  # noqa: F401
from tests.support.prerequisites import require
from tests.support.programs import BIN

ROOT = Path(__file__).parents[2]
_NO_PACKAGES = "<configuration><packageSources><clear/></packageSources></configuration>"


class DotNet:
    def __init__(self, folder):
        found = shutil.which("dotnet", path=ROOT / ".platforms/dotnet-sdk/lib/dotnet") or shutil.which(
            "dotnet"
        )
        require(found, "the .NET 8 SDK", "make .platforms/dotnet-sdk")
        self._program, self._folder = found, folder
        self.variables = {
            "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
            "DOTNET_CLI_HOME": str(folder),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        for part in ("engines", "examples/dotnet", "tests/engines/csharp"):
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("bin", "obj"))
        (folder / "nuget.config").write_text(_NO_PACKAGES)

    def build(self, project):
        """Returns the command that runs it."""
        out = self._folder / Path(project).stem
        flags = "--disable-build-servers", "-warnaserror", "--output", out
        command = self._program, "build", self._folder / project, *flags
        result = subprocess.run(command, env=os.environ | self.variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        return self._program, out / f"{out.name}.dll"


@pytest.fixture(scope="session")
def dotnet(tmp_path_factory):
    return DotNet(tmp_path_factory.mktemp("dotnet"))


@pytest.fixture
def godot():
    require(found := shutil.which("godot3-server"), "Godot 3", "on Debian, apt-get install godot3-server")
    return found
