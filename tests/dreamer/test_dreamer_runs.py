import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import dreamerv3_xp
from dreamer_support import DREAMERV3_LOSSES, IMAGE, make_box, make_learner, make_random_batch, make_small_args
from dreamerv3_xp import Args, UsageError, load_agent, predict_open_loop_video, train
from support import (
    assert_identical,
    assert_video_shows_motion,
    load_checkpoint,
    needs_cuda,
    read_events,
    read_scalars,
    run_script,
)


def load_training_state(run_dir):
    return {
        key: load_checkpoint(run_dir)[key]
        for key in ("learner", "replay", "online", "scales", "schedule", "rollout", "random")
    }


def test_the_seed_determines_the_losses():
    one, again, other = (
        read_scalars(train(make_small_args(seed=seed, log_every=10)), "losses/rec") for seed in (1, 1, 2)
    )
    assert one == again != other


def test_evaluation_and_video_prediction_never_change_training():
    toy = {"env_id": "MultiNormEnv-v0", "obs": "pixels"}
    logged_run = train(make_small_args(**toy, eval_every=25, eval_episodes=1, log_every=7))
    assert_identical(load_training_state(logged_run), load_training_state(train(make_small_args(**toy, eval_every=0))))


@pytest.mark.parametrize(
    "overrides",
    [
        {"num_envs": 3, "buffer_size": 9},
        {"replay": "uniform", "intrinsic": "none"},
        {"env_id": "FrozenLake-v1", "action_repeat": 50, "intrinsic": "slope"},
        {"env_id": "ALE/Boxing-v5", "sticky_actions": True},
        {"env_id": "dm_control/reacher-hard-v0", "obs": "state", "precision": "bfloat16"},
    ],
)
def test_resumed_run_matches_uninterrupted_run(overrides):
    run = train(make_small_args(**overrides, total_timesteps=37))
    train(Args(run_dir=run, total_timesteps=70))
    assert_identical(
        load_training_state(run), load_training_state(train(make_small_args(**overrides, total_timesteps=70)))
    )


def test_a_resumed_run_rejects_new_arguments():
    run = train(make_small_args())
    with pytest.raises(UsageError, match="--num-envs is 1"):
        train(Args(run_dir=run, num_envs=2))


def test_acting_step_by_step_equals_filtering_the_whole_episode():
    agent, episode = make_learner(make_box(3), make_box(2)).agent, torch.randn(5, 1, 3)
    agent.act(np.ones(3))
    agent.reset()
    states, actions = [], [torch.ones(1, 2)]
    for obs in episode:
        agent.act(obs[0].numpy(), deterministic=True)
        states.append(agent.episode_state[:, :48])
        actions.append(agent.episode_state[:, 48:])
    embeds, is_first = agent.encoder(episode, None), torch.arange(5)[:, None] == 0
    actual, _ = agent.rssm.observe(torch.ones(1, 48), torch.stack(actions[:-1]), embeds, is_first, deterministic=True)
    torch.testing.assert_close(actual, torch.stack(states))


def test_a_loaded_agent_has_the_trained_weights_and_samples():
    run = train(make_small_args())
    agent = load_agent(run)
    assert_identical(agent.rssm.gates.weight, load_checkpoint(run)["learner"]["agent.rssm.gates.weight"])
    assert {agent.act(np.zeros(4, np.float32)) for _ in range(30)} == {0, 1}


def test_open_loop_prediction_uses_no_frame_after_the_first_quarter():
    learner = make_learner(IMAGE, make_box(2))
    learner.agent.rssm.posterior_out.weight.data *= 20  # so that a frame decides z
    rows = {key: value.numpy() for key, value in make_random_batch(learner, 9, 1).items()}
    rows |= {"action": rows.pop("previous_action"), "h": np.zeros((9, 1, 32)), "z": np.zeros((9, 1, 4))}
    replay = dreamerv3_xp.Replay({key: value[0] for key, value in rows.items()}, length=9, window=9)
    replay.rows, replay.insert_count = rows, 9
    before = predict_open_loop_video(learner.world_model, replay)
    assert (before[:, :63, :64] == rows["image"][1:, 0, :63]).all()
    rows["image"][3:] = 0
    assert (predict_open_loop_video(learner.world_model, replay)[:, 65:] == before[:, 65:]).all()
    rows["image"][2] = 0
    assert (predict_open_loop_video(learner.world_model, replay)[:, 65:] != before[:, 65:]).any()


def test_the_metrics_and_both_videos():
    run = train(
        make_small_args(
            obs="pixels", eval_episodes=11, capture_video=True, num_envs=3, total_timesteps=100, log_every=40
        )
    )
    assert set(read_events(run).Tags()["scalars"]) == {
        *("charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/episodic_return"),
        *(f"losses/{name}" for name in [*DREAMERV3_LOSSES, "ensemble"]),
        *(f"train/{name}" for name in ("entropy", "value", "grad_norm")),
        *(f"uniform/{name}" for name in ("rec", "rew", "con", "dyn", "rep")),
        *(f"xp/{name}" for name in ("intrinsic_weight", "disagreement", "reward_shift", "priority_spread")),
    }
    assert [step for step, _ in read_scalars(run, "charts/SPS")] == [42, 81, 102]
    assert read_events(run).Images("dream")[-1].encoded_image_string == (run / "dream.gif").read_bytes()
    with Image.open(run / "dream.gif") as prediction:
        assert (prediction.size, prediction.n_frames) == ((6 * 64, 2 * 64), 4)
    assert_video_shows_motion(run / "dream.gif")
    assert_video_shows_motion(run / "videos" / "102.gif")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env_id": "ALE/Krul-v5"}, "Did you mean: `Krull`"),
        ({"env_id": "ALE/Krull-v5", "obs": "state"}, "--obs auto"),
        ({"env_id": "dm_control/cup-catch-v0"}, "Did you mean dm_control/ball_in_cup-catch-v0"),
        ({"size": "3m"}, "--size.*'1m', '12m'"),
        ({"train_ratio": float("inf")}, "--train-ratio"),
        ({"value_priority": 1.5}, "--value-priority"),
        ({"intrinsic_window": 0}, "--intrinsic-window"),
        ({"num_envs": 0}, "--num-envs"),
        ({"batch_length": 1}, "--batch-length"),
        ({"horizon": 1e12}, "GiB.*--horizon 1000000000000"),
        ({"ensemble_size": 1e9}, "GiB.*--ensemble-size 1000000000"),
        ({"image_keys": ("camera",)}, "--image-keys.*camera"),
        ({"buffer_size": 7}, "--buffer-size"),
        ({"total_timesteps": 11}, r"--total-timesteps \(11\) must be >= 12"),
    ],
)
def test_bad_arguments_are_named_before_any_directory_is_made(overrides, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(make_small_args(**overrides))
    assert not list(tmp_path.iterdir())


def test_the_command_line_trains_resumes_and_evaluates(tmp_path):
    flags = "--env-id CartPole-v1 --size 1m --batch-size 2 --batch-length 4 --train-ratio 0.5 --no-compile"
    outputs = []
    for more in f"{flags} --total-timesteps 2e1", "--total-timesteps 3_0", "--eval-only":
        result = run_script("dreamerv3_xp.py", f"--run-dir run {more}", tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        outputs.append(result.stdout.splitlines())
    assert load_checkpoint("run")["step"] == 30
    assert outputs[2][-2:] == outputs[1][-2:]


@needs_cuda
def test_a_run_moves_between_gpu_and_cpu():
    run = train(make_small_args(env_id="ALE/Boxing-v5", cuda=True, compile=True, precision="auto", eval_episodes=1))
    train(Args(run_dir=run, total_timesteps=50, cuda=False, compile=False, eval_episodes=0))
    train(Args(run_dir=run, total_timesteps=60, cuda=True))
    assert torch.load(run / "checkpoint.pt")["rollout"][0].is_cuda


@pytest.mark.parametrize(("precision", "allows_tf32"), [("float32", False), ("bfloat16", True)])
def test_float32_disables_tf32_convolutions(precision, allows_tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", not allows_tf32)
    dreamerv3_xp.configure_torch(make_small_args(precision=precision))
    assert torch.backends.cudnn.allow_tf32 == allows_tf32


def test_only_the_command_line_changes_the_allocator(monkeypatch):
    calls = []
    monkeypatch.setattr(dreamerv3_xp, "disable_malloc_trim", lambda: calls.append(1))
    run = train(make_small_args())
    assert not calls
    monkeypatch.setattr("sys.argv", ["script", "--run-dir", str(run)])
    dreamerv3_xp.main()
    assert calls == [1]


def test_the_training_metrics_by_hand():
    """An untrained critic predicts 0, and an untrained actor is nearly uniform."""
    learner = make_learner(make_box(3), gym.spaces.Discrete(4))
    batch, params = make_random_batch(learner), [param for param in learner.parameters() if param.requires_grad]
    with torch.random.fork_rng():
        losses = learner(batch, torch.tensor(0.5)).losses
    total = sum({"rep": 0.1, "repval": 0.3}.get(name, 1) * loss.mean() for name, loss in losses.items())
    norm = torch.cat([grad.flatten() for grad in torch.autograd.grad(total, params)]).norm().item()
    metrics = learner.update(batch, torch.tensor(0.5)).metrics
    actual = [metrics[f"train/{name}"].item() for name in ("entropy", "value", "grad_norm")]
    assert actual == pytest.approx([np.log(4), 0, norm], rel=1e-3)
