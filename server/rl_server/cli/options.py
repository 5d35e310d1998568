"""The flags that several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from rl_server import config
from rl_server.storage.data_folder import DataFolder


def flag(key: str, metavar: str) -> Any:
    """Declares a setting's flag. Its value stays text, so that `config` reports all mistakes together."""
    field = config.declared()[key]
    shown = False if field.default is None else str(field.default)
    return typer.Option(
        "--" + key.replace("_", "-"), metavar=metavar, help=field.description, show_default=shown
    )


ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", envvar="RL_CONFIG", help="A TOML file of settings.")
]
DataDir = Annotated[str | None, flag("data_dir", "DIR")]
Token = Annotated[str | None, flag("token", "TOKEN")]


def data_folder(file: Path | None, data_dir: str | None) -> DataFolder:
    return DataFolder(config.load(file, os.environ, flags={"data_dir": data_dir}).data_dir)
