"""One small run of each script, for the tests that hold for both."""

import dataclasses
import multiprocessing

import pytest

import alh_support
import alh_td3
import dreamer_support
import dreamerv3_xp
from support import load_checkpoint

# Both buffers wrap before step 60, and episodes are cut by checkpoints.
RUN = {"env_id": "MultiNormEnv-v0", "total_timesteps": 120, "buffer_size": 30, "log_every": 5, "checkpoint_every": 30}
RUN |= {"eval_every": 50, "eval_episodes": 1, "run_dir": "run"}
each_script = pytest.mark.parametrize("script", [alh_td3, dreamerv3_xp], ids=["alh", "dreamer"])

children = multiprocessing.get_context("forkserver")
children.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "gymnasium"])  # imported only once


def make_args(script, **changes):
    if script is alh_td3:
        return alh_support.make_small_args(**RUN | {"learning_starts": 12} | changes)
    return dreamer_support.make_small_args(**RUN | {"intrinsic": "slope", "train_ratio": 2} | changes)


def to_argv(args):
    tokens = []
    for name, value in dataclasses.asdict(args).items():
        if name != "explicit_fields" and value != getattr(type(args), name):
            tokens += [f"--{name}"] if value is True else [f"--no-{name}"] if value is False else [f"--{name}={value}"]
    return [token.replace("_", "-") if "=" not in token else token for token in tokens]


def run_in_subprocess(function, *args):
    child = children.Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode


def load_training_state(run_dir):
    saved = load_checkpoint(run_dir)
    return {
        key: saved[key]
        for key in saved.keys() - {"format", "args", "chart_bytes", "cuda_random", "run_id", "spaces", "preprocessing"}
    }
