import gymnasium as gym
import numpy as np
import pytest

from dreamer_support import IMAGE, make_box
from dreamerv3_xp import SIZES, Args, Size, train
from support import read_scalars, register_env


class MemoryEnv(gym.Env):
    """Shows a sign once. Five rewards are action · sign. The best mean return is 2.5, or 0.5 without memory."""

    observation_space, action_space = make_box(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.steps = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([0]), action * self.sign, self.steps == 5, False, {}


class SquareEnv(gym.Env):
    """Action 1 earns 1 if a square is on the right, else −1. The best mean return is 5, and 0 without the image."""

    observation_space, action_space = IMAGE, gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_frame(), {}

    def draw_frame(self):
        self.side = self.np_random.choice([-1, 1])
        frame = np.zeros(IMAGE.shape, np.uint8)
        frame[24:40, 24 + 16 * self.side : 40 + 16 * self.side] = 255
        return frame

    def step(self, action):
        reward = action * self.side
        return self.draw_frame(), reward, False, False, {}


@pytest.fixture
def train_and_evaluate(monkeypatch):
    monkeypatch.setitem(SIZES, "1m", Size(deter=128, hidden=32, units=32, classes=4, depth=2, stoch=4))

    def train_and_evaluate(**overrides):
        fast = {"size": "1m", "learning_rate": 2e-3, "warmup_updates": 20, "horizon": 2, "entropy_weight": 0.05}
        run = train(
            Args(**fast, **overrides, eval_episodes=200, compile=False, cuda=False, threads=1, precision="float32")
        )
        return read_scalars(run, "eval/episodic_return")[-1][1]

    return train_and_evaluate


def test_a_task_that_needs_memory_is_learned(train_and_evaluate):
    assert (
        train_and_evaluate(
            env_id=register_env(MemoryEnv), batch_length=6, num_envs=16, train_ratio=8, total_timesteps=7200
        )
        > 1.75
    )


def test_a_task_is_learned_from_pixels(train_and_evaluate):
    env_id = register_env(SquareEnv, max_episode_steps=10)
    assert train_and_evaluate(env_id=env_id, batch_size=8, batch_length=3, train_ratio=24, total_timesteps=500) > 3.5
