"""What a run says about itself."""

import itertools
import json
import re
import time

import torch

from common_support import each_script, make_args
from support import load_checkpoint, read_scalars


@each_script
def test_progress_shows_no_return_before_an_episode_has_ended(script, monkeypatch, capsys):
    monkeypatch.setattr(time, "perf_counter", itertools.count(step=60).__next__)  # every line is due
    script.train(make_args(script, env_id="Pendulum-v1", total_timesteps=210, eval_episodes=0))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.endswith("steps/s")]
    assert "waiting for an episode to end" in lines[0]
    assert lines[-1].startswith("step 210/210: latest return -")


@each_script
def test_the_first_lines_describe_the_run(script, capsys):
    script.train(make_args(script, total_timesteps=20, env_kwargs={"starts": (1, 2)}))
    start, setup, observation, *_ = capsys.readouterr().out.splitlines()
    assert start == "New run in run"
    assert re.fullmatch(r"--.*(alh-a|slope).* on MultiNormEnv-v0 starts=\(1, 2\): cpu, float32, --threads 1", setup)
    assert observation == "Observation obs, Box (1,): vector"
    script.train(script.Args(run_dir="run", total_timesteps=22))
    assert capsys.readouterr().out.startswith("Resuming from step 20 in run\n")


@each_script
def test_args_json_has_the_current_arguments_and_versions(script):
    script.train(make_args(script, total_timesteps=20))
    run = script.train(script.Args(run_dir="run", total_timesteps=22))
    content = json.loads((run / "args.json").read_text())
    assert script.get_config(script.Args(**content["args"])) == load_checkpoint(run)["args"]
    assert content["args"]["total_timesteps"] == 22
    assert torch.__version__.startswith(content["versions"]["torch"].split("+")[0])


@each_script
def test_progress_shows_the_latest_evaluation(script, capsys):
    run = script.train(make_args(script, total_timesteps=20))
    ((_, evaluation),) = read_scalars(run, "eval/episodic_return")
    assert f"evaluation {evaluation:.1f}, " in capsys.readouterr().out


@each_script
def test_compilation_is_announced_before_it_starts(script, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **_: print("compile") or function)
    script.can_compile.__wrapped__(torch.device("cpu"))
    assert re.fullmatch(r"Compiling.*--no-compile.*\ncompile\n", capsys.readouterr().out)
