"""Run tasks × variants × seeds on Ray, from a suite or your own. Repeating the command resumes the sweep.

python benchmark/sweep.py --suite smoke --out runs/smoke
python benchmark/sweep.py --suite mujoco --out runs/mujoco --tasks Hopper Ant --seeds 1 2 3 --steps 1e5
python benchmark/sweep.py --suite xp --out runs/xp --size 12m --dry-run
python benchmark/sweep.py --script alh_td3 --env-ids Swimmer-v5 --flag-sets alh= "td3=--variant td3" --out runs/mine
"""

import contextlib
import dataclasses
import importlib
import itertools
import logging
import os
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple
from unittest import mock

import tyro
from tqdm import tqdm

ROOT = Path(__file__).resolve().parent.parent


class Grid(NamedTuple):
    script: str
    flags: str
    tasks: dict[str, str]  # flags by directory name
    variants: dict[str, str]
    seeds: range


ALH_VARIANTS = {name: f"--variant {name}" for name in ("td3", "alh-g", "alh-a")}
ABLATION_VARIANTS = {"alh-a": "--variant alh-a"} | {
    name: f"--{name}" for name in ("no-detach", "no-localize", "no-adapt")
}
XP_VARIANTS = {"dreamerv3": "--replay uniform --intrinsic none", "prioritized": "--intrinsic none"}
XP_VARIANTS |= {name: f"--replay uniform --intrinsic {name}" for name in ("constant", "decay", "slope")} | {"xp": ""}
XP_AND_BASELINE = {name: XP_VARIANTS[name] for name in ("dreamerv3", "xp")}

MUJOCO_NAMES = "HalfCheetah Hopper Walker2d Ant Humanoid Reacher InvertedDoublePendulum InvertedPendulum"
MUJOCO_TASKS = {name: f"--env-id {name}-v4" for name in MUJOCO_NAMES.split()}
TOY_TASKS = {"uniform": "--env-id MultiNormEnv-v0"}
TOY_TASKS |= {"biased": "--env-id MultiNormEnvBiased-v0 --warmup-actions zero --exploration-noise 0"}
PIXEL_TASKS = {game: f"--env-id ALE/{game}-v5" for game in ("BattleZone", "Boxing", "Krull")}
PIXEL_TASKS |= {
    "CupCatch": "--env-id dm_control/ball_in_cup-catch-v0",
    "ReacherHard": "--env-id dm_control/reacher-hard-v0",
}

TOY_FLAGS = "--hidden-size 64 --batch-size 512 --total-timesteps 2e6 --eval-env-id MultiNormEnv-v0"
CPU_PRESET_FLAGS = "--size 1m --batch-size 8 --batch-length 8 --train-ratio 8 --num-envs 4 --action-repeat 4"
CPU_PRESET_FLAGS += " --learning-rate 1e-3 --warmup-updates 100 --total-timesteps 1e5 --eval-every 1e4"
SMOKE_FLAGS = "--total-timesteps 600 --eval-every 200 --eval-episodes 2 --no-compile"
SMALL_DREAMER_FLAGS = "--size 1m --batch-size 8 --batch-length 8 --horizon 4 --train-ratio 4"
SUITES = {
    "smoke": [
        Grid(
            "alh_td3",
            f"{SMOKE_FLAGS} --learning-starts 200",
            {"Pendulum": "--env-id Pendulum-v1"},
            ALH_VARIANTS,
            range(1, 3),
        ),
        Grid(
            "dreamerv3_xp",
            f"{SMOKE_FLAGS} {SMALL_DREAMER_FLAGS}",
            {"CartPole": "--env-id CartPole-v1"},
            XP_AND_BASELINE,
            range(1, 3),
        ),
    ],
    "toy": [Grid("alh_td3", TOY_FLAGS, TOY_TASKS, ALH_VARIANTS, range(1, 11))],
    "mujoco": [Grid("alh_td3", "--total-timesteps 1e6", MUJOCO_TASKS, ALH_VARIANTS, range(1, 11))],
    "ablations": [Grid("alh_td3", "--total-timesteps 1e6", MUJOCO_TASKS, ABLATION_VARIANTS, range(1, 11))],
    "xp": [
        Grid(
            "dreamerv3_xp", "--size 200m --train-ratio 32 --total-timesteps 4e5", PIXEL_TASKS, XP_VARIANTS, range(1, 3)
        )
    ],
    "xp-cpu": [Grid("dreamerv3_xp", CPU_PRESET_FLAGS, PIXEL_TASKS, XP_AND_BASELINE, range(1, 3))],
}


@dataclasses.dataclass
class Args:
    """Run the papers' experiments, or your own. Each run gets the directory OUT/TASK/VARIANT/SEED."""

    out: Path  # the output directory
    suite: Literal["smoke", "toy", "mujoco", "ablations", "xp", "xp-cpu"] | None = None  # tasks, variants and seeds
    script: Literal["alh_td3", "dreamerv3_xp"] | None = None  # with --env-ids, in place of --suite
    env_ids: tuple[str, ...] = ()  # your own tasks
    flag_sets: tuple[str, ...] = ()  # your own variants, each as NAME=FLAGS
    tasks: tuple[str, ...] = ()  # run only these tasks of the suite
    variants: tuple[str, ...] = ()  # run only these variants of the suite
    seeds: tuple[int, ...] = ()  # overrides the suite's seeds, which are 1 to 5 without a suite
    steps: str | None = None  # overrides the suite's --total-timesteps; raising it later extends the runs
    size: str | None = None  # overrides the suite's --size for Dreamer
    flags: str = ""  # additional flags for every run, as in --flags="--batch-size 128"
    cores: int = 1  # CPU cores per run
    gpus: float | None = None  # GPUs per run, such as 0.25; by default 1 for Dreamer if there is one, and 0 for ALH
    address: str | None = None  # join this Ray cluster, whose nodes must see this repository and OUT at the same paths
    dry_run: bool = False  # print one command per line, and exit


class Job(NamedTuple):
    script: str
    argv: list[str]
    run_dir: Path


def build_grids(args: Args) -> list[Grid]:
    """Return the suite's grids, with the tasks of --env-ids and the variants of --flag-sets in place of their own."""
    if bool(args.suite) == bool(args.script) or (args.script and not args.env_ids):
        raise ValueError("give either --suite, or --script with --env-ids")
    grids = SUITES[args.suite] if args.suite else [Grid(str(args.script), "", {}, {"default": ""}, range(1, 6))]
    tasks = {re.sub(r"[^\w-]", "_", env_id): shlex.join([f"--env-id={env_id}"]) for env_id in args.env_ids}
    variants = {}
    for flag_set in args.flag_sets:
        if not (match := re.fullmatch(r"(?s)\s*(\w[\w.-]*)\s*=(.*)", flag_set)):
            raise ValueError(f"--flag-sets needs NAME=FLAGS, with a NAME of letters, digits, . and -; got {flag_set!r}")
        variants[match[1]] = match[2]
    for flag, names, values in ("--env-ids", tasks, args.env_ids), ("--flag-sets", variants, args.flag_sets):
        if len({name.lower() for name in names}) < len(set(values)):
            raise ValueError(f"two of {flag} {shlex.join(values)} would share a directory")
    return [grid._replace(tasks=tasks or grid.tasks, variants=variants or grid.variants) for grid in grids]


def build_jobs(args: Args) -> list[Job]:
    """Order the jobs by seed, so that an interrupted sweep has equally many seeds of every variant."""
    grids = build_grids(args)
    for field in "tasks", "variants":
        choices = [name for grid in grids for name in getattr(grid, field)]
        if unknown := set(getattr(args, field)) - set(choices):
            raise ValueError(f"--{field} must be among {' '.join(choices)}, got {' '.join(sorted(unknown))}")
    jobs = []
    for grid in grids:
        seeds = dict.fromkeys(args.seeds or grid.seeds)
        for seed, task, variant in itertools.product(seeds, grid.tasks, grid.variants):
            if task in (args.tasks or grid.tasks) and variant in (args.variants or grid.variants):
                run_dir = args.out.expanduser().resolve() / task / variant / str(seed)
                argv = shlex.split(f"{grid.tasks[task]} {grid.flags} --seed {seed}")
                argv += ["--total-timesteps", args.steps] if args.steps else []
                argv += ["--size", args.size] if args.size and grid.script == "dreamerv3_xp" else []
                argv += shlex.split(args.flags) + shlex.split(grid.variants[variant])  # a later flag overrides
                argv += ["--threads", str(args.cores), "--run-dir", str(run_dir)]
                jobs.append(Job(grid.script, argv, run_dir))
    if not jobs:
        raise ValueError(f"none of --tasks {' '.join(args.tasks)} has one of --variants {' '.join(args.variants)}")
    return jobs


def parse_job_args(job: Job) -> tuple[ModuleType, Any]:
    """Return the job's script and its `Args`. This also runs in Ray's workers, which have their own sys.path."""
    sys.path += [path for path in (str(ROOT), os.getcwd()) if path not in sys.path]  # cwd: --env-id module:Name-v0
    script = importlib.import_module(job.script)
    return script, script.parse_args(job.argv)


def resolve_new_run_args(script: ModuleType, args: Any) -> Any:
    if args.init_from:
        args = script.inherit_args(args, script.read_agent_file(args.init_from)["args"])
    return script.resolve_args(args, {})


def is_finished(job: Job) -> bool:
    """Raise ValueError if the job's arguments are invalid, or if its directory contains another experiment."""
    script, args = parse_job_args(job)
    expected_config = script.get_config(resolve_new_run_args(script, args))
    if not (job.run_dir / "checkpoint.pt").exists():
        return False
    try:
        checkpoint = script.read_checkpoint(job.run_dir)
    except script.UsageError as error:  # the run then fails with the same error, and the other runs proceed
        print(f"warning: {error}", file=sys.stderr)
        return False
    # An extended run keeps the default --decay-steps of its first --total-timesteps.
    ignored_args = script.RESUME_OVERRIDABLE_ARGS | ({"decay_steps"} - set(args.explicit_fields))
    for name, saved_value in script.get_config(script.Args(**checkpoint["args"])).items():
        if name not in ignored_args and saved_value != expected_config[name]:
            raise ValueError(
                f"{job.run_dir} has --{name.replace('_', '-')} {saved_value}, but the sweep has "
                f"{expected_config[name]}. Use another --out."
            )
    return bool(checkpoint["step"] >= expected_config["total_timesteps"])


def estimate_job_memory(jobs: list[Job]) -> list[int]:
    """Return each job's bytes of host memory. An estimate creates the environment, so all seeds share one."""
    estimates: dict[Path, int] = {}
    for job in jobs:
        if job.run_dir.parent not in estimates:
            script, args = parse_job_args(job)
            estimates[job.run_dir.parent] = script.estimate_run_memory(resolve_new_run_args(script, args))
    return [estimates[job.run_dir.parent] for job in jobs]


def run_job(job: Job) -> None:
    script, args = parse_job_args(job)
    if job.script == "dreamerv3_xp":
        script.disable_malloc_trim()  # as its command line does; a worker process ends with its run
    script.train(args)


def start_ray(address: str | None) -> Any:
    """Join the cluster at `address`, or start a local Ray that connects to no other host."""
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, this binds Ray to 127.0.0.1
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    # With the dashboard and reporting off, Ray still starts this server, which queries three clouds' metadata services.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(address or "local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    return ray


def get_job_resources(job: Job, memory: int, args: Args, cluster_resources: dict[str, float]) -> dict[str, float]:
    """Return the options of the job's Ray task. Ray waits indefinitely for resources that no node has."""
    gpu_count = cluster_resources.get("GPU", 0)
    gpus = args.gpus if args.gpus is not None else int(gpu_count > 0 and job.script == "dreamerv3_xp")
    if not args.address:
        if args.cores > cluster_resources["CPU"]:
            raise ValueError(f"--cores is {args.cores}, but this machine has {cluster_resources['CPU']:.0f}")
        if gpus > gpu_count:
            raise ValueError(f"--gpus is {gpus:g}, but this machine has {gpu_count:.0f}")
        # Ray schedules only part of the memory. A larger run gets all of that part, and checks for itself that it fits.
        memory = min(memory, int(cluster_resources["memory"]))
    return {"num_cpus": args.cores, "num_gpus": gpus, "memory": memory}


def run_jobs(jobs: list[Job], memory_estimates: list[int], args: Args) -> list[Path]:
    """Return the directories of the failed runs. If a worker or node dies, Ray resumes its run from the checkpoint."""
    ray = start_ray(args.address)
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        cluster_resources = ray.cluster_resources()
        remote_function = ray.remote(max_calls=1, max_retries=3)(run_job)
        pending_tasks = {}
        for job, memory in zip(jobs, memory_estimates, strict=True):
            resources = get_job_resources(job, memory, args, cluster_resources)
            argv = job.argv if resources["num_gpus"] else [*job.argv, "--no-cuda"]
            pending_tasks[remote_function.options(**resources).remote(job._replace(argv=argv))] = job.run_dir
        failed_dirs = []
        for _ in tqdm(jobs, unit="run"):
            (finished_task,), _ = ray.wait(list(pending_tasks))
            run_dir = pending_tasks.pop(finished_task)
            try:
                ray.get(finished_task)
            except ray.exceptions.RayError as error:
                failed_dirs.append(run_dir)
                tqdm.write(f"{run_dir} failed: {getattr(error, 'cause', None) or error!r}", sys.stderr)
    return failed_dirs


def format_job_command(job: Job) -> str:
    """One line that runs the job in any shell, without an activated virtual environment."""
    command = shlex.join([sys.executable, str(ROOT / f"{job.script}.py"), *job.argv])
    if "\n" in command:
        raise ValueError(f"--dry-run prints one command per line, but this one has a line break: {command!r}")
    return command


def main(args: Args) -> None:
    try:
        jobs = build_jobs(args)
        # Creating an environment sets MuJoCo's rendering variables, which Ray's workers must not inherit.
        with mock.patch.dict(os.environ):
            unfinished_jobs = [job for job in jobs if not is_finished(job)]
            if args.dry_run:
                print(*map(format_job_command, jobs), sep="\n")
                return
            memory_estimates = estimate_job_memory(unfinished_jobs)
        failed_dirs = run_jobs(unfinished_jobs, memory_estimates, args) if unfinished_jobs else []
    except (ValueError, ConnectionError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. The same command resumes each run from its last checkpoint.", file=sys.stderr)
        sys.exit(130)
    skipped_count = len(jobs) - len(unfinished_jobs)
    print(f"{len(jobs) - len(failed_dirs)} of {len(jobs)} runs are finished, {skipped_count} of them earlier.")
    if failed_dirs:
        sys.exit("Failed: " + " ".join(map(str, failed_dirs)))


if __name__ == "__main__":
    main(tyro.cli(Args))
