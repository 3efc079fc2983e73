"""Steps per second of whole training runs, beside the peers that install from PyPI.

    pip install -r requirements.txt sbx-rl==0.28.0 stable-baselines3==2.9.2
    python -m benchmark.speed --rows Hopper Krull
    python -m benchmark.speed --cuda

Every implementation runs in its own process on the same cores, with the same sizes. Only the whole runs include
start-up, warm-up, compilation and evaluation. A workload's implementations alternate, so that other load affects all.
"""

import dataclasses
import importlib
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alh_td3
import dreamerv3_xp

RANDOM_STEPS = 1000
WHOLE_RUN_STEPS = 100_000


@dataclasses.dataclass
class Args:
    rows: tuple[str, ...] = ()  # time only the workloads whose names contain one of these strings
    contestants: tuple[str, ...] = ()  # the same for implementations
    rounds: int = 3
    steps: int = 2000  # TD3's timed steps per round; as many untimed ones go before them
    updates: int = 8  # the same for Dreamer, in updates; a GPU takes 50 times as many
    cores: int = 1  # on a CPU
    cuda: bool = False  # time the GPU's workloads


def measure_script_sps(script: str, flags: str, skip: int, steps: int, args: Args, from_python: bool = False) -> float:
    """A value of charts/SPS, over `steps` steps after the first `skip`. The last value would include shutdown."""
    end = (math.ceil(skip / steps) + 1) * steps
    flags += f" --log-every {steps} --total-timesteps {end + 1} --eval-episodes 0"
    flags += "" if args.cuda else f" --no-cuda --threads {args.cores}"
    with tempfile.TemporaryDirectory() as run_dir:
        argv = [*flags.split(), "--run-dir", run_dir]
        if from_python:
            module = importlib.import_module(script)
            module.train(module.parse_args(argv))
        else:
            subprocess.run([sys.executable, "-m", script, *argv], check=True)
        return EventAccumulator(run_dir).Reload().Scalars("charts/SPS")[-2].value


def time_alh(env_id: str, width: int, batch: int, args: Args, flags: str = "", from_python: bool = False) -> float:
    flags += f" --env-id {env_id} --hidden-size {width} --batch-size {batch} --learning-starts {RANDOM_STEPS}"
    return measure_script_sps("alh_td3", flags, RANDOM_STEPS + 100, args.steps, args, from_python)


def make_peer(package: str, env_id: str, width: int, batch: int, learning_starts: int, args: Args) -> Any:
    from stable_baselines3.common.noise import NormalActionNoise

    env = gym.make(env_id)
    zeros = np.zeros(gym.spaces.flatdim(env.action_space))
    return importlib.import_module(package).TD3(
        "MlpPolicy",
        env,
        learning_rate=3e-4,
        batch_size=batch,
        learning_starts=learning_starts,
        action_noise=NormalActionNoise(zeros, zeros + 0.1),
        policy_kwargs={"net_arch": [width, width]},
        device="cuda" if args.cuda else "cpu",
    )


def time_peer(env_id: str, width: int, batch: int, args: Args, package: str) -> float:
    model = make_peer(package, env_id, width, batch, RANDOM_STEPS, args)
    model.learn(RANDOM_STEPS + 100)
    start = time.perf_counter()
    model.learn(args.steps, reset_num_timesteps=False)
    return args.steps / (time.perf_counter() - start)


def time_whole_sbx_run(args: Args) -> float:
    """ALH's default sizes, warm-up and evaluations, from the import of SBX on. It too evaluates episodes as a batch."""
    start = time.perf_counter()
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env

    defaults = alh_td3.Args()
    model = make_peer("sbx", defaults.env_id, defaults.hidden_size, defaults.batch_size, defaults.learning_starts, args)
    eval_envs = make_vec_env(defaults.env_id, defaults.eval_episodes)
    model.learn(WHOLE_RUN_STEPS, EvalCallback(eval_envs, None, None, defaults.eval_episodes, defaults.eval_every))
    return WHOLE_RUN_STEPS / (time.perf_counter() - start)


def time_dreamer(task: str, args: Args, flags: str = "", from_python: bool = False) -> float:
    config = dreamerv3_xp.apply_suite_defaults(dreamerv3_xp.parse_args(task.split()))
    steps_per_update = int(config.batch_size * config.batch_length / config.train_ratio)
    skip = dreamerv3_xp.get_first_update_step(config) + 4 * steps_per_update
    steps = steps_per_update * args.updates * (50 if args.cuda else 1)
    steps = math.ceil(steps / config.num_envs) * config.num_envs
    return measure_script_sps("dreamerv3_xp", f"{task} {flags}", skip, steps, args, from_python)


def time_whole_run(script: str, env_id: str, args: Args) -> float:
    """A default run from the command to its end, with an empty compile cache, evaluations and checkpoints."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        argv = ["--env-id", env_id, "--total-timesteps", str(WHOLE_RUN_STEPS), "--run-dir", f"{directory}/run"]
        environment = os.environ | {"TMPDIR": directory, "TORCHINDUCTOR_CACHE_DIR": directory}
        command = [sys.executable, "-m", script, *argv, "--cuda" if args.cuda else "--no-cuda"]
        subprocess.run(command, check=True, env=environment)
    return WHOLE_RUN_STEPS / (time.perf_counter() - start)


Workload = dict[str, Callable[[Args], float]]


def build_td3_workload(env_id: str, width: int = 256, batch: int = 256) -> Workload:
    script, peer = partial(time_alh, env_id, width, batch), partial(time_peer, env_id, width, batch)
    return {
        "SBX": partial(peer, package="sbx"),
        "Stable-Baselines3": partial(peer, package="stable_baselines3"),
        "ALH-a": script,
        "through train": partial(script, from_python=True),
        "our TD3": partial(script, flags="--variant td3"),
        "float32": partial(script, flags="--precision float32"),
        "uncompiled": partial(script, flags="--no-compile"),
    }


def build_dreamer_workload(task: str) -> Workload:
    script, plain = partial(time_dreamer, task), "--replay uniform --intrinsic none"
    return {
        "DreamerV3": partial(script, flags=plain),
        "XP": script,
        "through train": partial(script, flags=plain, from_python=True),
        "float32": partial(script, flags=plain + " --precision float32"),
        "uncompiled": partial(script, flags=plain + " --no-compile"),
    }


def build_workloads(cuda: bool) -> dict[str, Workload]:
    krull, cup = "--env-id ALE/Krull-v5 --size", "--env-id dm_control/ball_in_cup-catch-v0"
    workloads = {"Hopper": build_td3_workload("Hopper-v4"), "12m Krull": build_dreamer_workload(f"{krull} 12m")}
    workloads["whole TD3 run"] = {"SBX": time_whole_sbx_run, "ALH-a": partial(time_whole_run, "alh_td3", "Hopper-v4")}
    if cuda:
        return workloads | {
            "1m Walker, state": build_dreamer_workload("--env-id dm_control/walker-walk-v0 --obs state --size 1m"),
            "200m Krull": build_dreamer_workload(f"{krull} 200m"),
            "whole Atari100k run": {"XP": partial(time_whole_run, "dreamerv3_xp", "ALE/Krull-v5")},
        }
    workloads |= {
        "Humanoid": build_td3_workload("Humanoid-v4"),
        "toy": build_td3_workload("multinorm_env:MultiNormEnv-v0", 64, 128),
    }
    workloads |= {
        "1m Krull": build_dreamer_workload(f"{krull} 1m"),
        "12m Cup Catch, pixels": build_dreamer_workload(cup),
    }
    for size, envs in ("12m", 1), ("1m", 1), ("1m", 4), ("1m", 16):
        task = f"{cup} --obs state --train-ratio 128 --size {size} --num-envs {envs}"
        workloads[f"{size} Cup Catch, state, {envs} envs"] = build_dreamer_workload(task)
    return workloads


def filter_names(names: Workload | dict[str, Workload], filters: tuple[str, ...]) -> list[str]:
    return [name for name in names if not filters or any(text in name for text in filters)]


def send_output_to_stderr() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def main(args: Args) -> None:
    workloads = build_workloads(args.cuda)
    if not any(filter_names(workloads[name], args.contestants) for name in filter_names(workloads, args.rows)):
        available = {name: list(workload) for name, workload in workloads.items()}
        sys.exit(f"--rows and --contestants match nothing. The workloads and their implementations: {available}")
    if not args.cuda:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
        os.environ |= {"OMP_NUM_THREADS": str(args.cores), "JAX_PLATFORMS": "cpu"}
    os.environ["PYTHONWARNINGS"] = "ignore"
    print("| Workload | Implementation | Steps per second, median (range) |\n|---|---|---|", flush=True)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), send_output_to_stderr, max_tasks_per_child=1
    ) as executor:
        for name in filter_names(workloads, args.rows):
            speeds: dict[str, list[float]] = {
                implementation: [] for implementation in filter_names(workloads[name], args.contestants)
            }
            for implementation in list(speeds) * args.rounds:
                speeds[implementation].append(executor.submit(workloads[name][implementation], args).result())
            for implementation, rounds in speeds.items():
                figure = f"{statistics.median(rounds):.4g} ({min(rounds):.4g} to {max(rounds):.4g})"
                print(f"| {name} | {implementation} | {figure} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
