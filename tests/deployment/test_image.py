from pathlib import Path

import tomli
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def pins(path):
    lines = (line for line in (ROOT / path).read_text().splitlines() if not line.startswith("#"))
    return {each.name.lower(): next(iter(each.specifier)).version for each in map(Requirement, lines)}


def test_the_image_has_every_dependency_at_the_version_that_was_tested():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    image, tested = pins("docker/requirements.txt"), pins("constraints.txt")
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["server"]):
        assert image[needed.name] == tested[needed.name]
        assert image[needed.name] in needed.specifier
