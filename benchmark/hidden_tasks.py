"""Tasks whose reward depends on a parameter that is sampled per episode and is not observed.

python alh_td3.py --env-id benchmark.hidden_tasks:PointDirection-v0 --context episode

Each task NAME-v0 has a twin NAMEOracle-v0, whose observation includes the parameter.
"""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v4 import HalfCheetahEnv

from multinorm_env import MultiNormEnv


class PointDirection(gym.Env[Any, Any]):
    """A point in the plane. The reward is u · action for a unit vector u, so 50 steps earn at most 63.7 on average."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.parameter = np.array([np.cos(angle), np.sin(angle)])
        self.position = np.zeros(2, np.float32)
        return self.position, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position = self.position + np.float32(0.1) * action
        return self.position, float(self.parameter @ action), False, False, {}


class TwoPeaks(MultiNormEnv):
    """The toy, with peaks at 240 and 360 and starts between them. Which of the two is high is sampled per episode."""

    WEIGHTS = np.array([[-81, -27, 3, 27, -27, -81], [-81, -27, 27, 3, -27, -81]], float)

    def __init__(self) -> None:
        super().__init__(starts=(240, 360))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed)
        self.parameter = self.np_random.integers(2)
        self.weights = self.WEIGHTS[self.parameter]
        return obs, info


class CheetahDirection(HalfCheetahEnv):
    """HalfCheetah-v4, rewarded for running either forward or backward."""

    def reset_model(self) -> Any:
        self.parameter = self.sample_parameter()
        return super().reset_model()

    def sample_parameter(self) -> float:
        return float(self.np_random.choice([-1, 1]))

    def compute_task_reward(self, velocity: float) -> float:
        return self.parameter * velocity

    def step(self, action: Any) -> Any:
        obs, _, terminated, truncated, info = super().step(action)
        return obs, self.compute_task_reward(info["x_velocity"]) + info["reward_ctrl"], terminated, truncated, info


class CheetahVelocity(CheetahDirection):
    """HalfCheetah-v4, penalized by its distance from a target velocity between 0 and 3."""

    def sample_parameter(self) -> float:
        return float(self.np_random.uniform(0, 3))

    def compute_task_reward(self, velocity: float) -> float:
        return -abs(velocity - self.parameter)


class RevealParameter(gym.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def observation(self, observation: Any) -> Any:
        return np.append(observation, self.get_wrapper_attr("parameter")).astype(np.float32)


def make_oracle(task: Any, **kwargs: Any) -> gym.Env[Any, Any]:
    return RevealParameter(task(**kwargs))


for task, step_count in (PointDirection, 50), (TwoPeaks, 100), (CheetahDirection, 200), (CheetahVelocity, 200):
    gym.register(f"{task.__name__}-v0", f"{__name__}:{task.__name__}", max_episode_steps=step_count)
    gym.register(f"{task.__name__}Oracle-v0", partial(make_oracle, task), max_episode_steps=step_count)
