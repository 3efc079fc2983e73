"""The agents in pretrained/ load, and score what their table says."""

import re
import shlex
import sys

import pytest

import alh_td3
import dreamerv3_xp
from support import ROOT

SCRIPTS = {"alh_td3.py": alh_td3, "dreamerv3_xp.py": dreamerv3_xp}
PAGE = (ROOT / "pretrained" / "README.md").read_text("utf-8").replace("\\\n", "")
ROWS = re.findall(r"(?m)^\| `(\w+\.pt)` \|.*\| (\S+) ± (\S+) \|$", PAGE)
TRAINING_COMMANDS = re.findall(r"(?m)^python (\S+) (--env-id .*)", PAGE)


def parse_number(text):
    return float(text.replace(",", "").replace("−", "-"))


def evaluate(script, argv, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", *argv, "--no-cuda", "--threads", "1"])
    monkeypatch.setattr(dreamerv3_xp, "disable_malloc_trim", lambda: None)
    script.main()
    return float(re.search(r"Evaluation: (\S+)", capsys.readouterr().out)[1])


def test_every_agent_is_listed_and_all_fit_in_15_megabytes():
    assert sorted(name for name, *_ in ROWS) == sorted(path.name for path in (ROOT / "pretrained").glob("*.pt"))
    assert len(ROWS) == 3
    assert sum(path.stat().st_size for path in (ROOT / "pretrained").iterdir()) < 15e6


@pytest.mark.parametrize(("row", "command"), list(zip(ROWS, TRAINING_COMMANDS, strict=True)), ids=lambda x: x[0])
def test_an_agent_has_the_arguments_of_its_command_and_reaches_its_score(row, command, monkeypatch, capsys):
    name, mean, _ = row
    script, path = SCRIPTS[command[0]], ROOT / "pretrained" / name
    expected_args = script.resolve_args(script.parse_args(shlex.split(command[1])), {})
    assert script.get_config(script.Args(**script.read_agent_file(path)["args"])) == script.get_config(expected_args)
    argv = ["--init-from", str(path), "--eval-only", "--seed", "100", "--eval-episodes", "20"]
    assert evaluate(script, argv, monkeypatch, capsys) == pytest.approx(parse_number(mean), rel=0.2)


def test_the_readme_command_plays_an_agent(monkeypatch, capsys):
    (flags,) = re.findall(r"alh_td3.py (--init-from pretrained.*)", (ROOT / "README.md").read_text("utf-8"))
    monkeypatch.chdir(ROOT)
    assert evaluate(alh_td3, shlex.split(flags), monkeypatch, capsys) > 2500
