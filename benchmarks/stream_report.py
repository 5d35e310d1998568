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


def _baselines(updates: list[dict]) -> dict[str, list[dict]]:
    """Each plainer way's updates, in the form of the real ones."""
    return {
        name: [
            each | dict(zip(("message_bytes", "replica_kl"), each["baselines"][name], strict=True))
            for each in updates
        ]
        for name in updates[0]["baselines"]
    }


def _tables(runs: dict[str, list[dict]]) -> None:
    costs, others = [], []
    for name, updates in runs.items():
        plain, tenth = _baselines(updates), -(-len(updates) // 10)
        whole, late = plain.pop("float32 weights")[0]["message_bytes"], updates[3 * len(updates) // 4 :]
        returns = " to ".join(
            f"{_mean(part, 'mean_return'):.1f}" for part in (updates[:tenth], updates[-tenth:])
        )
        costs.append([name, len(updates), returns, *_cost(updates, whole), *_cost(late, whole)])
        join = max(update["join_bytes"] for update in updates) / (whole / 4)
        share = _mean(updates, "encode_s") / _mean(updates, "train_s")
        sizes = (
            f"{_mean(x, 'message_bytes'):,.0f} ({results.kl_left(x):.0%})" for x in (*plain.values(), updates)
        )
        others.append([name, f"{whole:,.0f}", *sizes, f"{join:.2f}", f"{share:.0%}"])
    headings = "Game", "Updates", "Return, first to last tenth", "Bytes per update", "KL left"
    results.table("stream", [*headings, "Last quarter: bytes", "KL left"], costs)
    headings = (
        "Game",
        "float32 weights",
        *plain,
        "rl-client",
        "Dearest join, bytes per weight",
        "Encoding, share of training time",
    )
    results.table("baselines", headings, others)


def _plot(runs: dict[str, list[dict]]) -> None:
    figure = Figure(figsize=(1 + 2.2 * len(runs), 4.6), layout="constrained")
    axes = figure.subplots(2, len(runs), sharex="col", squeeze=False, height_ratios=(3, 2))
    for (name, updates), sizes, returns in zip(runs.items(), *axes, strict=True):
        for colour, (label, way) in enumerate(({"rl-client": updates} | _baselines(updates)).items()):
            sizes.plot([each["message_bytes"] for each in way], color=f"C{colour}", linewidth=1, label=label)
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
