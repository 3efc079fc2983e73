"""Draw what a hypothesis is for: the paths of three agents on TwoPeaks, whose high peak is sampled per episode.

python -m benchmark.two_peaks_figure DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

import alh_td3
from benchmark.hidden_tasks import TwoPeaks
from benchmark.run_records import MODIFIED_ALH_PROGRAMS
from multinorm_env import compute_reward

POSITIONS = np.linspace(190, 410, 221)
EPISODE_COUNT = 12
COLORS = ("C0", "C1")  # by the hidden parameter
TITLES = {
    ("TwoPeaks-v0", "td3", "batch"): "TD3",
    ("TwoPeaks-v0", "alh-a", "episode"): "ALH-a with episode context",
    ("TwoPeaksOracle-v0", "td3", "batch"): "TD3 that observes the high peak",
}


def find_runs(directory: Path) -> dict[str, list[Path]]:
    """Return the agent files under `directory` by title, without the controls."""
    runs: dict[str, list[Path]] = {title: [] for title in TITLES.values()}
    for path in sorted(directory.rglob("agent.pt")):
        args = alh_td3.Args(**alh_td3.read_agent_file(path)["args"])
        title = TITLES.get((args.env_id.split(":")[-1], args.variant, args.context))
        if title and args.adapt and args.exp_name not in MODIFIED_ALH_PROGRAMS:
            runs[title].append(path)
    return runs


def rollout_positions(path: Path) -> list[tuple[int, list[float]]]:
    """Return the hidden parameter and the positions of each episode."""
    agent = alh_td3.load_agent(path)
    episodes = []
    with alh_td3.make_env(alh_td3.Args(**alh_td3.read_agent_file(path)["args"])) as env:
        for seed in range(EPISODE_COUNT):
            agent.reset()
            obs, _ = env.reset(seed=seed)
            reward = 0.0
            positions = [obs[0]]
            is_last = False
            while not is_last:
                obs, step_reward, terminated, truncated, _ = env.step(agent.act(obs, reward))
                reward = float(step_reward)
                is_last = terminated or truncated
                positions.append(obs[0])
            episodes.append((env.get_wrapper_attr("parameter"), positions))
    return episodes


def main(directory: Path, /) -> None:
    """Write two_peaks.png into DIRECTORY, from the runs under it."""
    figure = Figure((10, 4.2), layout="constrained")
    columns = figure.subplots(2, len(TITLES), sharex=True, sharey="row", height_ratios=[1, 3]).T
    for (title, paths), (reward_axes, path_axes) in zip(find_runs(directory).items(), columns, strict=True):
        if not paths:
            sys.exit(f"error: {directory} contains no run of {title}")
        for weights, color in zip(TwoPeaks.WEIGHTS, COLORS, strict=True):
            reward_axes.plot(POSITIONS, compute_reward(POSITIONS, weights), color=color)
        reward_axes.set_title(f"{title}, {len(paths)} seeds", fontsize=10)
        for path in paths:
            for parameter, positions in rollout_positions(path):
                path_axes.plot(positions, range(len(positions)), color=COLORS[parameter], alpha=0.4, linewidth=0.9)
        path_axes.set(xlim=POSITIONS[[0, -1]], ylim=(60, 0), xlabel="position")
    columns[0][0].set_ylabel("reward")
    columns[0][1].set_ylabel("step of the episode")
    figure.savefig(directory / "two_peaks.png", dpi=100)
    print(directory / "two_peaks.png")


if __name__ == "__main__":
    tyro.cli(main)
