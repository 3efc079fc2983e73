import gymnasium as gym
import numpy as np
import torch

from alh_td3 import Agent, Args, Learner, ReplayBuffer, SpaceAdapter, make_env
from support import register_env


class CounterEnv(gym.Env):
    """Observes its step count, and can terminate or return a NaN reward at a given step."""

    def __init__(self, ends_at=None, nan_at=None, observation_space=None, action_space=None):
        self.observation_space = observation_space or gym.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = action_space or gym.spaces.Box(-1, 1, (1,))
        self.ends_at, self.nan_at = ends_at, nan_at

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        reward = np.nan if self.steps == self.nan_at else float(action.sum())
        return np.array([self.steps], np.float32), reward, self.steps == self.ends_at, False, {}


COUNTER = register_env(CounterEnv, max_episode_steps=3)


def make_small_args(**overrides):
    """A run of a few seconds."""
    defaults = {"env_id": "Pendulum-v1", "total_timesteps": 260, "learning_starts": 100, "hidden_size": 16}
    defaults |= {"batch_size": 16, "eval_episodes": 1, "log_every": 50, "compile": False, "cuda": False}
    return Args(**defaults | overrides)


def make_learner(dtype=torch.float32, **overrides):
    args = make_small_args(**overrides)
    agent = Agent(args, SpaceAdapter(make_env(args)))
    agent.normalizer.scale.fill_(1)  # the identity, until its first update
    return Learner(args, agent, dtype)


def make_random_replay(device="cpu"):
    """A full buffer with Pendulum's sizes."""
    replay = ReplayBuffer(500, 3, 1, torch.device(device))
    replay.storage.normal_()[:, -2].bernoulli_(0.1)
    replay.storage[:, -1] = torch.arange(500) % 7
    replay.insert_count = 500
    return replay


def clone_state_dict(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}
