"""Draw what TD3 and ALH-a have learned on the toy: the critic's values, and each agent's trajectories.

python benchmark/sweep.py --suite toy --out runs/toy
python -m benchmark.toy_figure runs/toy
"""

import sys
from pathlib import Path

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure

import alh_td3
from multinorm_env import LENGTH, MultiNormEnv, compute_reward

STARTS = np.linspace(30, 570, 10)
POSITIONS = np.linspace(0, LENGTH, 301)
AGENTS = {"td3": ("TD3", "0.35"), "alh-a": ("ALH-a", "C3")}


def load_learner(run_dir: Path) -> alh_td3.Learner:
    checkpoint = alh_td3.read_checkpoint(run_dir)
    learner = alh_td3.Learner(alh_td3.Args(**checkpoint["args"]), alh_td3.load_agent(run_dir))
    learner.load_state_dict(checkpoint["learner"])
    return learner


@torch.no_grad()
def compute_q_values(learner: alh_td3.Learner) -> np.ndarray:
    """Q1(s, actor(s, h0), h0) along the line."""
    states = torch.from_numpy(np.stack([learner.agent.spaces.preprocess_observation([x]) for x in POSITIONS]))
    states = learner.agent.normalizer(states)
    model = learner.agent.hypothesis
    h = model.h0().expand(len(states), -1) if model else states[:, :0]
    return learner.critics[0](states, learner.agent.actor(states, h), h)[:, 0].numpy()


def rollout_positions(agent: alh_td3.Agent, start: float) -> list[float]:
    """The positions of one episode without noise."""
    env = MultiNormEnv(starts=(start, start))
    obs, _ = env.reset()
    reward = 0.0
    terminated = False
    path = [start]
    agent.reset()
    while len(path) <= 100 and not terminated:
        obs, reward, terminated, *_ = env.step(agent.act(obs, reward))
        path.append(obs.item())
    return path


def main(directory: Path, /) -> None:
    """Write toy.png into DIRECTORY, which the toy suite has filled."""
    figure = Figure((10, 8), layout="constrained")
    columns = figure.subplots(4, 2, sharex=True, sharey="row", height_ratios=[2, 3, 3, 3]).T
    for task, (rewards, critics, *trajectory_axes) in zip(("uniform", "biased"), columns, strict=True):
        rewards.plot(POSITIONS, compute_reward(POSITIONS), color="C2")
        rewards.axvspan(*((200, 260) if task == "biased" else (0, LENGTH)), color="C0", alpha=0.1, linewidth=0)
        rewards.set(title=f"Trained from {task} starts (shaded)", xlim=(0, LENGTH))
        for (variant, (name, color)), paths in zip(AGENTS.items(), trajectory_axes, strict=True):
            if not (runs := sorted((directory / task / variant).glob("*/checkpoint.pt"))):
                sys.exit(f"error: {directory / task / variant} contains no run")
            for learner in (load_learner(run.parent) for run in runs):
                (line,) = critics.plot(POSITIONS, compute_q_values(learner), color=color, alpha=0.6, linewidth=0.8)
                for path in (rollout_positions(learner.agent, start) for start in STARTS):
                    paths.plot(path, range(len(path)), color=color, alpha=0.25, linewidth=0.8)
            line.set_label(f"{name}, {len(runs)} seeds")
            paths.set(ylim=(100, 0), ylabel=f"step of {name}'s episodes" if task == "uniform" else "")
        trajectory_axes[-1].set_xlabel("position")
    columns[0][0].set_ylabel("reward")
    columns[0][1].set_ylabel("the critic's value")
    columns[0][1].legend(frameon=False)
    figure.savefig(directory / "toy.png", dpi=100)
    print(directory / "toy.png")


if __name__ == "__main__":
    tyro.cli(main)
