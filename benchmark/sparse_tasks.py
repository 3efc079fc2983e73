"""Small tasks with sparse rewards, for comparing DreamerV3 with its XP extensions on a CPU.

python dreamerv3_xp.py --env-id benchmark.sparse_tasks:Room-v0
"""

from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv


class SparsePendulum(PendulumEnv):
    """Pendulum-v1 with a reward of 1 within 18° of upright, and 0 otherwise."""

    def step(self, u: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, terminated, truncated, info = super().step(u)
        return obs, float(obs[0] > 0.95), terminated, truncated, info


class Corridor(gym.Env[Any, Any]):
    """Positions 0 to 12, with the start at 2. Both ends are terminal: 0 pays 1, and 12 pays 10."""

    DIRECTIONS = (1, 1, -1, 1, -1, -1, 1, -1, 1, 1, -1, 1)  # of action 2, so that repeating one action gets nowhere

    observation_space = gym.spaces.Discrete(13)
    action_space = gym.spaces.Discrete(3)  # action 1 stays

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = 2
        return self.position, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position += (action - 1) * self.DIRECTIONS[self.position]
        reward = {0: 1.0, 12: 10.0}.get(self.position, 0.0)
        return self.position, reward, reward > 0, False, {}


gym.register("SparsePendulum-v0", f"{__name__}:SparsePendulum", max_episode_steps=200)
gym.register("Corridor-v0", f"{__name__}:Corridor", max_episode_steps=25)

# FrozenLake-v1 without holes or slipping: a 5×5 room with a terminal reward of 1 in its far corner.
ROOM = {"desc": ["SFFFF", "FFFFF", "FFFFF", "FFFFF", "FFFFG"], "is_slippery": False}
gym.register("Room-v0", gym.spec("FrozenLake-v1").entry_point, max_episode_steps=25, kwargs=ROOM)
