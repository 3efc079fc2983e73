"""What the tests of both scripts share."""

import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def register_env(cls, name=None, max_episode_steps=None, **kwargs):
    env_id = f"{name or cls.__name__}-v0"
    gym.register(env_id, cls, max_episode_steps=max_episode_steps, kwargs=kwargs, disable_env_checker=True)
    return env_id


def read_events(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()


def read_scalars(run_dir, tag):
    return [(event.step, event.value) for event in read_events(run_dir).Scalars(tag)]


def load_checkpoint(run_dir):
    return torch.load(Path(run_dir) / "checkpoint.pt", weights_only=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def run_script(script, flags, cwd, **options):
    command = [sys.executable, str(ROOT / script), *shlex.split(flags)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, **options)


def get_exit_status(function, *args):
    with pytest.raises(SystemExit) as exit_info:
        function(*args)
    return exit_info.value.code


def assert_video_shows_motion(path):
    """The frames are not blank, and not all equal."""
    with Image.open(path) as video:
        frames = np.stack([np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(video)])
    assert frames.std(axis=(1, 2)).max(axis=-1).min() > 3
    assert (frames[0] != frames[-1]).any()
