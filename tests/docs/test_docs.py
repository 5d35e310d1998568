"""The pages that restate the code must keep up with it."""

import dataclasses
import re
from pathlib import Path
from typing import get_args

import pytest

from rl_server import config
from rl_shared.protocol import messages
from rl_shared.spaces.real_time import RealTime
from rl_shared.weights.replica import TensorSpec

DOCS = Path(__file__).parents[2] / "docs"


def settings_table():
    for key, field in config.declared().items():
        default = list(field.default) if isinstance(field.default, tuple) else field.default
        yield f"| `{key}` | {'' if default is None else f'`{default}`'} | {field.description} |"


def test_the_settings_page_lists_every_setting_as_declared():
    page = (DOCS / "settings.md").read_text()
    assert "\n".join(settings_table()) in page


@pytest.mark.parametrize(("page", "batch_size"), [("settings.md", 4096), ("training.md", 8192)])
def test_a_pages_example_loads(page, batch_size, tmp_path):
    (tmp_path / "rl.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", (DOCS / page).read_text())[1])
    assert config.load(tmp_path / "rl.toml").train.batch_size == batch_size


def test_the_architecture_page_names_real_files_and_every_folder():
    page = (DOCS / "architecture.md").read_text()
    sources = [path for side in ("shared", "client", "server") for path in (DOCS.parent / side).rglob("*.py")]
    named = re.findall(r"`(\w+/\w+\.py)`", page)
    assert len(named) > 30
    assert set(named) - {f"{path.parent.name}/{path.name}" for path in sources} == set()
    assert {path.parent.name for path in sources if f"{path.parent.name}/" not in page} == set()


def test_the_protocol_page_names_every_field():
    page = (DOCS / "protocol.md").read_text()
    parts = (
        messages.Model,
        messages.Holding,
        messages.Begun,
        messages.Acknowledged,
        messages.Outcome,
        RealTime,
        TensorSpec,
    )
    for kind in (*get_args(messages.Message), *parts):
        assert [field.name for field in dataclasses.fields(kind) if f"`{field.name}`" not in page] == []


@pytest.mark.parametrize(
    "page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
