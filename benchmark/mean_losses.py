"""Print the losses that the XP paper compares, as CSV: each Dreamer run's means over the second half of its steps.

python -m benchmark.mean_losses runs/xp-cpu
"""

import csv
import statistics
import sys
from pathlib import Path

import tyro

from benchmark.experiments import iterate_labeled_runs
from benchmark.run_records import read_metrics, read_runs

TAGS = ("losses/dyn", "losses/rec", "losses/rew", "losses/value", "uniform/dyn", "uniform/rec", "uniform/rew")


def format_second_half_mean(points: list[tuple[int, float]]) -> str:
    """The mean of the values after half of the last logged step, or an empty cell if there is no value."""
    values = [value for step, value in points if 2 * step > points[-1][0]]
    return f"{statistics.fmean(values):.4g}" if values else ""


def main(directory: Path, /) -> None:
    """Print each Dreamer run's mean losses over the second half of its steps, as CSV.

    Args:
        directory: searched recursively for runs
    """
    runs = [run for run in read_runs(directory.expanduser()) if run.program == "dreamerv3_xp"]
    if not runs:
        print(f"error: {directory} contains no run directory of dreamerv3_xp.py", file=sys.stderr)
        sys.exit(2)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["task", "agent", "seed", "step", *TAGS])
    for task, agent, run in iterate_labeled_runs(runs):
        assert run.directory is not None
        metrics = read_metrics(run.directory)
        last_step = max((step for step, _ in metrics.get(TAGS[0], [])), default=0)
        means = [format_second_half_mean(metrics.get(tag, [])) for tag in TAGS]
        writer.writerow([task, agent, run.config["seed"], last_step, *means])


if __name__ == "__main__":
    tyro.cli(main)
