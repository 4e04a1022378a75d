"""The comparison as Markdown and as a plot."""

import re
import statistics
from pathlib import Path

from contenders import CONTENDERS
from job import Result, Work

GIB = 1 << 30
Results = dict[str, Result]


def title(work: Work) -> str:
    mode = "" if work.mode == "eager" else f", {work.mode}"
    return f"{work.batch * work.tokens} tokens a rank, G = {work.passes}{mode}"


def table(work: Work, results: Results) -> str:
    medians = {name: statistics.median(result.seconds) for name, result in results.items()}
    lines = [f"| {title(work)} | step, s | range | over alone | GiB |", "|---|--:|--:|--:|--:|"]
    for name, result in results.items():
        over = f"{medians[name] / medians['alone']:.2f}x" if "alone" in medians else ""
        lines.append(
            f"| {CONTENDERS[name][0]} | {medians[name]:.2f} | {min(result.seconds):.2f}-"
            f"{max(result.seconds):.2f} | {over} | {result.peak_bytes / GIB:.2f} |"
        )
    return "\n".join(lines)


def ratios(runs: dict[Work, Results]) -> str:
    def row(heading: str, above: list[str], below: str, memory: bool = False) -> str:
        cells = []
        for results in runs.values():
            if not {*above, below} <= results.keys():
                cells.append("")
                continue
            value = {
                name: result.peak_bytes if memory else statistics.median(result.seconds)
                for name, result in results.items()
            }
            ratio = min(value[name] for name in above) / value[below]
            cells.append(f"{1 / ratio if memory else ratio:.2f}x")
        return f"| {heading} | {' | '.join(cells)} |\n" if any(cells) else ""

    text = f"| | {' | '.join(map(title, runs))} |\n|---|{'--:|' * len(runs)}\n"
    for stage in (1, 2, 3):
        text += row(f"Speed of stage {stage} over DeepSpeed's", [f"ds{stage}"], f"sw{stage}")
    text += row("Speed of stage 3 over FSDP2's", ["fsdp2"], "sw3")
    for stage in (1, 2, 3):
        text += row(f"Speed of stage {stage} over DDP's", ["ddp"], f"sw{stage}")
    text += row("Time of stage 3 over stage 2's", ["sw3"], "sw2")
    text += row("Memory of stage 3 over the leaner peer's", ["fsdp2", "ds3"], "sw3", memory=True)
    return text.rstrip()


def plot(runs: dict[Work, Results], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(
        2, len(runs), figsize=(1.8 + 2.6 * len(runs), 5), sharey=True, squeeze=False
    )
    for column, (work, results) in enumerate(runs.items()):
        names = [CONTENDERS[name][0] for name in results]
        colours = ["#1f6feb" if name.startswith("sw") else "#9aa4af" for name in results]
        seconds = [statistics.median(result.seconds) for result in results.values()]
        memory = [result.peak_bytes / GIB for result in results.values()]
        for row, (values, unit) in enumerate([(seconds, "seconds a step"), (memory, "GiB a rank")]):
            panel = axes[row][column]
            panel.bar_label(panel.barh(names, values, color=colours), fmt="%.2f", padding=2)
            panel.set(xlabel=unit, xlim=(0, 1.25 * max(values)))
            panel.spines[["top", "right"]].set_visible(False)
        axes[0][column].set_title(title(work))
    axes[0][0].invert_yaxis()
    figure.tight_layout()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def replace_section(page: Path, name: str, text: str) -> None:
    """Puts `text` between the page's two markers of that name."""
    begin, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    new, count = re.subn(
        f"{begin}.*{end}", lambda _: f"{begin}\n{text}\n{end}", page.read_text(), flags=re.DOTALL
    )
    if count != 1:
        raise SystemExit(f"{page} lacks the markers {begin} and {end}")
    page.write_text(new)
