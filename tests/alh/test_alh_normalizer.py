import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alh_support import make_small_args
from alh_td3 import NORMALIZED_STATE_BOUND, NORMALIZED_STATE_STD, Normalizer, train
from support import read_scalars, register_env


class ReachOriginEnv(gym.Env):
    """A point moves to the origin in 50 steps. Standing still earns about −38."""

    action_space = gym.spaces.Box(-0.1, 0.1, (2,))

    def __init__(self, bound=np.inf, offset=0, scale=1, dtype=np.float32):
        self.observation_space = gym.spaces.Box(-bound, bound, (2,), dtype)
        self.get_observation = lambda: dtype(offset + scale * self.position)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        return self.get_observation(), {}

    def step(self, action):
        self.position = (self.position + action).clip(-1, 1)
        return self.get_observation(), -np.linalg.norm(self.position), False, False, {}


def test_learning_depends_on_neither_bounds_nor_units():
    units = [{}, {"bound": 1000}, {"offset": 1e-3, "scale": 1e-6}, {"offset": 1e12, "scale": 100, "dtype": np.float64}]
    overrides = {"learning_starts": 500, "total_timesteps": 2000, "learning_rate": 3e-3, "batch_size": 64}
    returns = []
    for i, kwargs in enumerate(units):
        env_id = register_env(ReachOriginEnv, f"ReachOrigin{i}", 50, **kwargs)
        run = train(make_small_args(env_id=env_id, **overrides, gamma=0.9, eval_episodes=10, log_every=0))
        returns.append(read_scalars(run, "eval/episodic_return")[-1][1])
    assert returns[0] == returns[1] > -8
    assert returns[2:] == pytest.approx([returns[0]] * 2, abs=1.5)


@given(st.integers(1, 5), st.floats(-100, 100), st.floats(0.1, 100))
def test_the_statistics_are_those_of_all_batches(batch_count, offset, scale):
    batches = offset + scale * (torch.randn(batch_count, 8, 2) + torch.arange(batch_count)[:, None, None])
    normalizer = Normalizer(2)
    for batch in batches:
        normalizer.update(batch)
    states = batches.flatten(0, 1).double()
    expected = NORMALIZED_STATE_STD * (states - states.mean(0)) / states.std(0, correction=0)
    torch.testing.assert_close(normalizer(batches).flatten(0, 1), expected.float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_an_entry_that_is_constant_during_warm_up_is_bounded_and_then_scaled(unit):
    normalizer = Normalizer(1)
    for _ in range(3):
        normalizer.update(torch.full((256, 1), 0.1 * unit))
    probes = torch.tensor([[0.1 * unit], [0.5 * unit]])
    assert normalizer(probes).flatten().tolist() == [0, NORMALIZED_STATE_BOUND]
    for _ in range(3):
        normalizer.update(torch.full((256, 1), 0.5 * unit))
    assert normalizer(probes).flatten().tolist() == pytest.approx(
        [-NORMALIZED_STATE_STD, NORMALIZED_STATE_STD], rel=1e-4
    )
