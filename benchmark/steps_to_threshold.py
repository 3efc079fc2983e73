"""Print the step at which each seed in a scores.csv first reaches a return.

python -m benchmark.steps_to_threshold benchmark/results/small_networks --threshold 500 --window 3
"""

import math
import sys
from pathlib import Path

import numpy as np
import tyro

from benchmark.experiments import group_runs
from benchmark.report import format_row
from benchmark.score_archive import ScoreArchive
from benchmark.score_statistics import Curve


def compute_steps_to_threshold(curve: Curve, threshold: float, window: int) -> list[float]:
    """Per seed, the first step whose last `window` evaluations average at least `threshold`, or infinity."""
    ends = range(window, len(curve.steps) + 1)
    return [
        next((float(curve.steps[end - 1]) for end in ends if returns[end - window : end].mean() >= threshold), math.inf)
        for returns in curve.returns
    ]


def main(directory: Path, /, threshold: float, window: int = 1) -> None:
    """Print the step at which each seed in a scores.csv first reaches a return.

    Args:
        directory: contains the scores.csv that report.py has written
        threshold: the return to reach
        window: the number of consecutive evaluations to average
    """
    try:
        results = group_runs(ScoreArchive(directory.expanduser() / "scores.csv").runs)
        if not results or window < 1:
            raise ValueError(f"expected a scores.csv with a row in {directory}, and --window >= 1")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print("| Task | Agent | Median | Seeds |\n|---|---|---|---|")
    for task, curves in results.items():
        for agent, curve in curves.items():
            steps = compute_steps_to_threshold(curve, threshold, window)
            median, *cells = (
                f"{step:,.0f}" if step < math.inf else f"over {curve.steps[-1]:,}"
                for step in (np.median(steps), *steps)
            )
            print(format_row(task, agent, median, "; ".join(cells)))


if __name__ == "__main__":
    tyro.cli(main)
