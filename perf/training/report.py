"""The comparison as Markdown and as a plot."""

import re
from pathlib import Path

from contenders import CONTENDERS
from estimate import estimate
from trainer import Result, Work

GIB = 1 << 30
# The contenders of one group, whose steps of the same index make a round.
Results = dict[str, Result]
Runs = dict[Work, list[Results]]

# Each row's heading, and the two contenders whose times it divides.
RATIOS = [
    ("Time of stage 3 over the floor", "sw3", "alone"),
    ("Speed of stage 3 over DDP's", "ddp", "sw3"),
    ("Speed of stage 3 over FSDP2's", "fsdp2", "sw3"),
    *((f"Speed of stage {n} over DeepSpeed's", f"ds{n}", f"sw{n}") for n in (3, 2, 1)),
]


def title(work: Work) -> str:
    mode = "" if work.mode == "eager" else f", {work.mode}"
    return f"{work.batch * work.tokens} tokens a rank, G = {work.passes}{mode}"


def names(groups: list[Results]) -> list[str]:
    return [name for name in CONTENDERS if any(name in group for group in groups)]


def reference(among: list[str]) -> str:
    """The contender that is in every group."""
    return "sw3" if "sw3" in among else min(among, key=list(CONTENDERS).index)


def seconds(groups: list[Results], name: str) -> list[float]:
    return [step for group in groups if name in group for step in group[name].seconds]


def gib(groups: list[Results], name: str) -> float:
    return max(group[name].peak_bytes for group in groups if name in group) / GIB


def time_ratios(groups: list[Results], above: str, below: str) -> list[float]:
    """One for each round in which both took part."""
    return [
        ours / theirs
        for group in groups
        if above in group and below in group
        for ours, theirs in zip(group[above].seconds, group[below].seconds, strict=True)
    ]


def _cell(samples: list[float]) -> str:
    return str(estimate(samples)) if samples else ""


def table(work: Work, groups: list[Results]) -> str:
    base = reference(names(groups))
    lines = [
        f"| {title(work)} | Rounds | Step, s | Time relative to {CONTENDERS[base][0]}"
        " | Peak GiB a rank |",
        "|---|--:|--:|--:|--:|",
    ]
    for name in names(groups):
        steps = seconds(groups, name)
        over = "1" if name == base else _cell(time_ratios(groups, name, base))
        lines.append(
            f"| {CONTENDERS[name][0]} | {len(steps)} | {_cell(steps)} | {over} |"
            f" {gib(groups, name):.1f} |"
        )
    return "\n".join(lines)


def _memory_ratio(groups: list[Results]) -> str:
    peers = [gib(groups, name) for name in ("fsdp2", "ds3") if name in names(groups)]
    return f"{gib(groups, 'sw3') / min(peers):.2f}" if peers and "sw3" in names(groups) else ""


def ratios(runs: Runs) -> str:
    rows = {
        heading: [_cell(time_ratios(groups, above, below)) for groups in runs.values()]
        for heading, above, below in RATIOS
    }
    rows["Memory of stage 3 over the leaner peer's"] = list(map(_memory_ratio, runs.values()))
    lines = [f"| | {' | '.join(map(title, runs))} |", f"|---|{'--:|' * len(runs)}"]
    lines += [f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items() if any(cells)]
    return "\n".join(lines)


def plot(runs: Runs, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(
        2, len(runs), figsize=(1.8 + 2.4 * len(runs), 5), sharey=True, squeeze=False
    )
    for (work, groups), (above, below) in zip(runs.items(), axes.T, strict=True):
        base = reference(names(groups))
        for name in names(groups):
            label, colour = CONTENDERS[name][0], "#1f6feb" if name.startswith("sw") else "#9aa4af"
            mean, low, high = estimate(time_ratios(groups, name, base))
            interval = [[mean - low], [high - mean]] if low else None
            above.barh(label, mean, xerr=interval, color=colour)
            below.barh(label, gib(groups, name), color=colour)
        above.set(title=title(work), xlabel=f"time over {CONTENDERS[base][0]}")
        below.set(xlabel="GiB a rank")
        for panel in (above, below):
            panel.spines[["top", "right"]].set_visible(False)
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
