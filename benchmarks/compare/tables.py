"""Results as Markdown tables and a chart."""

import re
import statistics

from benchmarks.compare.networks import CLASSIC_NETWORKS, MODERN_NETWORKS, NETWORKS

_CHARTED = {
    "train": "Training step, against PyTorch",
    "freeze": "Batched inference, against ONNX Runtime\nand OpenVINO",
}


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _format_markdown(titles, rows):
    lines = [titles, ["---", *["---:"] * (len(titles) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _compute_speedup(row):
    """The best peer's figure over the worse of ours."""
    ours = max(value for title, value in row.items() if title.startswith("lamina"))
    return min(value for title, value in row.items() if not title.startswith("lamina")) / ours


def _format_comparison(rows, last_title, ratio_of, summarize=True):
    ratios = {case: ratio_of(row) for case, row in rows.items()}
    titles = list(next(iter(rows.values())))
    body = [
        [case, *[_format_number(row[title]) for title in titles], f"{ratios[case]:.2f}x"] for case, row in rows.items()
    ]
    text = _format_markdown(["", *titles, last_title], body)
    if not summarize:
        return text
    groups = (
        {"classic": CLASSIC_NETWORKS, "modern": MODERN_NETWORKS} if rows.keys() <= NETWORKS.keys() else {"all": rows}
    )
    sets = {title: [ratio for case, ratio in ratios.items() if case in cases] for title, cases in groups.items()}
    means = [f"{name} {statistics.geometric_mean(x):.2f}x (worst {min(x):.2f}x)" for name, x in sets.items() if x]
    return f"{text}\n\nGeometric mean: {'; '.join(means)}."


def format_table(section, results):
    rows = results[section]
    if section == "start":
        return _format_markdown(["", "seconds"], [[command, f"{seconds:.2f}"] for command, seconds in rows.items()])
    if section == "limits":
        measured = {name: {"measured": row["lamina"]} for name, row in results.get("train", {}).items()}
        lines = {name: row | measured.get(name, {}) for name, row in rows["networks"].items()}
        body = [[name, *map(_format_number, row.values())] for name, row in lines.items()]
        peaks = f"Measured peaks: {rows['GFLOP/s']:.0f} GFLOP/s and {rows['GB/s']:.1f} GB/s."
        return f"{_format_markdown(['', *next(iter(lines.values()))], body)}\n\n{peaks}"
    if section == "memory":
        return _format_comparison(rows, "share", lambda row: 1 / _compute_speedup(row), summarize=False)
    if section == "threads":
        return _format_comparison(
            rows, "gain over one thread", lambda row: row["lamina, one thread"] / row["lamina"], summarize=False
        )
    return _format_comparison(rows, "speed-up", _compute_speedup)


def _save_chart(path, results):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (section, title) in zip(figure.subplots(1, len(_CHARTED), sharey=True), _CHARTED.items(), strict=True):
        rows = dict(reversed(results[section].items()))
        axes.bar_label(
            axes.barh(list(rows), list(map(_compute_speedup, rows.values())), color="#2f6fb3"), fmt="%.1fx", padding=3
        )
        axes.axvline(1, color="#444", linewidth=1)
        axes.set(title=title, xlabel="times as fast as the best peer")
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lamina"}):
        figure.savefig(path, metadata={"Date": None})


def rewrite_page(path, results):
    """Replaces what stands between `<!-- section -->` and `<!-- end -->`."""

    def replace_table(match):
        return (
            f"<!-- {match[1]} -->\n{format_table(match[1], results)}\n<!-- end -->" if match[1] in results else match[0]
        )

    path.write_text(
        re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", replace_table, path.read_text("utf-8"), flags=re.S), "utf-8"
    )
    if _CHARTED.keys() <= results.keys():
        _save_chart(path.with_name("speed.svg"), results)
