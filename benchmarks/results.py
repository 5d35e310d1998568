"""Where the benchmarks leave their measurements, tables and plots."""

import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

FOLDER = Path(__file__).parent / "results"


def path(name: str) -> Path:
    FOLDER.mkdir(exist_ok=True)
    return FOLDER / name


def save(name: str, measurements: object) -> None:
    path(f"{name}.json").write_text(json.dumps(measurements))


def load(name: str) -> list | None:
    file = path(f"{name}.json")
    return json.loads(file.read_text()) if file.exists() else None


def kl_left(updates: Collection[dict]) -> float:
    return sum(each["replica_kl"] for each in updates) / sum(each["update_kl"] for each in updates)


def table(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints it as Markdown, and keeps it as NAME.md."""
    lines = headings, ["---"] * len(headings), *rows
    text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(f"\n{text}", flush=True)
    path(f"{name}.md").write_text(text)
