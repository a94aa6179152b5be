"""Ratios within one run, and the plot."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any

from vllm_hwplugin.bench import contenders as names
from vllm_hwplugin.bench.run import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STOCKS = (names.STOCK, names.STOCK_COMPILED)
PLOTTED_CASES = 4
STYLES: dict[str, dict[str, Any]] = {
    names.OURS: {"color": "tab:blue", "linewidth": 2.5},
    names.OURS_COMPILED: {"color": "tab:blue", "linestyle": "--"},
    names.CPP: {"color": "tab:red"},
    names.STOCK: {"color": "tab:orange"},
    names.STOCK_COMPILED: {"color": "tab:orange", "linestyle": "--"},
    names.GAUDI: {"color": "tab:green"},
    names.PASS: {"color": "black", "linestyle": ":"},
}


def speed_up(row: Row, ours: str, peers: Sequence[str]) -> float | None:
    """How many times as fast as the fastest of `peers`; None if either side was not timed."""
    times = {name: timing["microseconds"] for name, timing in row["timings"].items()}
    theirs = [times[peer] for peer in peers if peer in times]
    return min(theirs) / times[ours] if theirs and ours in times else None


def comparisons(rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """For each, the geometric mean of the speed-ups and the lowest one."""
    neox, gptj = ([row for row in rows if row["pairing"] == p] for p in ("NeoX", "GPT-J"))
    from_64, from_4096 = ([row for row in rows if row["tokens"] >= n] for n in (64, 4096))
    groups = {
        "vLLM C++, NeoX": (neox, names.OURS, [names.CPP]),
        "vLLM C++, GPT-J": (gptj, names.OURS, [names.CPP]),
        "the faster stock form": (rows, names.OURS, STOCKS),
        "the faster stock form, from 64 tokens": (from_64, names.OURS, STOCKS),
        "stock compiled, when ours is too": (rows, names.OURS_COMPILED, [names.STOCK_COMPILED]),
        "the Gaudi algorithm": (rows, names.OURS, [names.GAUDI]),
        "the pass, from 4096 tokens": (from_4096, names.OURS, [names.PASS]),
        "the pass on views, from 4096 tokens": (from_4096, names.OURS, [names.PASS_ON_VIEWS]),
    }
    for against, (group, ours, peers) in groups.items():
        ratios = [(ratio, row) for row in group if (ratio := speed_up(row, ours, peers))]
        if ratios:
            lowest, row = min(ratios, key=lambda pair: pair[0])
            yield {
                "against": against,
                "mean": geometric_mean(ratio for ratio, _ in ratios),
                "lowest": lowest,
                "lowest_at": f"{row['case']}, {row['tokens']} tokens",
            }


def plot(rows: Sequence[Row], title: str) -> "Figure":
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys((row["case"], row["pairing"]) for row in rows))[:PLOTTED_CASES]
    figure = Figure(figsize=(max(7, 3.2 * len(cases)), 3.8), layout="constrained")
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    lines = {}
    for panel, case in zip(panels, cases, strict=True):
        own = [row for row in rows if (row["case"], row["pairing"]) == case]
        for name, style in STYLES.items():
            if timed := [row for row in own if name in row["timings"]]:
                tokens = [row["tokens"] for row in timed]
                speeds = [row["timings"][name]["gb_per_second"] for row in timed]
                (lines[name],) = panel.loglog(tokens, speeds, marker=".", **style)
        panel.set_title(", ".join(case), parse_math=False, fontsize="medium")
        panel.set_xlabel("tokens")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("GB/s, higher is better")
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False
    )
    figure.suptitle(title, parse_math=False)
    return figure
