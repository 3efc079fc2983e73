"""Kills, signals, full disks, damage and NaNs: what a run has learned is never lost or silently changed."""

import importlib
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils._pytree import tree_leaves

from common_support import each_script, load_training_state, make_args, run_in_subprocess, to_argv
from support import assert_identical, get_exit_status, load_checkpoint, register_env


def read_all_scalars(run_dir):
    """Every point in the files, read without the purging that some readers do."""
    events = [event for path in Path(run_dir).glob("events.*") for event in LegacyEventFileLoader(str(path)).Load()]
    values = [(value, event.step) for event in events for value in event.summary.value]
    return sorted((v.tag, step, v.simple_value) for v, step in values if v.simple_value and v.tag != "charts/SPS")


def train_until_killed(name, moment, fatal_step):
    script = importlib.import_module(name)
    log, save = script.Logger.log_progress, torch.save

    def log_and_kill(run, step, scalars):
        log(run, step, scalars)
        if (moment, step) == ("training", fatal_step):
            run.writer.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    def save_half_and_kill(state, file):
        save(state, file)
        if (moment, state["step"]) == ("saving", fatal_step):
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    script.Logger.log_progress, torch.save = log_and_kill, save_half_and_kill
    script.train(make_args(script))


@each_script
def test_a_run_killed_four_times_ends_like_one_never_killed(script):
    kills = [("saving", 0, None), ("training", 20, 0), ("saving", 60, 30), ("training", 110, 90)]
    for moment, step, expected_saved_step in kills:
        assert run_in_subprocess(train_until_killed, script.__name__, moment, step) == -signal.SIGKILL
        assert expected_saved_step == (load_checkpoint("run")["step"] if Path("run/checkpoint.pt").exists() else None)
    script.train(script.Args(run_dir="run"))
    uninterrupted = script.train(make_args(script, run_dir="uninterrupted"))
    assert_identical(load_training_state("run"), load_training_state(uninterrupted))
    assert read_all_scalars("run") == read_all_scalars(uninterrupted) != []
    assert not Path("run/checkpoint.tmp").exists()


@each_script
def test_resuming_preserves_metrics_that_the_user_has_added(script):
    script.train(make_args(script, total_timesteps=20))
    with script.tensorboard.SummaryWriter("run") as writer:
        writer.add_scalar("mine", 7, 20)
    script.train(script.Args(run_dir="run", total_timesteps=25))
    assert ("mine", 20, 7) in read_all_scalars("run")


@each_script
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_and_prints_a_command_that_resumes(script, number, monkeypatch, capsys):
    log = script.Logger.log_progress
    monkeypatch.setattr(
        script.Logger, "log_progress", lambda run, step, s: log(run, step, s) or step != 45 or os.kill(pid, number)
    )
    pid, handler = os.getpid(), signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        script.train(make_args(script, run_dir="it's a $run", total_timesteps=50))
    assert (stop.value.code, load_checkpoint("it's a $run")["step"]) == (128 + number, 45)
    assert signal.getsignal(number) is handler
    command = capsys.readouterr().out.split("To resume: ")[1]
    assert shlex.split(command) == [sys.executable, script.__file__, "--run-dir", "it's a $run"]
    if number == signal.SIGTERM:
        subprocess.run(command, shell=True, check=True)
        monkeypatch.setattr(script.Logger, "log_progress", log)
        assert_identical(
            load_training_state("it's a $run"), load_training_state(script.train(make_args(script, total_timesteps=50)))
        )


@each_script
def test_a_ctrl_c_that_ends_the_compiler_too_gives_no_traceback(script, monkeypatch, capsys):
    def interrupted_compiler(*_, **__):
        os.kill(os.getpid(), signal.SIGINT)
        raise RuntimeError("C++ compile error")

    monkeypatch.setattr(script.Adam if hasattr(script, "Adam") else script.LaProp, "minimize", interrupted_compiler)
    assert get_exit_status(script.train, make_args(script)) == 130
    assert "To resume" in capsys.readouterr().out


@each_script
def test_a_directory_has_one_writer_and_default_directories_never_collide(script):
    Path("run").mkdir()
    with filelock.FileLock("run/lock"), pytest.raises(script.UsageError, match="another process"):
        script.train(make_args(script))
    assert not list(Path("run").glob("events.*"))
    first, second = (script.Checkpointer(None, make_args(script, run_dir=None)) for _ in range(2))
    assert first.run_dir != second.run_dir


def resume_on_a_full_disk(name):
    sys.stderr = Path("stderr").open("w", buffering=1)  # noqa: SIM115
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    sys.argv = [name, "--run-dir", "run", "--total-timesteps", "25"]
    importlib.import_module(name).main()


@each_script
def test_a_full_disk_is_named_and_preserves_the_checkpoint(script):
    script.train(make_args(script, total_timesteps=20))
    before = Path("run/checkpoint.pt").read_bytes()
    assert run_in_subprocess(resume_on_a_full_disk, script.__name__) == 1
    assert re.fullmatch(r"error: .*File too large\. The last checkpoint is intact\.\n", Path("stderr").read_text())
    assert Path("run/checkpoint.pt").read_bytes() == before
    assert not Path("run/checkpoint.tmp").exists()


@each_script
@pytest.mark.parametrize("damage", ["truncated", "one bit", "empty"])
def test_a_damaged_checkpoint_is_rejected_and_left_as_it_is(script, damage, monkeypatch, capsys):
    args = make_args(script, total_timesteps=20)
    path = script.train(args) / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    weights = max(load_checkpoint("run")["learner"].values(), key=lambda x: x.numel() if torch.is_tensor(x) else 0)
    data[data.index(weights.numpy().tobytes())] ^= 1
    data = {"truncated": data[:-100], "one bit": data, "empty": b""}[damage]
    path.write_bytes(data)
    monkeypatch.setattr(sys, "argv", ["script", *to_argv(args)])
    assert get_exit_status(script.main) == 2
    assert capsys.readouterr().err.startswith("error: cannot read run/checkpoint.pt")
    assert path.read_bytes() == data


class NonFiniteEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, obs=0.0, reward=0.0):
        self.non_finite_values = obs, reward

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        obs, reward = self.non_finite_values if self.steps == 42 else (0, 0)
        return np.float32([obs]), reward, False, False, {}


NON_FINITE_ENVS = [
    ("observation", register_env(NonFiniteEnv, "NaN", obs=np.nan)),
    ("reward", register_env(NonFiniteEnv, "Inf", reward=np.inf)),
]


@each_script
@pytest.mark.parametrize(("name", "env_id"), NON_FINITE_ENVS)
def test_a_nan_from_the_environment_is_named_and_preserves_the_checkpoint(script, name, env_id):
    with pytest.raises(FloatingPointError, match=f"the environment's {name} is NaN or infinite"):
        script.train(make_args(script, env_id=env_id, eval_episodes=0))
    assert load_checkpoint("run")["step"] == 30


@each_script
@pytest.mark.parametrize("intervals", [{}, {"log_every": 0}, {"log_every": 0, "checkpoint_every": 1}])
def test_a_loss_that_diverges_is_named_and_preserves_the_checkpoint(script, intervals, monkeypatch):
    script.train(make_args(script, total_timesteps=30))
    optimizer = getattr(script, "Adam", None) or script.LaProp
    minimize = optimizer.minimize
    monkeypatch.setattr(optimizer, "minimize", lambda self, loss, *rest: minimize(self, loss * np.inf, *rest))
    with pytest.raises(FloatingPointError, match="loss"):
        script.train(script.Args(run_dir="run", total_timesteps=90, **intervals))
    assert all(weight.isfinite().all() for weight in tree_leaves(load_checkpoint("run")["learner"]))


@each_script
@pytest.mark.parametrize(("name", "env_id"), NON_FINITE_ENVS)
def test_a_nan_in_evaluation_is_named_and_the_run_is_saved_first(script, name, env_id):
    with pytest.raises(FloatingPointError, match=f"(?s)the environment's {name} is NaN.*evaluation at step 20"):
        script.train(make_args(script, env_id=env_id, total_timesteps=20))
    assert load_checkpoint("run")["step"] == 20


@each_script
def test_the_lock_is_held_while_the_checkpoint_is_read(script, monkeypatch):
    script.train(make_args(script, total_timesteps=20))
    read_checkpoint, read_count = script.read_checkpoint, []

    def read_if_locked(run_dir):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock("run/lock").acquire(blocking=False)
        read_count.append(1)
        return read_checkpoint(run_dir)

    monkeypatch.setattr(script, "read_checkpoint", read_if_locked)
    monkeypatch.setattr(sys, "argv", ["script", "--run-dir", "run", "--total-timesteps", "25"])
    monkeypatch.setattr(script, "disable_malloc_trim", lambda: None, raising=False)
    script.main()
    assert read_count == [1, 1]  # the checkpoint and best_agent.pt


@each_script
def test_a_run_that_another_process_created_during_startup_is_not_overwritten(script, monkeypatch):
    check_memory = script.check_memory

    def train_other_run(*_):
        monkeypatch.setattr(script, "check_memory", check_memory)
        script.train(make_args(script, total_timesteps=25))

    monkeypatch.setattr(script, "check_memory", train_other_run)
    with pytest.raises(script.UsageError, match="another process"):
        script.train(make_args(script, total_timesteps=20))
    assert load_checkpoint("run")["step"] == 25


def train_with_signals(name, signals, ignore_hangup=False):
    script = importlib.import_module(name)
    log_progress = script.Logger.log_progress
    signal.signal(signal.SIGHUP, signal.SIG_IGN if ignore_hangup else signal.SIG_DFL)

    def log_and_signal(logger, step, metrics):
        if step == 20:
            for number in signals:
                signal.raise_signal(number)
            sys.stdout = open("/dev/full", "w")  # noqa: SIM115 (every write fails, as on a closed terminal)
            logger.printed_time = -np.inf
        log_progress(logger, step, metrics)

    script.Logger.log_progress = log_and_signal
    try:
        script.train(make_args(script, total_timesteps=25))
    finally:
        sys.stdout = sys.__stdout__


@each_script
@pytest.mark.parametrize(
    ("signals", "ignore_hangup", "expected"),
    [
        ([signal.SIGUSR1, signal.SIGTERM], False, (-signal.SIGTERM, 0)),
        ([signal.SIGHUP, signal.SIGHUP], False, (128 + signal.SIGHUP, 20)),
        ([signal.SIGHUP], True, (0, 25)),
    ],
    ids=["second signal", "closed terminal", "nohup"],
)
def test_signal_sequences(script, signals, ignore_hangup, expected):
    exit_status = run_in_subprocess(train_with_signals, script.__name__, signals, ignore_hangup)
    assert (exit_status, load_checkpoint("run")["step"]) == expected
