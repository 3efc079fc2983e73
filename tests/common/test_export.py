"""An exported agent acts like `act`, in a process that does not import the script."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import alh_td3
import dreamerv3_xp
from common_support import each_script, make_args

PLAYER = """
import sys, torch
assert not any(name in sys.modules for name in ("alh_td3", "dreamerv3_xp"))
for name in sys.argv[1:]:
    policy = torch.export.load(f"{name}.pt2").module()
    observations, rewards, episode_state = torch.load(f"{name}.inputs")
    actions = []
    for obs, reward in zip(observations, rewards):
        action, episode_state = policy(obs, reward, episode_state, True)
        actions.append(action)
    torch.save(actions, f"{name}.actions")
"""


class RandomEnv(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), float(spaces.flatten(self.action_space, action)[0]), False, False, {}


OBSERVATIONS = {
    "camera": spaces.Box(0, 1, (3, 40, 48)),
    "lane": spaces.Discrete(3, start=1),
    "x": spaces.Box(0, 9, (2,)),
}
ACTIONS = {"gear": spaces.Discrete(4, start=-1), "torque": spaces.Box(2, 7, (2,))}
CASES = {
    "alh": (alh_td3, {}, spaces.Box(1e6, 1e6 + 1, (2, 2), np.float64), spaces.Box(2, 7, (2,))),
    "episode": (alh_td3, {"context": "episode"}, spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (1,))),
    "dreamer": (dreamerv3_xp, {}, spaces.Dict(OBSERVATIONS), spaces.Dict(ACTIONS)),
}


def repeat(value, count):
    return torch.utils._pytree.tree_map(lambda x: torch.tensor(np.array([x] * count)), value)


def test_an_exported_agent_plays_an_episode_like_act():
    expected = {}
    for name, (script, flags, *both_spaces) in CASES.items():
        env = RandomEnv(*both_spaces)
        args = make_args(script, total_timesteps=20, eval_episodes=0, learning_rate=1e-2, run_dir=name, **flags)
        agent = script.load_agent(script.train(args, env_fn=lambda env=env: env))
        steps, expected[name] = [(env.reset(seed=0)[0], 0.0)], []
        for _ in range(6):
            action = agent.act(*steps[-1], deterministic=True)
            expected[name].append(repeat(action, 3))
            steps.append(env.step(action)[:2])

        example = *repeat(steps[0], 2), agent.get_initial_state(2)
        shapes = torch.utils._pytree.tree_map(lambda _: {0: torch.export.Dim.AUTO}, example)
        torch.export.save(torch.export.export(agent, (*example, True), dynamic_shapes=(*shapes, None)), f"{name}.pt2")
        torch.save((*zip(*repeat(steps[:-1], 3), strict=True), agent.get_initial_state(3)), f"{name}.inputs")

    subprocess.run([sys.executable, "-I", "-c", PLAYER, *CASES], check=True)
    for name, actions in expected.items():
        torch.testing.assert_close(torch.load(f"{name}.actions"), actions, check_dtype=False, rtol=1e-5, atol=1e-5)


@each_script
def test_deterministic_actions_repeat_and_sampled_ones_do_not(script):
    agent = script.load_agent(script.train(make_args(script, total_timesteps=20)))

    def count_actions(**options):
        return len({agent.reset() or agent.act(np.float32([300]), 0.0, **options).item() for _ in range(8)})

    rng_state = torch.get_rng_state()
    assert count_actions(deterministic=True) == 1
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert count_actions(deterministic=False) > 1
    assert (count_actions() == 1) == (script is alh_td3)


def test_dreamers_deterministic_action_is_the_mode():
    actor = dreamerv3_xp.Actor(dreamerv3_xp.Size(8, 8, 8, 2, 1, 2), [3], 1)
    actor.logits.bias.data = torch.tensor([0.0, 0.2, 0.1])
    actor.mean.bias.data.fill_(0.5)
    action, _, _ = actor(torch.zeros(1, 12), actor.sample_noise(1, torch.device("cpu"), deterministic=True))
    assert action[0].tolist() == pytest.approx([0, 1, 0, np.tanh(0.5)])
