"""MultiNormEnv, the toy environment of "Augmenting Decision with Hypothesis in Reinforcement Learning" (ICML 2024).

Paper: https://proceedings.mlr.press/v235/quang24a.html

The agent moves along a line. The reward has a local maximum at 240, the global one at 480, and is negative elsewhere.
Importing this file registers two Gymnasium ids:

    MultiNormEnv-v0          starts anywhere on the line; the best mean return is 36.0
    MultiNormEnvBiased-v0    starts near the local maximum, so the global one has to be discovered
"""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

LENGTH = 600.0
MAX_MOVE = 6.0
CENTERS = np.linspace(0.0, LENGTH, 6)
WEIGHTS = np.array([-81.0, -27.0, 3.0, -9.0, 27.0, -81.0])
WIDTH = 20.0

Vector = NDArray[np.float32]


def compute_reward(position: ArrayLike, weights: NDArray[np.float64] = WEIGHTS) -> NDArray[np.float64]:
    """r(s) = Σ w_i · N(s; μ_i, 20), for one position or an array of them."""
    z = (np.asarray(position)[..., None] - CENTERS) / WIDTH
    return np.exp(-0.5 * z * z) @ weights / (WIDTH * np.sqrt(2 * np.pi))


class MultiNormEnv(gym.Env[Vector, Vector]):
    """A position in [0, 600], moved by up to 6 a step. Leaving that range terminates the episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, starts: tuple[float, float] = (0.0, LENGTH), render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Box(0.0, LENGTH, (1,), np.float32)
        self.action_space = gym.spaces.Box(-MAX_MOVE, MAX_MOVE, (1,), np.float32)
        self.starts = starts
        self.weights = WEIGHTS
        self.render_mode = render_mode
        self.position = starts[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Vector, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(*self.starts)
        return np.array([self.position], np.float32), {}

    def step(self, action: Vector) -> tuple[Vector, float, bool, bool, dict[str, Any]]:
        next_position = self.position + min(max(np.asarray(action).item(), -MAX_MOVE), MAX_MOVE)
        self.position = min(max(next_position, 0.0), LENGTH)  # the last observation too must lie in the space
        out_of_bounds = not 0.0 <= next_position <= LENGTH
        reward = float(compute_reward(next_position, self.weights))
        return np.array([self.position], np.float32), reward, out_of_bounds, False, {}

    def render(self) -> Any:
        """The reward curve, green where positive and gray where negative, with the agent as a red dot."""
        if self.render_mode is None:
            return None
        y, x = np.ogrid[:240, : int(LENGTH)]
        zero_y = 70
        pixels_per_reward = 100
        curve_y = zero_y - pixels_per_reward * compute_reward(x, self.weights)
        frame = np.full((y.size, x.size, 3), 255, np.uint8)
        frame[(curve_y <= y) & (y <= zero_y)] = (80, 170, 110)
        frame[(zero_y <= y) & (y <= curve_y)] = (150, 155, 165)
        agent_y = zero_y - pixels_per_reward * compute_reward(self.position, self.weights)
        frame[np.hypot(x - self.position, y - agent_y) <= 6] = (220, 50, 50)
        return frame


gym.register("MultiNormEnv-v0", f"{__name__}:MultiNormEnv", max_episode_steps=100)
gym.register("MultiNormEnvBiased-v0", f"{__name__}:MultiNormEnv", max_episode_steps=100, kwargs={"starts": (200, 260)})
