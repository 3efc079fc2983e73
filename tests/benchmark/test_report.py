import csv
import errno
import os
import re
import shutil

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from benchmark import report
from benchmark.experiments import group_runs
from benchmark.score_archive import parse_run
from support import ROOT, run_script

COMMAND = "python alh_td3.py --env-id A --seed 1"
SCORES = f"command,steps,returns\n{COMMAND},10 20,1 2\n"


def write_run(run_dir, returns, script="alh_td3", **config):
    """Write a format 1 run that is evaluated every 10 steps. Its checkpoint lacks most arguments."""
    with SummaryWriter(run_dir) as writer:
        for index, value in enumerate(returns, 1):
            writer.add_scalar("eval/episodic_return", value, 10 * index)
    checkpoint = {"format": (script, 1), "args": {"env_id": "A", "seed": 1} | config, "step": 10 * len(returns)}
    torch.save(checkpoint, run_dir / "checkpoint.pt")


def run_report(directory):
    report.main(directory)
    return (directory / "report.md").read_text("utf-8")


def read_archived_returns(directory):
    return [row["returns"] for row in csv.DictReader((directory / "scores.csv").read_text().splitlines())]


def test_copied_run_directory_is_one_seed(tmp_path):
    write_run(tmp_path / "first", [1, float("nan"), 2])
    write_run(tmp_path / "second", [1, 1, 6], seed=2)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    assert "| A | ALH-a | 2 | 30 | 4 ± 2.83 |" in run_report(tmp_path)
    assert read_archived_returns(tmp_path) == ["1 nan 2", "1 1 6"]


def test_flag_inside_exp_name_does_not_relabel_a_run(tmp_path):
    write_run(tmp_path / "run", [1, 2], exp_name="a --variant td3")
    assert "| A | ALH-a | 1 | 20 | 2 |" in run_report(tmp_path)
    shutil.rmtree(tmp_path / "run")
    assert "| A | ALH-a | 1 | 20 | 2 |" in run_report(tmp_path)


@pytest.mark.parametrize("script", ["alh_td3", "dreamerv3_xp"])
def test_report_does_not_import_the_environment(script, tmp_path):
    write_run(tmp_path / "run", [1, 2], script, env_id="missing:Env-v0")
    expected = run_report(tmp_path)
    assert "| 1 | 20 | 2 |" in expected
    assert run_report(tmp_path) == expected
    assert read_archived_returns(tmp_path) == ["1 2"]


@pytest.mark.parametrize(("returns", "expected_rows"), [([1], ["1 2"]), ([7], ["1 2", "7"])])
def test_short_rerun_does_not_replace_an_archived_run(returns, expected_rows, tmp_path):
    (tmp_path / "scores.csv").write_text(SCORES)
    write_run(tmp_path / "run", returns, total_timesteps=10)
    for _ in range(2):
        assert "| A | ALH-a | 1 | 20 | 2 |" in run_report(tmp_path)
        assert read_archived_returns(tmp_path) == expected_rows


def test_longer_rerun_with_other_returns_keeps_the_archived_row(tmp_path):
    (tmp_path / "scores.csv").write_text(SCORES)
    write_run(tmp_path / "run", [7, 8, 9])
    assert "| A | ALH-a | 1 | 30 | 9 |" in run_report(tmp_path)
    assert read_archived_returns(tmp_path) == ["1 2", "7 8 9"]


def test_update_preserves_added_columns_and_spreadsheet_formatting(tmp_path):
    header = "\N{BOM}Résultats;;;;\r\n;;;;\r\nnote;Returns;command;steps;note\n"
    (tmp_path / "scores.csv").write_bytes(f'{header}"a;\nb";1 2;{COMMAND};10 20;é\r\n;;;;\r\n'.encode())
    write_run(tmp_path / "extended", [1, 2, 3])
    write_run(tmp_path / "new", [4, 5, 7], seed=2)
    assert "| A | ALH-a | 2 | 30 | 5 ± 2.83 |" in run_report(tmp_path)
    rows = f'"a;\nb";1 2 3;{COMMAND};10 20 30;é\n;4 5 7;python alh_td3.py --env-id A --seed 2;10 20 30;\n'
    assert (tmp_path / "scores.csv").read_bytes().decode() == header + rows


@pytest.mark.parametrize(
    "text",
    [
        "\N{BOM}" + SCORES,
        SCORES.replace(",", ";"),
        SCORES.replace(",", "\t"),
        SCORES.replace("\n", "\r\n"),
        "My results,,\n\n" + SCORES + ",,\n",
    ],
    ids=["byte order mark", "semicolons", "tabs", "CRLF", "title and empty rows"],
)
def test_spreadsheet_file_gives_the_same_report_and_is_not_rewritten(text, tmp_path):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    assert "| A | ALH-a | 1 | 20 | 2 |" in run_report(tmp_path)
    assert (tmp_path / "scores.csv").read_bytes() == text.encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SCORES.encode("utf-16"), "Save it as CSV in UTF-8"),
        (SCORES.replace("returns", "score").encode(), "no header row"),
        (SCORES.replace("1 2\n", '"1,5 2"\n').encode(), "line 2: could not convert string to float: '1,5'"),
        (SCORES.replace("1 2\n", "1 2,5\n").encode(), "line 2: the row has 4 cells"),
        (SCORES.replace("1 2\n", "1\n").encode(), "line 2: expected one return per step, got 2 steps and 1 returns"),
        (SCORES.replace("10 20", "5 000").encode(), "line 2: steps has a thousands separator"),
        (SCORES.replace("--seed", "--sead").encode(), "line 2: alh_td3 does not accept the flags"),
        (f"Title\n{SCORES}Total,,\n".encode(), "line 4: command must start with"),
    ],
    ids=[
        "UTF-16",
        "missing column",
        "decimal comma",
        "extra cell",
        "missing return",
        "spaces",
        "unknown flag",
        "footer",
    ],
)
def test_invalid_file_is_an_error_and_is_not_rewritten(content, cause, tmp_path, capsys):
    (tmp_path / "scores.csv").write_bytes(content)
    write_run(tmp_path / "run", [1], seed=2)
    with pytest.raises(SystemExit) as error:
        report.main(tmp_path)
    assert error.value.code == 2
    assert cause in capsys.readouterr().err
    assert (tmp_path / "scores.csv").read_bytes() == content


def test_failed_write_leaves_the_file_intact(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "scores.csv").write_text(SCORES)
    write_run(tmp_path / "run", [1, 2, 3])
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(SystemExit, match="No space left"):
        report.main(tmp_path)
    assert (tmp_path / "scores.csv").read_text() == SCORES
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "scores.csv"]


def test_unreadable_runs_are_named_and_skipped(tmp_path, capsys):
    write_run(tmp_path / "intact", [1, 2])
    write_run(tmp_path / "unevaluated", [], seed=2)
    write_run(tmp_path / "damaged", [5, 6], seed=3)
    os.truncate(tmp_path / "damaged/checkpoint.pt", 100)
    assert "| A | ALH-a | 1 | 20 | 2 |" in run_report(tmp_path)
    stderr = capsys.readouterr().err
    assert f"{tmp_path / 'unevaluated'} has no evaluation yet" in stderr
    assert f"skipped {tmp_path / 'damaged'}" in stderr


@pytest.mark.parametrize(
    ("task", "agent", "last_frame"),
    [
        ("Hopper-v4", "ALH-a", 1e6),
        ("ALE/BattleZone-v5", "DreamerV3", 400_000),
        ("dm_control/ball_in_cup-catch-v0 from state", "DreamerV3", 490_000),
    ],
)
def test_published_scores_are_found(task, agent, last_frame):
    assert report.load_published_scores(task, agent, 1)[-1, 0] == last_frame
    assert not len(report.load_published_scores(task, f"{agent}, gamma 0.5", 1))


@pytest.mark.parametrize(("flags", "step"), [("", 5_000), ("--action-repeat 2", 10_000)])
def test_published_score_uses_the_action_repeat_of_the_run(flags, step):
    """The authors' Battle Zone score is 2,563.3 ± 1,503.9 at 20,000 frames."""
    command = f"python dreamerv3_xp.py --env-id ALE/BattleZone-v5 --replay uniform --intrinsic none {flags}"
    *_, row = report.format_final_scores(group_runs([parse_run(command, str(step), "1")]))
    assert row == f"| ALE/BattleZone-v5 | DreamerV3 | 1 | {step:,} | 1 | 2,563 ± 1,504 |"


def test_a_default_run_shows_the_published_score_at_the_nearest_step():
    """The authors' Cup Catch from state ends with 966 at 490,000 frames, and a default run has 500,000."""
    command = "python dreamerv3_xp.py --env-id dm_control/ball_in_cup-catch-v0 --obs state"
    run = parse_run(f"{command} --replay uniform --intrinsic none", "250000", "1")
    *_, row = report.format_final_scores(group_runs([run]))
    assert re.search(r"\| 250,000 \| 1 \| 966 ± [\d.]+ at 245,000 \|$", row)


@pytest.mark.parametrize(("last_step", "expected"), [(100_000, "37"), (98_000, "37"), (95_000, "")])
def test_published_score_is_normalized_if_it_is_from_the_same_step(last_step, expected):
    """The measured curves span 0 to 1,000, and the authors' TD3 has 372.2 at 100k steps."""
    runs = [
        parse_run(f"python alh_td3.py --env-id Hopper-v4 --variant {variant}", f"10 {last_step}", returns)
        for variant, returns in {"td3": "0 500", "alh-g": "0 1000"}.items()
    ]
    assert f"| TD3 | 50 | {expected} | 0 |" in report.format_aggregate_scores(group_runs(runs))


def test_task_and_agent_names_are_not_markup(tmp_path):
    write_run(tmp_path / "first", [1, 2], env_id=r"a|b$\x$")
    write_run(tmp_path / "second", [1, 6], env_id=r"a|b$\x$", eval_env_id="$\\y$\n*c*")
    assert r"| a\|b$\\x$ | ALH-a, eval-env-id $\\y$ \*c\* | 1 | 20 | 6 |" in run_report(tmp_path)


def test_directory_without_runs_is_an_error(tmp_path):
    result = run_script("benchmark/report.py", "missing", tmp_path)
    assert result.returncode == 2
    assert "missing contains no evaluated run" in result.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmark/results/*/report.md")), ids=lambda path: path.parent.name)
def test_committed_reports_follow_from_their_scores(path, tmp_path, capsys):
    shutil.copy(path.with_name("scores.csv"), tmp_path)
    assert run_report(tmp_path) == path.read_text("utf-8")
    assert "warning" not in capsys.readouterr().err


def test_metric_table_has_a_row_per_logged_value_and_keeps_those_of_deleted_runs(tmp_path):
    write_run(tmp_path / "=a", [1.5], variant="td3")
    with SummaryWriter(tmp_path / "=a", filename_suffix=".2") as writer:
        for value in 7, 8:
            writer.add_scalar("charts/episodic_return", value, 20)
    run_report(tmp_path)
    shutil.rmtree(tmp_path / "=a")
    write_run(tmp_path / "b", [2], seed=3, env_kwargs=("g=1",))
    for _ in range(2):
        run_report(tmp_path)
    assert (tmp_path / "metrics.csv").read_text().splitlines() == [
        "run,task,agent,seed,tag,step,value",
        "./=a,A,TD3,1,eval/episodic_return,10,1.5",
        "./=a,A,TD3,1,charts/episodic_return,20,7",
        "./=a,A,TD3,1,charts/episodic_return,20,8",
        "./b,A g=1,ALH-a,3,eval/episodic_return,10,2",
    ]


@pytest.mark.parametrize(
    ("program", "label"),
    [("benchmark.random_control", "random vectors"), ("benchmark.saturation_penalty", "saturation penalty")],
)
def test_a_modified_alh_is_reported_as_such(program, label, tmp_path):
    write_run(tmp_path / "run", [1], exp_name=program)
    assert f"| A | ALH-a, {label} | 1 |" in run_report(tmp_path)
    shutil.rmtree(tmp_path / "run")
    assert f"| A | ALH-a, {label} | 1 |" in run_report(tmp_path)
