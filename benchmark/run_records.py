"""A run's arguments and evaluations, read from its directory or from the command that reproduces it."""

import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alh_td3
import dreamerv3_xp

# The label of each program that replaces a class of alh_td3.py. A program's name is also the --exp-name of its runs.
MODIFIED_ALH_PROGRAMS = {
    "benchmark.random_control": "random vectors",
    "benchmark.scaled_hypothesis": "scaled h",
    "benchmark.saturation_penalty": "saturation penalty",
}
# The script whose arguments each program takes.
SCRIPTS: dict[str, ModuleType] = {"alh_td3": alh_td3, "dreamerv3_xp": dreamerv3_xp}
SCRIPTS |= dict.fromkeys(MODIFIED_ALH_PROGRAMS, alh_td3)
# Runs that differ only in these arguments belong to the same experiment.
IGNORED_ARGS = {"seed", "total_timesteps", "threads", "cuda", "compile", "torch_deterministic", "exp_name"}
IGNORED_ARGS |= {"log_every", "checkpoint_every", "eval_every", "capture_video"}
IGNORED_ARGS |= {"track", "wandb_project_name", "wandb_entity"}


class RunRecord(NamedTuple):
    program: str  # a key of SCRIPTS
    config: dict[str, Any]  # every argument that a checkpoint stores
    evaluations: dict[int, float]  # mean episode return by step
    directory: Path | None = None  # None for a row of scores.csv

    def get_experiment_config(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if name not in IGNORED_ARGS}

    def extends(self, other: Self) -> bool:
        """True if this record has the experiment, the seed and every evaluation of `other`."""
        return (
            (self.program, self.config["seed"]) == (other.program, other.config["seed"])
            and self.get_experiment_config() == other.get_experiment_config()
            # Compared as text, so that NaN equals NaN.
            and all(repr(self.evaluations.get(step)) == repr(value) for step, value in other.evaluations.items())
        )


def run_modified_alh(program: str, *classes: type) -> None:
    """Run the command line of alh_td3.py, with `classes` in place of its classes of the same names."""
    for cls in classes:
        setattr(alh_td3, cls.__name__, cls)
    sys.argv[1:1] = ["--exp-name", program]
    alh_td3.main()


def resolve_config(script: ModuleType, args: Any) -> dict[str, Any]:
    """Saved arguments are complete and stay as they are. A command typed by a user may omit the suite's defaults."""
    if script is dreamerv3_xp and None in (args.total_timesteps, args.action_repeat, args.decay_steps):
        args = dreamerv3_xp.apply_suite_defaults(args)
    return dict(script.get_config(args))


def is_default(program: str, name: str, value: Any) -> bool:
    return bool(value == getattr(SCRIPTS[program].Args, name))


def format_flag(name: str, value: Any) -> list[str]:
    """Return the command-line tokens that set the argument `name` to `value`."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, tuple):
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]


def format_command(run: RunRecord) -> str:
    """Return the command of a script's run, with the environment, the seed and every non-default argument."""
    tokens = ["python", "-m", run.program] if run.program in MODIFIED_ALH_PROGRAMS else ["python", f"{run.program}.py"]
    for name, value in run.config.items():
        if name in ("env_id", "seed") or not is_default(run.program, name, value):
            tokens += format_flag(name, value)
    return shlex.join(tokens)


def parse_command(command: str) -> tuple[str, dict[str, Any]]:
    """Return the program and the config of `command`, using the script's own parser."""
    match shlex.split(command):
        case [_, "-m", program, *argv] if program in SCRIPTS:
            pass
        case [_, path, *argv] if Path(path).stem in SCRIPTS:
            program = Path(path).stem
        case _:
            raise ValueError(f"command must start with `python alh_td3.py` or `python dreamerv3_xp.py`: {command!r}")
    script = SCRIPTS[program]
    try:
        return program, resolve_config(script, script.parse_args(argv))
    except SystemExit:  # the parser has printed the cause
        raise ValueError(f"{program} does not accept the flags in {command!r}") from None


def read_run(run_dir: Path) -> RunRecord:
    """Read the saved arguments and the evaluations, without creating the environment."""
    checkpoint = torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)
    program = checkpoint["format"][0]
    script = SCRIPTS[program]
    config = resolve_config(script, script.Args(**checkpoint["args"]))  # a missing argument takes its default
    scores = read_metrics(run_dir).get("eval/episodic_return", [])
    evaluations = {step: float(f"{value:.5g}") for step, value in scores}
    program = config["exp_name"] if config["exp_name"] in MODIFIED_ALH_PROGRAMS else program
    return RunRecord(program, config, evaluations, run_dir)


def read_metrics(run_dir: Path) -> dict[str, list[tuple[int, float]]]:
    """Return the (step, value) pairs of each logged tag. Episodes of several environments can end at one step."""
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_runs(directory: Path) -> list[RunRecord]:
    """Read every run under `directory`. A run that cannot be read is named on stderr and skipped."""
    runs = []
    for path in sorted(directory.rglob("checkpoint.pt")):
        try:
            runs.append(read_run(path.parent))
        except Exception as error:  # torch has no single exception type for a damaged file
            print(f"warning: skipped {path.parent}: {error}", file=sys.stderr)
    return runs
