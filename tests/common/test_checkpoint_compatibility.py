"""Checkpoints of each format version, as their release wrote them. They must never be regenerated.

expected_v1.json has what commit 944a10b gives when it evaluates each file, and when it resumes it to step 45.
"""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import dreamerv3_xp
from alh_support import CounterEnv
from common_support import each_script
from dreamer_support import TINY, make_pixel_env
from support import load_checkpoint, register_env

DATA = Path(__file__).parent / "data"
GRID_ENV = register_env(CounterEnv, "Grid", observation_space=Box(0, 255, (7, 7, 3), np.uint8))


def copy_format_1_run(script, monkeypatch):
    monkeypatch.setitem(dreamerv3_xp.SIZES, "1m", TINY)  # the size that keeps Dreamer's file small
    Path("run").mkdir()
    shutil.copy(DATA / f"{script.__name__}_v1.pt", "run/checkpoint.pt")
    return load_checkpoint("run"), json.loads((DATA / "expected_v1.json").read_text())[script.__name__]


@each_script
def test_format_1_evaluates_to_the_same_return_and_is_left_unchanged(script, monkeypatch, capsys):
    old, expected = copy_format_1_run(script, monkeypatch)
    assert (old["format"], old["step"]) == ((script.__name__, 1), 25)
    script.train(script.Args(run_dir="run", eval_only=True, eval_episodes=3))
    assert expected["evaluation"] in capsys.readouterr().out
    assert Path("run/checkpoint.pt").read_bytes() == (DATA / f"{script.__name__}_v1.pt").read_bytes()


@each_script
def test_format_1_resumes_with_the_updates_that_its_release_makes(script, monkeypatch):
    """Later losses depend on the weights, the optimizer state, the replay buffer and the episode in progress."""
    old, expected = copy_format_1_run(script, monkeypatch)
    new = load_checkpoint(script.train(script.Args(run_dir="run", total_timesteps=45)))
    assert (new["format"], new["step"]) == ((script.__name__, 2), 45)
    assert new["args"].items() >= (old["args"] | {"total_timesteps": 45}).items()
    expected["losses"].pop(
        "losses/ensemble", None
    )  # the ensemble restarts, which changes the imagined rewards a little
    actual = {tag: new["metrics"][tag].item() for tag in expected["losses"]}
    assert actual == pytest.approx(expected["losses"], rel=1e-4, abs=1e-5)


@each_script
def test_format_1_loads_as_an_agent_and_initializes_a_new_run(script, monkeypatch):
    old, _ = copy_format_1_run(script, monkeypatch)
    agent = script.load_agent("run")
    assert agent.act(np.zeros(3, np.float32)) in agent.spaces.action_space
    new = load_checkpoint(
        script.train(script.Args(init_from="run", total_timesteps=30, compile=False, eval_episodes=0))
    )
    assert (new["step"], new["args"]["batch_size"]) == (30, old["args"]["batch_size"])


def test_a_format_1_run_keeps_its_images(monkeypatch):
    """Format 1 read this 7×7 grid as an image, and a new run reads it as a vector."""
    monkeypatch.setitem(dreamerv3_xp.SIZES, "1m", TINY)
    old = torch.load(DATA / "dreamerv3_xp_v1.pt")
    old["args"] |= {"env_id": GRID_ENV, "obs": "auto"}
    migrated = dreamerv3_xp.migrate_format_1(old)
    assert (migrated["args"]["image_keys"], migrated["preprocessing"]) == (("obs",), {"obs": ([0], [255])})


def test_a_format_1_run_keeps_gymnasiums_default_frames(monkeypatch):
    monkeypatch.setitem(dreamerv3_xp.SIZES, "1m", TINY)
    make_pixel_env(dreamerv3_xp.Args(env_id="Hopper-v5", obs="pixels")).close()  # skips the test without OpenGL
    old = torch.load(DATA / "dreamerv3_xp_v1.pt")
    old["args"] |= {"env_id": "Hopper-v5", "obs": "pixels"}
    with dreamerv3_xp.make_env(dreamerv3_xp.Args(**dreamerv3_xp.migrate_format_1(old)["args"])) as env:
        actual, _ = env.reset(seed=0)
    with gym.make("Hopper-v5", render_mode="rgb_array") as env:
        env.reset(seed=0)
        assert (actual == env.render()).all()
