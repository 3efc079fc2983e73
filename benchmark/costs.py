"""What the parts of a run cost on a CPU: starting, acting, evaluating, saving, loading, and a full buffer.

python -m benchmark.costs [--parts start use buffer matrices]
"""

import contextlib
import itertools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Literal, get_args

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import alh_td3 as alh
import dreamerv3_xp as xp

Part = Literal["start", "use", "buffer", "matrices"]
FilledRun = tuple[Callable[[], Any], tuple[Any, ...]]  # an update, and the arguments of `load_training_state`

SCRIPTS = {"alh_td3": alh, "dreamerv3_xp": xp}
RUNS = [  # each ends soon after its first update
    ("alh_td3", "--env-id Hopper-v4 --total-timesteps 25002"),
    ("dreamerv3_xp", "--env-id Pendulum-v1 --size 1m --total-timesteps 1088"),
    ("dreamerv3_xp", "--env-id ALE/Krull-v5 --total-timesteps 1088"),
]
UNTIL_FIRST_UPDATE = """
import os, {0} as script
def exit_after_update(logger, step, metrics):
    if metrics:
        os._exit(0)
script.Logger.log_progress = exit_after_update
script.main()
"""


def measure_median_seconds(function: Callable[[], Any], repeat: int) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=repeat))


def measure_startup(name: str, flags: str) -> str:
    """From the command to the end of its first update, with warm-up steps, on all cores."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        for i, extra in enumerate(["", "", "--no-compile"]):
            argv = [
                *f"{flags} --no-cuda --log-every 0 --eval-episodes 0 {extra}".split(),
                "--run-dir",
                f"{cache}/run{i}",
            ]
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, "-c", UNTIL_FIRST_UPDATE.format(name), *argv],
                check=True,
                env=environment,
                stdout=sys.stderr,
            )
            seconds.append(time.perf_counter() - start_time)
    return "{:.0f} s cold, {:.0f} s with the compile cache, {:.0f} s uncompiled".format(*seconds)


def measure_inference(name: str, flags: str) -> str:
    """Loading a briefly trained agent, acting with it, and evaluating it."""
    script = SCRIPTS[name]
    flags += " --no-cuda --threads 1 --eval-episodes 0 --eval-every 0 --no-compile"
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(sys.stderr):
        args = script.parse_args([*flags.split(), "--run-dir", run_dir])
        script.train(args)
        load_seconds = measure_median_seconds(lambda: script.load_agent(run_dir), 3)
        agent = script.load_agent(run_dir)
    envs = [script.ResumableEnv(script.make_env(args), agent.spaces) for _ in range(10)]
    obs, _ = envs[0].env.reset(seed=0)
    act_seconds = measure_median_seconds(lambda: agent.act(obs, 0.0), 300)
    eval_seconds = measure_median_seconds(lambda: list(script.run_eval_episodes(args, agent, envs, 0)), 1)
    speed = sum(len(env.actions) for env in envs) / eval_seconds
    return f"load_agent {load_seconds:.2f} s, act {1000 * act_seconds:.2f} ms, evaluation {speed:.0f} steps/s"


def make_filled_alh_run(env_id: str, row_count: int, **overrides: Any) -> FilledRun:
    """The replay buffer repeats the same 1,000 random steps."""
    args = alh.Args(env_id=env_id, cuda=False, **overrides)
    device, dtype = alh.configure_torch(args)
    env = alh.open_env(contextlib.ExitStack(), args, {})
    learner = alh.Learner(args, alh.Agent(args, env.spaces), dtype)
    replay = alh.ReplayBuffer(row_count, env.spaces.state_size, env.spaces.action_size, device)
    env.reset()
    while replay.insert_count < 1000:
        alh.collect_transition(args, learner.agent, env, replay, learner.agent.get_initial_state(1))
        if env.is_last:
            env.reset()
    replay.storage.unflatten(0, (-1, 1000))[1:] = replay.storage[:1000]
    replay.insert_count = row_count
    update_indices = itertools.count()
    return lambda: learner.train_step(replay, next(update_indices)), (learner, replay, env)


def make_filled_dreamer_run(env_id: str, row_count: int, **overrides: Any) -> FilledRun:
    """The replay buffer repeats the same 200 steps."""
    args = xp.apply_suite_defaults(
        xp.Args(env_id=env_id, total_timesteps=row_count, cuda=False, threads=1, **overrides)
    )
    _, dtype = xp.configure_torch(args)
    xp.disable_malloc_trim()
    env = xp.open_env(contextlib.ExitStack(), args, {})
    agent = xp.Agent(xp.SIZES[args.size], env.spaces)
    learner = xp.Learner(args, agent, dtype)
    replay = xp.make_replay(args, env.spaces, agent.size)
    env.reset()
    episode_state = agent.get_initial_state(1)
    while replay.insert_count < 200:
        actions, episode_state = xp.select_and_store_actions(agent, [env], replay, episode_state)
        xp.step_envs([env], actions)
    for array in replay.rows.values():
        array.reshape(-1, *array[:200].shape)[1:] = array[:200].copy()
    replay.insert_count = row_count

    def update() -> None:
        xp.finish_update(learner, replay, *xp.start_update(learner, replay, beta=0.5))

    return update, (learner, replay, xp.Schedule("decay", 1), [env])


def measure_full_buffer(name: str, row_count: int, **overrides: Any) -> str:
    """Updates with their sampling, then saving and loading. In a small Dreamer, the buffer's share is largest."""
    script = SCRIPTS[name]
    if script is alh:
        update, components = make_filled_alh_run("Hopper-v4", row_count, **overrides)
        seconds = statistics.median(timeit.repeat(update, number=10, repeat=50)) / 10
    else:
        update, components = make_filled_dreamer_run("ALE/Krull-v5", row_count, size="1m", **overrides)
        seconds = measure_median_seconds(update, 5)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    learner = components[0]
    episode_state = learner.agent.get_initial_state(1)
    with tempfile.TemporaryDirectory() as run_dir, contextlib.ExitStack() as stack:
        checkpointer = script.Checkpointer(stack, script.Args(run_dir=run_dir))
        logger = script.Logger(stack, learner.args, checkpointer, {})
        state = script.get_training_state(*components, episode_state, {})
        env = components[-1] if script is alh else components[-1][0]
        agent_state = script.get_agent_state(learner, env, state["step"])
        save_seconds = measure_median_seconds(lambda: checkpointer.save(agent_state, state, logger), 1)
        load_seconds = measure_median_seconds(
            lambda: script.load_training_state(script.read_checkpoint(run_dir), *components), 1
        )
    return (
        f"update {1000 * seconds:.4g} ms, peak {memory:.1f} GiB, save {save_seconds:.1f} s, load {load_seconds:.1f} s"
    )


def count_update_flops(env_id: str, overrides: dict[str, Any]) -> str:
    """The operations of an update's matrix multiplications and convolutions, as torch counts them."""
    make_run, update_count = (make_filled_dreamer_run, 1) if "size" in overrides else (make_filled_alh_run, 10)
    update, _ = make_run(env_id, 1000, **overrides, compile=False)
    with FlopCounterMode(display=False) as counter:
        for _ in range(update_count):
            update()
    return f"{counter.get_total_flops() / update_count / 1e9:.3g} GFLOP per update"


def measure_peak_flops(dtype: torch.dtype) -> str:
    torch.set_num_threads(1)
    x = torch.randn(2048, 2048).to(dtype)
    return f"{2 * 2048**3 / min(timeit.repeat(lambda: x @ x.T, number=1, repeat=20)) / 1e9:.0f} GFLOP/s"


def main(parts: tuple[Part, ...] = get_args(Part)) -> None:
    buffers = {"alh_td3": (10**4, 10**6, 10**7), "dreamerv3_xp": (10**5, 10**6)}
    plain, toy = {"replay": "uniform", "intrinsic": "none"}, {"hidden_size": 64, "batch_size": 128}
    learners: list[tuple[str, Any]] = [("Hopper-v4", {}), ("Humanoid-v4", {}), ("MultiNormEnv-v0", toy)]
    learners += [(task, plain | {"size": size}) for task in ("Pendulum-v1", "ALE/Krull-v5") for size in ("1m", "12m")]
    jobs: dict[str, list[tuple[Any, ...]]] = {
        "start": [(measure_startup, *run) for run in RUNS],
        "use": [(measure_inference, *run) for run in RUNS],
        "buffer": [(measure_full_buffer, name, row_count) for name in buffers for row_count in buffers[name]],
        "matrices": [
            (measure_peak_flops, torch.bfloat16),
            (measure_peak_flops, torch.float32),
            *((count_update_flops, *case) for case in learners),
        ],
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        for part in parts:
            for function, *arguments in jobs[part]:
                print(part, *arguments, "->", executor.submit(function, *arguments).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
