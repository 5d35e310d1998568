"""The results as a table and as a plot."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers import terms
from benchmarks.peers.scenarios import RealTime


@dataclass(frozen=True)
class Result:
    label: str
    real_time: RealTime
    trained_steps_per_s: float | None
    disk_bytes: int


def rows(results: list[Result]) -> list[list[str]]:
    cells = {
        "Bytes down per update": lambda r: _whole(r.real_time.down_bytes_per_update),
        "Bytes up per step": lambda r: _whole(r.real_time.up_bytes_per_step),
        "Share of time playing": lambda r: f"{r.real_time.share_playing:.1%}",
        "Longest call, ms": lambda r: f"{1000 * r.real_time.longest_call_s:,.1f}",
        "Updates received": lambda r: str(r.real_time.updates),
        "Client's peak memory, MB": lambda r: _whole(r.real_time.peak_bytes / 1e6),
        "Client's packages on disk, MB": lambda r: _whole(r.disk_bytes / 1e6),
        "Flat out: trained steps per second": lambda r: _whole(r.trained_steps_per_s),
    }
    return [[name, *map(cell, results)] for name, cell in cells.items()]


def _whole(number: float | None) -> str:
    return "run too short" if number is None else f"{number:,.0f}"


def plot(results: list[Result], seconds: float, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    steps, sizes = figure.subplots(1, 2, width_ratios=(3, 2))
    for place, result in enumerate(results):
        times_s, size = result.real_time.step_times_s, result.real_time.down_bytes_per_update
        counts = [*range(1, len(times_s) + 1), len(times_s)]
        steps.plot([*times_s, seconds], counts, f"C{place}", label=result.label, zorder=len(results) - place)
        if size is not None:
            bar = sizes.barh(result.label.replace(", ", ",\n"), size, color=f"C{place}")
            sizes.bar_label(bar, [_whole(size)], padding=3)
    title = f"Steps played at {terms.FPS} Hz over {terms.DOWN_BPS // 1000} kbit/s (flat is frozen)"
    steps.set(title=title, xlabel="Seconds", xlim=(0, seconds), ylim=(0, None))
    steps.legend(frameon=False, loc="upper left")
    sizes.set(title="Bytes down per update", xlabel="Bytes, log scale", xscale="log")
    sizes.set_xlim(100, 10 * sizes.get_xlim()[1])
    sizes.invert_yaxis()
    for axes in (steps, sizes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
