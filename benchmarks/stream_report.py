"""Tables and a plot of the latest run of each game in `benchmarks.stream`."""

from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.games import GAMES

_SMOOTHED_OVER = 5


def _mean(updates: list[dict], key: str) -> float:
    return fmean(update[key] for update in updates if update[key] is not None)


def _cost(updates: list[dict], whole: int) -> list[str]:
    size, left = _mean(updates, "message_bytes"), results.kl_left(updates)
    return [f"{size:,.0f} ({whole / size:,.0f}x)", f"{left:.0%}"]


def _baselines(updates: list[dict]) -> dict[str, float]:
    measured = [update["baselines"] for update in updates if update["baselines"]]
    return {name: _mean(measured, name) for name in measured[0]}


def _tables(runs: dict[str, list[dict]]) -> None:
    costs, others = [], []
    for name, updates in runs.items():
        plain, tenth = _baselines(updates), -(-len(updates) // 10)
        whole, late = plain["float32"], updates[3 * len(updates) // 4 :]
        returns = " to ".join(
            f"{_mean(part, 'mean_return'):.1f}" for part in (updates[:tenth], updates[-tenth:])
        )
        costs.append([name, len(updates), returns, *_cost(updates, whole), *_cost(late, whole)])
        join = max(update["join_bytes"] for update in updates) / (whole / 4)
        share = _mean(updates, "encode_s") / _mean(updates, "train_s")
        others.append([name, *(f"{size:,.0f}" for size in plain.values()), f"{join:.2f}", f"{share:.0%}"])
    headings = "Game", "Updates", "Return, first to last tenth", "Bytes per update", "KL left"
    results.table("stream", [*headings, "Last quarter: bytes", "KL left"], costs)
    headings = "Game", *plain, "Dearest join, bytes per weight", "Encoding, share of training time"
    results.table("baselines", headings, others)


def _plot(runs: dict[str, list[dict]]) -> None:
    figure = Figure(figsize=(1 + 2.2 * len(runs), 4.6), layout="constrained")
    axes = figure.subplots(2, len(runs), sharex="col", squeeze=False, height_ratios=(3, 2))
    for (name, updates), sizes, returns in zip(runs.items(), *axes, strict=True):
        for colour, (label, size) in enumerate(_baselines(updates).items(), 1):
            sizes.axhline(size, color=f"C{colour}", linewidth=1, label=label)
        sizes.plot([update["message_bytes"] for update in updates], linewidth=1, label="rl-client")
        sizes.set(title=name, yscale="log", ylim=(30, 1e8))
        ended = [(at, u["mean_return"]) for at, u in enumerate(updates) if u["mean_return"] is not None]
        window = np.ones(_SMOOTHED_OVER) / _SMOOTHED_OVER
        returns.plot(
            *(np.convolve(each, window, "valid") for each in zip(*ended, strict=True)), "k", linewidth=1
        )
        returns.set(xlabel="Update")
    axes[0, 0].set(ylabel="Bytes per update")
    axes[1, 0].set(ylabel="Return")
    for each in axes.flat:
        each.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(results.path("stream.png"), dpi=90)


def main() -> None:
    runs = {name: updates for name in GAMES if (updates := results.load(f"stream-{name}"))}
    _tables(runs)
    _plot(runs)


if __name__ == "__main__":
    main()
