"""The scripts work wherever they are pasted, and as the docs say."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import alh_td3
import dreamerv3_xp
from common_support import each_script, make_args, to_argv
from support import ROOT, load_checkpoint


@each_script
def test_a_renamed_copy_trains_alone_and_tracks_with_wandb(script, tmp_path, tmp_path_factory):
    shutil.copy(script.__file__, "my agent.py")
    args = make_args(script, env_id="Pendulum-v1", total_timesteps=20, track=True, run_dir=None)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path_factory.mktemp("home"))}
    subprocess.run([sys.executable, "my agent.py", *to_argv(args)], check=True, env=os.environ | offline)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my agent.py", "runs"]
    (run,) = Path("runs").iterdir()
    assert load_checkpoint(run)["step"] == 20
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/episodic_return" in log.read_bytes()
    assert not list(run.glob("wandb/**/events.*"))  # wandb would import a copy of the event file again

    command = [sys.executable, "my agent.py", "--run-dir", run, "--total-timesteps", "22"]
    subprocess.run(command, check=True, env=os.environ | offline)
    assert [path.name for path in run.glob("wandb/offline-run-*/*.wandb")] == [log.name] * 2  # the name is the run id


def test_a_missing_ale_py_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(dreamerv3_xp.UsageError, match="import of ale_py halted"):
        dreamerv3_xp.train(make_args(dreamerv3_xp, env_id="ALE/Krull-v5"))


def test_the_infrastructure_that_both_scripts_contain_is_identical():
    first, second = (
        {
            node.name: ast.dump(node)
            for node in ast.parse(source.split("Only infrastructure follows")[1].split("=\n", 1)[1]).body
            if hasattr(node, "name")
        }
        for source in (Path(script.__file__).read_text() for script in (alh_td3, dreamerv3_xp))
    )
    identical = {name for name in first if first[name] == second.get(name)}
    assert identical >= {"ResumableEnv", "Evaluator", "Checkpointer", "Logger", "StopHandler", "parse_args"}
    assert identical >= {"check_spaces", "is_byte_image", "get_memory_limit", "read_checkpoint", "make_base_env"}
    assert identical >= {"load_agent", "write_atomically", "encode_space", "inherit_args", "format_env_kwargs"}


@each_script
@pytest.mark.parametrize(
    ("package", "change"),
    [
        ("wandb", {"track": True}),
        ("pygame", {"env_id": "Pendulum-v1", "capture_video": True}),
        ("dm_control", {"env_id": "dm_control/reacher-hard-v0"}),
    ],
)
def test_a_missing_package_is_named_before_any_directory_is_made(script, package, change, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(script.UsageError, match=package):
        script.train(make_args(script, **change))
    assert not list(tmp_path.iterdir())


@each_script
def test_a_missing_dm_control_comes_with_the_command_that_installs_it(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    with pytest.raises(script.UsageError, match="pip install --no-deps dm-control"):
        script.train(make_args(script, env_id="dm_control/reacher-hard-v0"))


@each_script
def test_the_inline_dependencies_are_the_packages_own(script):
    header = re.search(r"# /// script\n(.*?)# ///", Path(script.__file__).read_text(), re.DOTALL)[1]
    inline = tomllib.loads(re.sub(r"(?m)^# ", "", header))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ceiling = {"alh_td3": "", "dreamerv3_xp": ",<3.15"}[script.__name__]
    assert inline["requires-python"] == project["requires-python"] + ceiling
    (dm_control,) = set(re.findall(r"--no-deps dm-control==([\d.]+)", (ROOT / "README.md").read_text()))
    assert set(inline["dependencies"]) <= {*project["dependencies"], f"dm-control>={dm_control}"}


def test_the_snippets_of_the_python_page_run(tmp_path):
    mine, *programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    assert len(programs) == 6
    (tmp_path / "my_env.py").write_text(mine)
    for name in "alh_td3.py", "dreamerv3_xp.py":
        shutil.copy(ROOT / name, name)
    result = subprocess.run([sys.executable, "-c", "\n".join(programs)], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_snippets_run_on_components_pasted_as_the_table_says():
    page = (ROOT / "docs" / "python.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| (.*) \|$", page)
    assert len(rows) == 4
    usages = [
        re.sub(r"from (alh_td3|dreamerv3_xp) .*", "", x) for x in re.findall(r"(?s)```python\n(.*?)```", page)[-2:]
    ]
    usages += ["Ensemble(Size(8, 8, 8, 2, 1, 2)).loss(torch.ones(2, 1, 12))"]
    usages += ["assert Schedule('constant', 1).get_weight(0) == 0.5"]
    for (name, dependencies), usage in zip(rows, usages, strict=True):
        script = alh_td3 if name == "Hypothesis" else dreamerv3_xp
        names = {name, *re.findall(r"`(\w+)`", dependencies)}
        tree = ast.parse(Path(script.__file__).read_text())
        tree.body = [
            x for x in tree.body if isinstance(x, ast.Import | ast.ImportFrom) or getattr(x, "name", "") in names
        ]
        exec(f"{ast.unparse(tree)}\n{usage}", {"__name__": __name__})
