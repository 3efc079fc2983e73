"""scores.csv: one row per run, which outlives the run's directory."""

import csv
import io
import itertools
import os
import re
from pathlib import Path

from benchmark.run_records import RunRecord, format_command, parse_command

COLUMNS = ("command", "steps", "returns")
DELIMITERS = ",;\t"

csv.field_size_limit(2**31 - 1)  # one cell holds all the evaluations of a run


def parse_run(command: str, steps: str, returns: str) -> RunRecord:
    program, config = parse_command(command)
    try:
        if re.search(r"\s0\d", steps):  # 5 000 would be read as the two steps 5 and 0
            raise ValueError(f"steps has a thousands separator: {steps!r}")
        step_values = [int(token) for token in steps.split()]
        return_values = [float(token) for token in returns.split()]
    except ValueError as error:
        raise ValueError(f"{error}. Separate numbers with spaces, and write them as 5000 and 12.5") from None
    if not step_values or len(step_values) != len(return_values):
        raise ValueError(f"expected one return per step, got {len(step_values)} steps and {len(return_values)} returns")
    return RunRecord(program, config, dict(zip(step_values, return_values, strict=True)))


def find_header(lines: list[str]) -> tuple[int, str, list[int]]:
    """Return the index of the header line, its delimiter, and the index of each of COLUMNS."""
    for (line_index, line), delimiter in itertools.product(enumerate(lines), DELIMITERS):
        names = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        if all(names.count(column) == 1 for column in COLUMNS):
            return line_index, delimiter, [names.index(column) for column in COLUMNS]
    raise ValueError(f"no header row has each of the columns {', '.join(COLUMNS)} exactly once")


class ScoreArchive:
    """The rows of a scores.csv. Saving preserves their order, other columns, the title rows and the delimiter."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[list[str]] = []
        self.runs: list[RunRecord] = []  # one per row
        self.is_modified = False
        try:
            self.parse_text(path.read_text("utf-8", newline="") if path.exists() else ",".join(COLUMNS))
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}: {error}. Save it as CSV in UTF-8") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def parse_text(self, text: str) -> None:
        lines = io.StringIO(text.removeprefix("\N{BOM}"), newline="").readlines()
        header_index, self.delimiter, self.column_indices = find_header(lines)
        self.preamble = text.removesuffix("".join(lines[header_index:]))  # the byte order mark and the title rows
        reader = csv.reader(lines[header_index:], delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            self.header = next(reader)
            for row in reader:
                if any(cell.strip() for cell in row[len(self.header) :]):
                    raise ValueError(f"the row has {len(row)} cells, but the header has {len(self.header)}")
                if any(cell.strip() for cell in row):
                    row += [""] * (len(self.header) - len(row))
                    self.runs.append(parse_run(*(row[index] for index in self.column_indices)))
                    self.rows.append(row)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {header_index + reader.line_num}: {error}") from None

    def add_run(self, run: RunRecord) -> None:
        """Update the row that `run` extends, or append a row. No archived evaluation is ever overwritten."""
        if any(archived.extends(run) for archived in self.runs):
            return
        row_index = next((i for i, archived in enumerate(self.runs) if run.extends(archived)), len(self.runs))
        if row_index == len(self.runs):
            self.rows.append([""] * len(self.header))
            self.runs.append(run)
        self.runs[row_index] = run
        steps = " ".join(map(str, run.evaluations))
        returns = " ".join(f"{value:.5g}" for value in run.evaluations.values())
        for column_index, cell in zip(self.column_indices, (format_command(run), steps, returns), strict=True):
            self.rows[row_index][column_index] = cell
        self.is_modified = True

    def save(self) -> None:
        """Replace the file atomically, if a row has changed."""
        if not self.is_modified:
            return
        path = self.path.resolve()  # a symbolic link keeps its target
        temporary_path = path.with_name(f"{path.name}.{os.getpid()}.tmp")
        try:
            with open(temporary_path, "w", encoding="utf-8", newline="") as file:
                file.write(self.preamble)
                csv.writer(file, delimiter=self.delimiter, lineterminator="\n").writerows([self.header, *self.rows])
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
