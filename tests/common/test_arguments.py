"""The command line, the arguments of a resumed run, and the limits of the machine."""

import dataclasses
import os
import re
import subprocess
import sys

import mujoco  # noqa: F401 (imported before a test replaces os.environ)
import pytest
import torch
from gymnasium.spaces import Box

import alh_td3
import dreamerv3_xp
from alh_support import COUNTER, CounterEnv
from common_support import each_script, load_training_state, make_args
from support import assert_identical, get_exit_status, load_checkpoint, needs_cuda, register_env


@each_script
def test_integers_and_flags_are_accepted_in_any_common_spelling(script):
    args = script.parse_args(["--total_timesteps", "1e6", "--batch-size=1_0", "--no-cuda", "--exp-name=--seed"])
    assert (args.total_timesteps, args.batch_size, args.cuda, args.exp_name) == (1_000_000, 10, False, "--seed")
    assert type(args.total_timesteps) is int
    assert set(args.explicit_fields) == {"total_timesteps", "batch_size", "cuda", "exp_name"}


@each_script
def test_help_is_grouped_and_has_examples_and_defaults(script, capsys):
    assert get_exit_status(script.parse_args, ["--help"]) == 0
    text = re.sub(r"[\s│|]+", " ", capsys.readouterr().out)
    assert re.search(r"Logging and evaluation options.*--track.*Hardware options.*--cuda", text)
    assert f"python {script.__name__}.py --env-id" in text
    assert "default: None" not in text
    assert script is alh_td3 or "Atari 4; dm_control 2" in text


@each_script
def test_help_works_under_cp1252_and_into_a_closed_pipe(script):
    command = [sys.executable, script.__file__, "--help"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"--total-timesteps" in result.stdout
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (141, b"")


@each_script
def test_a_conflicting_argument_is_an_error_even_if_it_equals_the_default(script):
    script.train(make_args(script, seed=7, total_timesteps=20))
    for args in script.Args(run_dir="run", seed=1), script.parse_args(["--run-dir", "run", "--seed", "1"]):
        with pytest.raises(script.UsageError, match="--seed is 7 in the saved run, got 1"):
            script.train(args)


@each_script
def test_a_resumed_run_takes_only_the_arguments_that_were_set(script):
    checkpoint = script.read_checkpoint(script.train(make_args(script, gamma=0.9, total_timesteps=20)))
    replaced = dataclasses.replace(script.Args(log_every=3), run_dir="run", eval_every=9)
    resumed = script.resolve_args(replaced, checkpoint)
    assert script.get_config(resumed) == checkpoint["args"] | {"log_every": 3, "eval_every": 9}
    resumed = script.resolve_args(script.Args(total_timesteps=1_000_000, compile=True), checkpoint)
    assert (resumed.total_timesteps, resumed.compile, resumed.gamma) == (1_000_000, True, 0.9)


def test_the_evaluation_environment_changes_only_without_training():
    run = alh_td3.train(make_args(alh_td3, total_timesteps=20))
    with pytest.raises(alh_td3.UsageError, match="--eval-env-id"):
        alh_td3.train(alh_td3.Args(run_dir=run, eval_env_id="MultiNormEnvBiased-v0", total_timesteps=30))
    assert alh_td3.train(alh_td3.Args(run_dir=run, eval_env_id="MultiNormEnvBiased-v0", eval_only=True)) == run


@each_script
def test_changed_action_bounds_are_an_error(script):
    spaces = {"action_space": Box(-1, 1, (1,))}
    env_id = register_env(lambda: CounterEnv(**spaces), f"Edited_{script.__name__}", 3)
    run = script.train(make_args(script, env_id=env_id, total_timesteps=20))
    spaces["action_space"] = Box(-10, 10, (1,))
    for open_run in (
        lambda: script.load_agent(run, CounterEnv(**spaces)),
        lambda: script.train(script.Args(run_dir=run, total_timesteps=30)),
    ):
        with pytest.raises(script.UsageError, match=r"action_space is .*from -10 to 10.*the run has .*from -1 to 1"):
            open_run()
    assert load_checkpoint(run)["step"] == 20


@each_script
def test_compiled_run_with_default_extensions_resumes_exactly(script):
    overrides = (
        {"env_id": "Pendulum-v1", "compile": True, "intrinsic": "decay"}
        if script is dreamerv3_xp
        else {"env_id": "Pendulum-v1", "compile": True}
    )
    run = script.train(make_args(script, **overrides, total_timesteps=37))
    script.train(script.Args(run_dir=run, total_timesteps=60))
    uninterrupted = script.train(make_args(script, **overrides, total_timesteps=60, run_dir="uninterrupted"))
    assert_identical(load_training_state(run), load_training_state(uninterrupted))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


GIB = 2**30


@each_script
@pytest.mark.parametrize(
    ("cgroups", "files", "variables"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": GIB}, {}),
        ("0::/", {"memory.max": GIB}, {}),
        ("5:cpu:/a\n4:memory:/not/mounted", {"memory/memory.limit_in_bytes": GIB}, {}),
        ("", {}, {"SLURM_MEM_PER_NODE": "1024"}),
        ("", {}, {"SLURM_MEM_PER_CPU": "256", "SLURM_CPUS_ON_NODE": "4"}),
    ],
)
def test_the_memory_check_uses_container_and_slurm_limits(script, cgroups, files, variables, tmp_path, monkeypatch):
    for name, content in (files | {"cgroup": cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(script, "CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(script, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "environ", os.environ | variables)
    with pytest.raises(script.UsageError, match=r"the limit is 1\.0 GiB.*--buffer-size"):
        script.train(make_args(script, env_id=COUNTER, total_timesteps=5e7, buffer_size=5e7))


@each_script
def test_load_agent_does_not_seed_cuda(script, monkeypatch):
    run = script.train(make_args(script, total_timesteps=20))
    seeds, expected = [], torch.get_rng_state()
    for name in "manual_seed", "manual_seed_all":
        monkeypatch.setattr(torch.cuda, name, seeds.append)
    script.load_agent(run)
    assert not seeds
    assert_identical(torch.get_rng_state(), expected)


@each_script
def test_mujoco_renders_on_the_visible_gpu(script, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "3,1", "MUJOCO_GL": "egl"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    script.configure_mujoco("dm_control/reacher-hard-v0", opengl=True)
    assert os.environ["MUJOCO_EGL_DEVICE_ID"] == "3"


@needs_cuda
@each_script
def test_the_memory_check_uses_the_free_memory_of_a_gpu(script, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (-torch.cuda.memory_reserved(), 80 * GIB))
    with pytest.raises(script.UsageError, match=r"cuda memory, but the limit is 0\.0 GiB"):
        script.train(make_args(script, cuda=True))
