"""Write report.md, curves.png, scores.csv and metrics.csv for the runs under a directory.

    python benchmark/report.py runs/mujoco

Runs that are in scores.csv stay in the report after their directories have been deleted.
"""

import collections
import csv
import itertools
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that this file runs from any directory

from benchmark.experiments import group_runs
from benchmark.metric_table import write_metric_table
from benchmark.run_records import read_runs
from benchmark.score_archive import ScoreArchive
from benchmark.score_statistics import (
    Curve,
    Results,
    align_results,
    compute_confidence_band,
    compute_interquartile_mean,
    compute_margin_of_error,
    compute_min_max_average,
    normalize_scores,
)

PUBLISHED_DIRECTORY = Path(__file__).resolve().parent / "published"
COLORS = {"TD3": "0.35", "ALH-g": "C0", "ALH-a": "C3", "DreamerV3": "0.35", "XP": "C3"}
LEGEND_CHARACTERS_PER_INCH = 12
PUBLISHED_STEP_TOLERANCE = 0.03  # relative; the published curves from state end 2% before a default run

# ---- Published scores ----


def get_published_name(task: str) -> str:
    """Return the name of `task` in the published files, without a version."""
    if match := re.fullmatch(r"ALE/(\w+)-v\d+", task):
        return "atari100k_" + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", match[1]).lower()
    if match := re.fullmatch(r"dm_control/(?:ball_in_)?(\w+)-(\w+)-v\d+( from state)?", task):
        return f"dmc_{'proprio' if match[3] else 'vision'}_{match[1]}_{match[2]}"
    return re.sub(r"-v\d+$", "", task)


def load_published_scores(task: str, agent: str, action_repeat: int) -> np.ndarray:
    """Return rows of (agent step, mean, standard deviation, seed count). The files count frames."""
    key = (get_published_name(task), agent)
    table = [
        [float(row["step"]) / action_repeat, float(row["mean"]), float(row["std"]), float(row["seeds"])]
        for path in PUBLISHED_DIRECTORY.glob("*.csv")
        for row in csv.DictReader(path.read_text("utf-8").splitlines())
        if (get_published_name(row["task"]), row.get("agent", "DreamerV3")) == key
    ]
    return np.array(table).reshape(-1, 4)


def load_published_final_score(task: str, agent: str, curve: Curve) -> np.ndarray:
    """Return the row of (agent step, mean, standard deviation) that is nearest to the end of `curve`, or no row."""
    table = load_published_scores(task, agent, curve.action_repeat)
    return table[np.abs(table[:, 0] - curve.steps[-1]).argsort(stable=True)[:1], :3]


# ---- The plot ----


def plot_curves(results: Results) -> Figure:
    column_count = min(4, len(results))
    row_count = math.ceil(len(results) / column_count)
    figure = Figure((max(6, 3.6 * column_count), 3), layout="constrained")
    fallback_colors = itertools.cycle(f"C{i}" for i in (1, 2, 4, 5, 6, 8, 9))
    colors = collections.defaultdict(lambda: next(fallback_colors), COLORS)
    handles: dict[str, Any] = {}
    for index, (task, curves) in enumerate(results.items()):
        last_step = max(curve.steps[-1] for curve in curves.values())
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.set_title(task.split(":")[-1], fontsize=10, parse_math=False)
        axes.set(xlabel="agent steps", ylabel="" if index % column_count else "return", xlim=(0, 1.02 * last_step))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=5)
        for agent, (steps, returns, action_repeat) in curves.items():
            color = colors[agent]
            (handles[agent],) = axes.plot(steps, returns.mean(axis=0), color=color, marker="." * (len(steps) < 5))
            axes.fill_between(steps, *compute_confidence_band(returns), color=color, alpha=0.15, linewidth=0)
            published = load_published_scores(task, agent, action_repeat)
            published_steps, means, stds, seed_counts = published[published[:, 0] <= last_step].T
            if len(published_steps):
                margins = compute_margin_of_error(stds, seed_counts)
                handles[f"{agent}, published"] = axes.errorbar(
                    published_steps, means, margins, fmt="o", color=color, mfc="white", ms=4, lw=0.8
                )
    entry_width = (max(map(len, handles)) + 6) / LEGEND_CHARACTERS_PER_INCH
    legend_column_count = max(1, int(figure.get_figwidth() / entry_width))
    figure.set_figheight(3 * row_count + 0.25 * math.ceil(len(handles) / legend_column_count))
    legend = figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=legend_column_count, frameon=False
    )
    for label in legend.get_texts():
        label.set_parse_math(False)
    return figure


# ---- The tables ----


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\|*_`<\[]", r"\\\g<0>", " ".join(text.splitlines()))


def format_score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.3g}"


def format_row(*cells: str) -> str:
    return f"| {' | '.join(map(escape_markdown, cells))} |"


def format_final_scores(results: Results) -> Iterator[str]:
    yield "## Final scores\n"
    yield "Each seed's mean over the last tenth of the steps; mean ± standard deviation over seeds.\n"
    yield "| Task | Agent | Seeds | Steps | Score | Published, at the nearest step |\n|---|---|---|---|---|---|"
    for task, curves in results.items():
        for agent, curve in curves.items():
            scores = curve.compute_final_scores()
            measured = format_score(scores.mean())
            if len(scores) > 1:
                measured += f" ± {format_score(scores.std(ddof=1))}"
            published = ""
            for step, mean, std in load_published_final_score(task, agent, curve):
                published = f"{format_score(mean)} ± {format_score(std)}"
                published += f" at {step:,.0f}" if step != curve.steps[-1] else ""
            yield format_row(task, agent, str(len(scores)), f"{curve.steps[-1]:,}", measured, published)


def format_aggregate_table(aligned: Results) -> Iterator[str]:
    """`aligned` has the same agents and the same seed count on every task."""
    score_ranges = {}
    for task, curves in aligned.items():
        means = np.hstack([curve.returns.mean(axis=0) for curve in curves.values()])
        score_ranges[task] = (means.min(), means.max())
    seed_count = min(len(curve.returns) for curves in aligned.values() for curve in curves.values())
    yield f"\nOn {escape_markdown(', '.join(aligned))}; seeds per task: {seed_count}.\n"
    yield "| Agent | Interquartile mean (95% interval) | Published | Min-max average |\n|---|---|---|---|"
    for agent, min_max_average in compute_min_max_average(aligned).items():
        measured_scores = []
        published_scores = []
        for task, curves in aligned.items():
            measured_scores.append(normalize_scores(curves[agent].compute_final_scores(), *score_ranges[task]))
            steps, means, _ = load_published_final_score(task, agent, curves[agent]).T
            is_comparable = np.isclose(steps, curves[agent].steps[-1], rtol=PUBLISHED_STEP_TOLERANCE)
            published_scores.append(normalize_scores(means[is_comparable], *score_ranges[task]))
        iqm, low, high = compute_interquartile_mean(measured_scores)
        measured = f"{iqm:.0f} ({low:.0f} to {high:.0f})" if seed_count > 1 else f"{iqm:.0f}"
        published = f"{compute_interquartile_mean(published_scores)[0]:.0f}" if all(map(len, published_scores)) else ""
        yield format_row(agent, measured, published, f"{min_max_average:.0f}")


def format_aggregate_scores(results: Results) -> Iterator[str]:
    """Yield one table for each set of two or more agents that some task has."""
    agent_sets = dict.fromkeys(tuple(curves) for curves in results.values() if len(curves) > 1)
    if not agent_sets:
        return
    yield "\n## Over all tasks\n"
    yield "For the interquartile mean, a task's final scores are scaled so that the lowest point of its mean curves"
    yield "is 0 and the highest 100. The min-max average is the ALH paper's: it puts a task's worst agent at 0 and its"
    yield "best at 100, however close they are. The published figure is the interquartile mean of the authors' means,"
    yield f"at the same steps, within {PUBLISHED_STEP_TOLERANCE:.0%}, and on the same scale."
    for agents in agent_sets:
        if aligned := align_results(results, list(agents)):
            yield from format_aggregate_table(aligned)


def format_report(results: Results) -> Iterator[str]:
    yield "# Report\n"
    yield "![Learning curves](curves.png)\n"
    yield "Means over seeds, with 95% intervals by Student's t. Under five seeds, a band is their range."
    yield "[scores.csv](scores.csv) has every evaluation with its command.\n"
    yield from format_final_scores(results)
    yield from format_aggregate_scores(results)


def write_report(directory: Path) -> None:
    archive = ScoreArchive(directory / "scores.csv")
    runs = read_runs(directory)
    for run in runs:
        if run.evaluations:
            archive.add_run(run)
        else:
            print(f"warning: {run.directory} has no evaluation yet", file=sys.stderr)
    archive.save()
    write_metric_table(directory, runs + [run for run in archive.runs if not run.directory])
    if not archive.runs:
        raise ValueError(f"{directory} contains no evaluated run and no scores.csv with a row")
    results = group_runs(archive.runs)
    plot_curves(results).savefig(directory / "curves.png", dpi=100)
    (directory / "report.md").write_text("\n".join(format_report(results)) + "\n", "utf-8")
    print(directory / "report.md")


def main(directory: Path, /) -> None:
    """Write report.md, curves.png, scores.csv and metrics.csv for the runs under a directory.

    Args:
        directory: searched recursively for runs; the files are written here
    """
    try:
        write_report(directory.expanduser())
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        sys.exit(f"error: {error}. No archived score was lost.")


if __name__ == "__main__":
    tyro.cli(main)
