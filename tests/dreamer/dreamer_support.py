import os
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

from dreamerv3_xp import Agent, Args, Learner, Size, SpaceAdapter, UsageError, make_env

TINY = Size(deter=32, hidden=8, units=8, classes=4, depth=2, stoch=4)
DREAMERV3_LOSSES = ["rec", "rew", "con", "dyn", "rep", "policy", "value", "repval"]
BETA = torch.tensor(0.5)
IMAGE = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)


def make_box(size):
    return gym.spaces.Box(-1, 1, (size,))


def make_adapter(observations, actions, obs="auto"):
    return SpaceAdapter(SimpleNamespace(observation_space=observations, action_space=actions), obs)


def make_small_args(**overrides):
    """A run of a few seconds."""
    defaults = {"env_id": "CartPole-v1", "size": "1m", "batch_size": 2, "batch_length": 4, "horizon": 2}
    defaults |= {"total_timesteps": 40, "train_ratio": 1, "num_envs": 1, "warmup_updates": 0, "eval_episodes": 0}
    defaults |= {"decay_steps": 50}
    return Args(**defaults | {"compile": False, "cuda": False, "threads": 1, "precision": "float32"} | overrides)


def make_learner(observations, actions, size=TINY, dtype=torch.float32, **overrides):
    return Learner(make_small_args(**overrides), Agent(size, make_adapter(observations, actions)), dtype)


def make_random_batch(learner, steps=4, sequences=2):
    agent, shape = learner.agent, (steps, sequences)
    batch = {
        key: torch.randint(256, shape + x.shape).to(torch.as_tensor(x).dtype)
        for key, x in agent.spaces.example_observation.items()
    }
    batch |= {flag: torch.rand(shape) < 0.2 for flag in ("is_first", "is_last", "is_terminal")}
    batch |= {"reward": torch.randn(shape), "previous_action": torch.randn(*shape, agent.spaces.action_size)}
    return batch | {"h": torch.rand(sequences, agent.size.deter), "z": torch.randint(4, (sequences, agent.size.stoch))}


def make_pixel_env(args):
    try:
        return make_env(args)
    except UsageError as error:
        if "cannot render" in str(error) and not os.environ.get("REQUIRE_OPENGL"):
            pytest.skip(str(error))
        raise
