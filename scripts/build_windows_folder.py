"""Builds the client as a folder that runs on 64-bit Windows by itself. Run it on Linux: make windows-folder

The folder has conda-forge's Python for Windows, the client and its dependencies, and rl-client.exe. That
Python has this one's version, so pip chooses the right dependencies and the bytecode can be compiled here.
"""

import compileall
import io
import json
import py_compile
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import resources
from pathlib import Path

ROOT = Path(__file__).parents[1]
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_UNUSED = (
    *("*.pdb", "__pycache__", "test", "tests", "rl_server", "bin"),
    *("ensurepip", "idlelib", "lib2to3", "tkinter", "turtledemo", "_tkinter.pyd", "tcl*.dll", "tk*.dll"),
)


def build(folder: Path) -> None:
    """`folder` must not exist yet."""
    with tempfile.TemporaryDirectory() as scratch:
        prefix, packages = Path(scratch, "python"), Path(scratch, "packages")
        _download_python(prefix)
        _install_client(packages)
        python, ignore = folder / "python", shutil.ignore_patterns(*_UNUSED)
        for part in ("DLLs", "Lib"):
            shutil.copytree(prefix / part, python / part, ignore=ignore)
        shutil.copytree(packages, python / "Lib" / "site-packages", ignore=ignore, dirs_exist_ok=True)
        # Windows looks for libraries beside the program. They include the Visual C++ runtime.
        libraries = [*prefix.glob("*.dll"), *prefix.glob("Library/bin/*.dll")]
        for file in (prefix / "python.exe", *libraries):
            if not ignore(file.parent, [file.name]):
                shutil.copy(file, python)
        _copy_licences(prefix, folder / "licences")
    # Unpacking a zip file changes the sources' times, which would otherwise outdate the bytecode.
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(python, quiet=2, workers=0, invalidation_mode=unchecked, stripdir=str(folder))
    (folder / "rl-client.exe").write_bytes(_launcher())
    shutil.copy(ROOT / "engines" / "csharp" / "RlClient.cs", folder)


def _download_python(prefix: Path) -> None:
    source = "--platform", "win-64", "--override-channels", "--channel", "conda-forge"
    command = "micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix), *source
    subprocess.run([*command, f"python={VERSION}"], check=True, stdout=subprocess.DEVNULL)


def _install_client(target: Path) -> None:
    install = sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", str(target)
    platform = "--platform", "win_amd64", "--only-binary", ":all:"
    subprocess.run([*install, *platform, "--constraint", ROOT / "constraints.txt", ROOT], check=True)


def _copy_licences(prefix: Path, folder: Path) -> None:
    """Those of Python's packages are already in their own folders."""
    folder.mkdir()
    shutil.copy(ROOT / "LICENSE", folder / "rl-client.txt")
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if (texts := Path(package["extracted_package_dir"], "info", "licenses")).exists():
            shutil.copytree(texts, folder / package["name"])


def _launcher() -> bytes:
    """Returns the kind of program that pip makes for a command: a launcher, a `#!` line and a zip file.

    Its Python is isolated, so that no other Python on the PC has any effect on it.
    """
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as script:
        script.write(ROOT / "client" / "rl_client" / "__main__.py", "__main__.py")
    launcher = resources.files("distlib").joinpath("t64.exe").read_bytes()
    return launcher + b"#!<launcher_dir>\\python\\python.exe -I\n" + archive.getvalue()


def main() -> None:
    if not shutil.which("micromamba"):
        sys.exit("This needs micromamba: see https://mamba.readthedocs.io")
    folder = ROOT / "dist" / "rl-client-windows"
    shutil.rmtree(folder, ignore_errors=True)
    build(folder)
    archive = shutil.make_archive(str(folder), "zip", folder.parent, folder.name)
    print(f"Built {folder} and {archive}")


if __name__ == "__main__":
    main()
