import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from multinorm_env import compute_reward


def make_env_at(position, **options):
    env = gym.make("MultiNormEnv-v0", starts=(position, position), **options)
    env.reset(seed=0)
    return env


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("env_id", ["MultiNormEnv-v0", "MultiNormEnvBiased-v0"])
def test_passes_gymnasiums_checker(env_id):
    check_env(gym.make(env_id, render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize(("env_id", "low", "high"), [("MultiNormEnv-v0", 0, 600), ("MultiNormEnvBiased-v0", 200, 260)])
def test_starts_cover_their_range(env_id, low, high):
    env = gym.make(env_id)
    starts = [env.reset(seed=seed)[0].item() for seed in range(500)]
    assert low <= min(starts) < low + 5
    assert high - 5 < max(starts) <= high


def test_a_move_is_clipped_and_rewarded_where_it_lands():
    obs, reward, terminated, truncated, _ = make_env_at(474).step(np.array([50.0]))
    assert (obs.item(), terminated, truncated) == (480, False, False)
    assert reward == pytest.approx(27 / (20 * 2.5066283), abs=1e-6)


@pytest.mark.parametrize(("start", "move", "ends"), [(2, -3, True), (598, 3, True), (597, 3, False)])
def test_leaving_the_line_ends_the_episode(start, move, ends):
    env = make_env_at(start)
    obs, _, terminated, _, _ = env.step(np.array([move], np.float32))
    assert terminated == ends
    assert obs in env.observation_space


def test_the_time_limit_is_100_steps():
    env = make_env_at(300)
    assert [env.step(np.zeros(1))[3] for _ in range(100)] == [False] * 99 + [True]


def test_dynamic_programming_gives_the_documented_optimum():
    position = np.arange(0, 600.5, 0.5)
    reached = position[:, None] + np.arange(-6, 6.5, 0.5)
    inside, value = (reached >= 0) & (reached <= 600), np.zeros(len(position))
    for _ in range(100):
        value = (compute_reward(reached) + inside * np.interp(reached, position, value)).max(axis=1)
    assert value.mean() == pytest.approx(36.0, abs=0.1)
    assert value[400:521].mean() == pytest.approx(32.7, abs=0.1)


def test_the_picture_shows_the_agent_on_the_peak():
    rows, columns = np.nonzero((make_env_at(480, render_mode="rgb_array").render() == (220, 50, 50)).all(axis=-1))
    assert columns.mean() == pytest.approx(480)
    assert rows.mean() == pytest.approx(70 - 54, abs=1)
