"""Runs benchmarks into their page of results, and redraws the summary and the chart from both pages.

python benchmarks/report.py cpu                        # all of them
python benchmarks/report.py cuda models --jobs 12      # one, with its own arguments
python benchmarks/report.py                            # only redraws
"""

import random
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
MACHINES = {"cpu": "CPU", "cuda": "GPU"}
SUITES = {
    "run": "Maps and reductions",
    "fields": "Other fields",
    "scatter": "Gather and scatter",
    "optimizers": "Optimizers",
    "models": "Whole models",
    "rust": "From Rust",
    "shapes": "Random shapes",
    "sweep": "Each operation alone",
}
PEERS = ("its time", "eager", "Inductor", "one thread", "with rayon")
TIE = 1.03


def page_of(device: str) -> Path:
    return DOCS / f"results-{MACHINES[device].lower()}.md"


def sections(device: str) -> dict[str, str]:
    """The text under each heading. The first is the page's own."""
    head, *rest = re.split(r"^## (.*)\n", page_of(device).read_text(), flags=re.MULTILINE)
    return {"": head, **dict(zip(rest[::2], rest[1::2], strict=True))}


def record(device: str, suite: str, arguments: list[str]) -> None:
    shown, command = f"scripts/bench {suite} {device}", [sys.executable, str(HERE / f"{suite}.py"), device]
    if suite == "rust":
        command = (shown := "cargo bench -q -p fuselane --bench peers").split()
    output = subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
    body = f"\n`{' '.join([shown, *arguments])}`\n\n{re.sub(' +', ' ', output).strip()}\n\n"
    found = {**sections(device), SUITES[suite]: body}
    parts = [f"## {title}\n{found[title].rstrip()}\n" for title in SUITES.values() if title in found]
    page_of(device).write_text("\n".join([found[""].rstrip() + "\n", *parts]))


def rows(section: str) -> Iterator[tuple[float, str | None]]:
    """How many times faster than its best peer each workload is, and its verdict."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")]
    for cells in lines[2:]:
        row = dict(zip(lines[0], cells, strict=True))
        ours = next((time for title, time in row.items() if title.startswith("fuse")), None)
        if ours and not cells[0].endswith(" call"):
            yield min(float(row[peer]) for peer in PEERS if peer in row) / float(ours), row.get("verdict")


def draw(results: dict[str, list[tuple[float, str | None]]]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "fuselane", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(8, 0.4 * len(results) + 1), layout="constrained")
    jitter = random.Random(0)
    for line, found in enumerate(results.values()):
        gains = [gain for gain, _ in found]
        colours = ["tab:red" if gain * TIE < 1 else "tab:blue" for gain in gains]
        axes.scatter(gains, [line + jitter.uniform(-0.25, 0.25) for _ in gains], 9, colours, alpha=0.6, linewidths=0)
        axes.vlines(statistics.geometric_mean(gains), line - 0.38, line + 0.38, "black")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlabel="times as fast as the best peer; a dot is a workload, a bar the geometric mean")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(results)), list(results))
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def summarise() -> None:
    results, lines = {}, ["| Benchmark | Rows | Geometric mean | Short of the target | Slower than a peer |"]
    lines.append("| --- | ---: | ---: | ---: | ---: |")
    for device, machine in MACHINES.items():
        for title, section in sections(device).items():
            if found := list(rows(section)):
                results[name := f"{machine}: {title[0].lower()}{title[1:]}"] = found
                link = f"[{name}]({page_of(device).name}#{title.lower().replace(' ', '-')})"
                mean, slower = (
                    statistics.geometric_mean(gain for gain, _ in found),
                    [gain * TIE < 1 for gain, _ in found],
                )
                short = sum(verdict != "met" for _, verdict in found) if found[0][1] else "-"
                lines.append(f"| {link} | {len(found)} | {mean:.1f} | {short} | {sum(slower)} |")
    page = DOCS / "benchmarks.md"
    page.write_text(re.sub(r"\| Benchmark \|.*?\n\n", "\n".join(lines) + "\n\n", page.read_text(), flags=re.DOTALL))
    draw(results)


def main(device: str | None = None, suite: str | None = None, *arguments: str) -> None:
    if device:
        for name in [suite] if suite else [name for name in SUITES if (name, device) != ("rust", "cuda")]:
            record(device, name, list(arguments))
    summarise()


if __name__ == "__main__":
    main(*sys.argv[1:])
