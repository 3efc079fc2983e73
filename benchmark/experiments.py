"""Group runs into one learning curve per task and agent."""

import collections
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import dreamerv3_xp
from benchmark.run_records import MODIFIED_ALH_PROGRAMS, RunRecord, format_flag, is_default
from benchmark.score_statistics import Curve, Results

ALH_AGENTS = {"td3": "TD3", "alh-g": "ALH-g", "alh-a": "ALH-a"}
ALH_ABLATIONS = ("detach", "localize", "adapt")
PRIORITY_ARGS = ("return_priority", "value_priority", "reconstruction_priority")


def get_task_name(run: RunRecord) -> str:
    name = " ".join([run.config["env_id"], *run.config["env_kwargs"]])
    return name + (" from state" if run.config.get("obs") == "state" else "")


def describe_agent(run: RunRecord) -> tuple[str, dict[str, Any]]:
    """Return the method's name, and the other arguments that affect the run's result."""
    config = run.get_experiment_config()
    del config["env_id"], config["env_kwargs"]
    if run.program != "dreamerv3_xp":
        parts = [ALH_AGENTS.get(config["variant"], config["variant"])]
        del config["variant"]
        parts += [f"no-{name}" for name in ALH_ABLATIONS if not config.pop(name)]
        parts += [MODIFIED_ALH_PROGRAMS[run.program]] if run.program in MODIFIED_ALH_PROGRAMS else []
        return ", ".join(parts), config
    replay = config.pop("replay")
    intrinsic = config.pop("intrinsic")
    unused_args = [*PRIORITY_ARGS] if replay == "uniform" else []
    unused_args += ["decay_steps"] if intrinsic != "decay" else []
    config = {name: value for name, value in config.items() if name not in unused_args}
    if (replay, intrinsic) == ("prioritized", "decay"):
        return "XP", config
    parts = ["priorities"] if replay != "uniform" else []
    parts += [f"intrinsic {intrinsic}"] if intrinsic != "none" else []
    return " and ".join(parts) or "DreamerV3", config


def find_default_decay_steps(runs: list[RunRecord]) -> list[int]:
    """Return the values of --decay-steps that the script derived from --total-timesteps.

    An extended run keeps the value derived from its first --total-timesteps, so a value may be below a run's default.
    A value above it can only have been set explicitly.
    """
    defaults_by_value = collections.defaultdict(list)
    for run in runs:
        if run.config.get("intrinsic") == "decay":
            args = dataclasses.replace(dreamerv3_xp.Args(**run.config), decay_steps=None)
            args = dreamerv3_xp.apply_suite_defaults(args)
            defaults_by_value[run.config["decay_steps"]].append(args.decay_steps or 0)
    return sorted(value for value, defaults in defaults_by_value.items() if value == min(defaults))


def label_agents(runs: list[RunRecord]) -> list[str]:
    """Label each run of one task with its method and the non-default arguments that differ among the runs."""
    descriptions = [describe_agent(run) for run in runs]
    default_decay_steps = find_default_decay_steps(runs)
    values_by_name = collections.defaultdict(set)
    for _, config in descriptions:
        if config.get("decay_steps") in default_decay_steps:
            config["decay_steps"] = " or ".join(map(str, default_decay_steps))
        for name, value in config.items():
            values_by_name[name].add(value)
    labels = []
    for run, (method, config) in zip(runs, descriptions, strict=True):
        flags = [
            " ".join(format_flag(name, value)).removeprefix("--")
            for name, value in config.items()
            if len(values_by_name[name]) > 1 and not is_default(run.program, name, value)
        ]
        labels.append(", ".join([method, *flags]))
    return labels


def build_curve(task: str, agent: str, runs: list[RunRecord]) -> Curve:
    """Use one run per seed: the longest, and the last of equally long ones."""
    runs_by_seed = {run.config["seed"]: run for run in sorted(runs, key=lambda run: max(run.evaluations))}
    for seed, run_count in collections.Counter(run.config["seed"] for run in runs).items():
        if run_count > 1:
            print(f"warning: {agent} on {task} has {run_count} runs of seed {seed}; using the longest", file=sys.stderr)
    evaluations = [runs_by_seed[seed].evaluations for seed in sorted(runs_by_seed)]
    steps = sorted(set.intersection(*map(set, evaluations)))
    if not steps:
        raise ValueError(f"the runs of {agent} on {task} have no evaluation step in common")
    returns = [[returns_by_step[step] for step in steps] for returns_by_step in evaluations]
    return Curve(np.array(steps), np.array(returns), runs[0].config.get("action_repeat", 1))


def iterate_labeled_runs(runs: list[RunRecord]) -> Iterator[tuple[str, str, RunRecord]]:
    """Yield (task, agent, run) for each run, sorted by task."""
    for task in sorted({get_task_name(run) for run in runs}):
        task_runs = [run for run in runs if get_task_name(run) == task]
        for agent, run in zip(label_agents(task_runs), task_runs, strict=True):
            yield task, agent, run


def group_runs(runs: list[RunRecord]) -> Results:
    groups = collections.defaultdict(list)
    for task, agent, run in iterate_labeled_runs(runs):
        groups[task, agent].append(run)
    results: Results = {}
    for task, agent in sorted(groups):
        results.setdefault(task, {})[agent] = build_curve(task, agent, groups[task, agent])
    return results
