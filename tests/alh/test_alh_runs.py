import os
import random

import numpy as np
import pytest
import torch

from alh_support import CounterEnv, make_small_args
from alh_td3 import Args, UsageError, configure_torch, load_agent, make_env, train
from support import (
    assert_identical,
    assert_video_shows_motion,
    load_checkpoint,
    needs_cuda,
    read_events,
    read_scalars,
    register_env,
    run_script,
)

FLAGS = "--env-id Pendulum-v1 --learning-starts 1e2 --hidden-size 16 --batch-size 16 --eval-episodes 1 --no-cuda"


class GlobalRngEnv(CounterEnv):
    """Uses the global generators, as many custom environments do."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + np.random.rand() + random.random(), *rest


GLOBAL_RNG_ENV = register_env(GlobalRngEnv, max_episode_steps=37)


def load_training_state(run_dir):
    return {key: load_checkpoint(run_dir)[key] for key in ("learner", "replay", "random")}


@pytest.mark.parametrize(
    ("core_count", "overrides", "expected"),
    [(1, {}, 1), (2, {}, 2), (16, {}, 4), (16, {"hidden_size": 64, "batch_size": 128}, 1), (2, {"threads": 3}, 3)],
)
def test_the_thread_count_follows_the_cores_and_the_sizes(core_count, overrides, expected):
    torch.set_num_threads(core_count)
    configure_torch(Args(cuda=False, compile=False, **overrides))
    assert torch.get_num_threads() == expected


def test_the_seed_determines_the_losses():
    one, again, other = (read_scalars(train(make_small_args(seed=seed)), "losses/qf_loss") for seed in (1, 1, 2))
    assert one == again != other


@pytest.mark.parametrize("env_id", ["Pendulum-v1", GLOBAL_RNG_ENV])
def test_evaluating_and_logging_never_change_training(env_id):
    logged_run = train(make_small_args(env_id=env_id, eval_every=70, eval_episodes=2, log_every=7))
    assert_identical(
        load_training_state(logged_run),
        load_training_state(train(make_small_args(env_id=env_id, eval_episodes=0, log_every=0))),
    )


def test_batched_evaluation_matches_sequential_evaluation():
    args = make_small_args(env_id="Hopper-v4", eval_episodes=23)
    run = train(args)
    agent, env, seeds, total = load_agent(run), make_env(args), random.Random(args.seed), 0.0
    for _ in range(23):
        agent.reset()
        obs, reward, ends = env.reset(seed=seeds.getrandbits(31))[0], 0.0, []
        while not any(ends):
            obs, reward, *ends, _ = env.step(agent.act(obs, reward))
            total += reward
    assert read_scalars(run, "eval/episodic_return") == [(260, pytest.approx(total / 23, rel=1e-4))]


@pytest.mark.parametrize(
    "overrides",
    [
        {"env_id": "Hopper-v4", "buffer_size": 90},
        {"variant": "td3"},
        {"detach": False},
        {"context": "episode", "buffer_size": 90},
        {"env_id": GLOBAL_RNG_ENV},
    ],
)
def test_resumed_run_matches_uninterrupted_run(overrides):
    run = train(make_small_args(**overrides, total_timesteps=173))
    train(Args(run_dir=run, total_timesteps=260))
    assert_identical(load_training_state(run), load_training_state(train(make_small_args(**overrides))))


@pytest.mark.parametrize("overrides", [{"eval_only": True, "total_timesteps": 999}, {}])
def test_eval_only_and_a_finished_run_evaluate_and_change_nothing(overrides, capsys):
    run = train(make_small_args())
    printed = capsys.readouterr().out.splitlines()[-2:]
    files = {path: path.read_bytes() for path in run.iterdir()}
    train(Args(run_dir=run, **overrides))
    assert capsys.readouterr().out.splitlines()[-2:] == printed
    assert {path: path.read_bytes() for path in run.iterdir()} == files


def test_the_metrics_and_the_video():
    run = train(make_small_args(env_id="MultiNormEnv-v0", capture_video=True, exploration_noise=0.5))
    losses = ["qf1_values", "qf2_values", "qf1_loss", "qf2_loss", "qf_loss", "actor_loss", "hypothesis_loss"]
    assert set(read_events(run).Tags()["scalars"]) == {
        *("charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/episodic_return"),
        *("hypothesis/validity", "hypothesis/robustness", "hypothesis/spread"),
        *(f"losses/{name}" for name in losses),
    }
    assert [step for step, _ in read_scalars(run, "charts/SPS")] == [50, 100, 150, 200, 250, 260]
    assert b"torch" in read_events(run).Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0]
    assert_video_shows_motion(run / "videos" / "260.gif")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gamma": 1.5}, "--gamma"),
        ({"tau": float("nan")}, "--tau"),
        ({"batch_size": 0}, "--batch-size"),
        ({"seed": -1}, "--seed"),
        ({"buffer_size": 2.5}, "--buffer-size.*integer.*got 2.5"),
        ({"variant": "ALH"}, "--variant.*'alh-a', 'alh-g' or 'td3'"),
        ({"learning_starts": 260}, "--learning-starts"),
        ({"buffer_size": 1e13, "total_timesteps": 1e13}, "GiB"),
        ({"hidden_size": 1e6}, "GiB.*--hidden-size 1000000"),
        ({"batch_size": 1e12}, "GiB.*--batch-size 1000000000000"),
        ({"eval_only": True}, "--run-dir"),
    ],
)
def test_bad_arguments_are_named(overrides, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(make_small_args(**overrides))
    assert not list(tmp_path.iterdir())


def test_the_command_line_rejects_without_a_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("import gymnasium as g; g.register('Mine-v0', g.spec('CartPole-v1').entry_point)")
    result = run_script("alh_td3.py", "--env-id mine:Mine-v0", tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("error: TD3 needs continuous actions")


def test_a_machine_without_a_compiler_trains_with_a_notice(tmp_path):
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = run_script("alh_td3.py", f"{FLAGS} --total_timesteps 1_20 --run-dir run/", tmp_path, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("uncompiled") == 1
    assert load_checkpoint(tmp_path / "run")["step"] == 120


@needs_cuda
def test_a_run_moves_between_gpu_and_cpu():
    run = train(make_small_args(cuda=True, compile=True))
    train(Args(run_dir=run, total_timesteps=300, cuda=False, compile=False))
    train(Args(run_dir=run, total_timesteps=340, cuda=True))
    assert torch.load(run / "checkpoint.pt")["replay"].is_cuda
