"""Where the benchmarks leave their measurements for `report`."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "results"


def save(name: str, measurements: object) -> None:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(measurements))


def load(prefix: str) -> dict:
    """By the rest of each name."""
    paths = sorted(FOLDER.glob(f"{prefix}-*.json"))
    return {path.stem.removeprefix(f"{prefix}-"): json.loads(path.read_text()) for path in paths}
