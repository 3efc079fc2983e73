import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from hypothesis import given
from hypothesis import strategies as st

from alh_support import COUNTER, CounterEnv, make_small_args
from alh_td3 import ReplayBuffer, SpaceAdapter, UsageError, load_agent, make_env, train
from support import load_checkpoint, register_env

ASYMMETRIC_BOX = Box(np.float32([0, -10, 2]), np.float32([1, 30, 2]))


@pytest.mark.parametrize(("env_id", "ends"), [(COUNTER, 0), (register_env(CounterEnv, "Ending", 3, ends_at=3), 1)])
def test_only_a_termination_is_stored_as_terminal_and_with_the_final_observation(env_id, ends):
    rows = load_checkpoint(train(make_small_args(env_id=env_id, learning_starts=3, total_timesteps=6)))["replay"]
    assert rows[:, [0, 3, 4]].tolist() == [[0, 1, 0], [1, 2, 0], [2, 3, ends]] * 2
    assert rows[:, 2].tolist() == rows[:, 1].tolist()  # CounterEnv returns as its reward the action that it received


def test_asymmetric_bounds_by_hand():
    adapter = SpaceAdapter(CounterEnv(action_space=ASYMMETRIC_BOX))
    assert adapter.to_env_action(np.array([-1, -1, -1])).tolist() == [0, -10, 2]
    assert adapter.to_env_action(np.array([0.5, 0.1, 1])).tolist() == [0.75, 12, 2]


@given(st.floats(-1e3, 1e3, width=32), st.floats(0.125, 1e3, width=32), st.floats(-1, 1))
def test_actions_stay_in_any_bounds_and_are_linear(low, width, unit):
    space = Box(low, low + width, (1, 1))
    action = SpaceAdapter(CounterEnv(action_space=space)).to_env_action(np.array([unit]))
    assert action in space
    assert 2 * (action.item() - low) / width - 1 == pytest.approx(unit, abs=2e-3)


def test_zero_warm_up_is_zero_for_the_environment_and_noise_stays_in_bounds():
    env_id = register_env(CounterEnv, "Asymmetric", 5, action_space=ASYMMETRIC_BOX)
    rows = load_checkpoint(train(make_small_args(env_id=env_id, warmup_actions="zero", exploration_noise=3.0)))[
        "replay"
    ]
    assert rows[:100, 4].unique().tolist() == [2]  # the action (0, 0, 2), summed
    assert (rows[100:, 4].min(), rows[100:, 4].max()) == (-8, 33)


@given(st.integers(1, 8), st.integers(1, 30))
def test_replay_samples_exactly_the_newest_rows(capacity, steps):
    replay = ReplayBuffer(capacity, 1, 1, torch.device("cpu"))
    for step in range(steps):
        replay.add([step], [0], 0, [0], False, step)
    assert replay.sample(500)[:, 0].unique().tolist() == list(range(steps))[-capacity:]


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("CartPole-v1", "continuous actions.*dreamerv3_xp"),
        ("ALE/Boxing-v5", "Atari.*dreamerv3_xp"),
        ("BoxingNoFrameskip-v4", "Atari.*dreamerv3_xp"),
        (register_env(CounterEnv, "Unbounded", action_space=Box(-np.inf, 1, (1,))), "finite low and high"),
        (register_env(CounterEnv, "Color", observation_space=Box(0, 255, (32, 32, 3), np.uint8)), "an image"),
        (
            register_env(CounterEnv, "Grey", observation_space=Dict(a=Discrete(2), b=Box(0, 255, (32, 32), np.uint8))),
            "an image",
        ),
        (register_env(CounterEnv, "Ragged", observation_space=Sequence(Discrete(2))), "fixed size"),
        ("Hoper-v4", "Did you mean: `Hopper`"),
        ("Hopper-v3", "v4|v5|moved"),
        ("nowhere:Thing-v0", "No module named 'nowhere'"),
        ("dm_control/cartpole-nothing-v0", "no such task"),
        ("dm_control/cheeta-run-v0", "Did you mean dm_control/cheetah-run-v0"),
    ],
)
def test_unsupported_environments_are_rejected_before_any_directory_is_made(env_id, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(make_small_args(env_id=env_id))
    assert not list(tmp_path.iterdir())


def test_a_small_grid_is_a_vector():
    assert make_env(
        make_small_args(env_id=register_env(CounterEnv, "Board", observation_space=Box(0, 2, (3, 3), np.uint8)))
    )


def test_an_evaluation_environment_of_another_size_is_rejected():
    with pytest.raises(UsageError, match="--eval-env-id"):
        train(make_small_args(eval_env_id="MultiNormEnv-v0"))


@pytest.mark.parametrize("env_id", ["HalfCheetah-v4", "dm_control/ball_in_cup-catch-v0", "MultiNormEnvBiased-v0"])
def test_a_loaded_agent_plays_and_no_other_file_is_created(env_id, tmp_path):
    args = make_small_args(env_id=env_id, eval_episodes=0)
    agent, env = load_agent(train(args)), make_env(args)
    obs, reward = env.reset(seed=0)[0], 0.0
    agent.reset()
    for _ in range(3):
        action = agent.act(obs, reward)
        assert action in env.action_space
        obs, reward, *_ = env.step(action)
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(list(tmp_path.glob("runs/*/checkpoint.pt"))) == 1


def test_an_ordinary_id_gives_what_gym_make_gives():
    assert str(make_env(make_small_args())) == str(gym.make("Pendulum-v1"))
