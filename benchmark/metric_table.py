"""metrics.csv: every logged value of every run, one per row."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from alh_td3 import write_atomically
from benchmark.experiments import iterate_labeled_runs
from benchmark.run_records import RunRecord, read_metrics

COLUMNS = ["run", "task", "agent", "seed", "tag", "step", "value"]


def iterate_rows(directory: Path, runs: list[RunRecord]) -> Iterator[list[str]]:
    for task, agent, run in iterate_labeled_runs(runs):
        if run.directory:
            # With the prefix, a spreadsheet does not read a name such as =A1 as a formula.
            name = f"./{run.directory.relative_to(directory).as_posix()}"
            for tag, points in read_metrics(run.directory).items():
                for step, value in points:
                    yield [name, task, agent, str(run.config["seed"]), tag, str(step), f"{value:.9g}"]


def write_metric_table(directory: Path, runs: list[RunRecord]) -> None:
    """Write the rows of the `runs` that have a directory, and keep the file's rows of all other runs."""
    path = directory / "metrics.csv"
    rows = list(iterate_rows(directory, runs))
    if not rows:
        return
    if path.exists():
        with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            old_rows = list(filter(None, csv.reader(file)))
        if old_rows and old_rows[0] != COLUMNS:
            raise ValueError(f"{path} does not have the header {','.join(COLUMNS)}. Move it, to get a new one")
        names = {row[0] for row in rows}
        rows = [row for row in old_rows[1:] if row[0] not in names] + rows
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *rows])
    write_atomically(path, lambda file: file.write(text.getvalue().encode()))
