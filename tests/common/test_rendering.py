"""Frames of Gymnasium's MuJoCo tasks show the robot wherever it goes."""

import os

import numpy as np
import pytest

from common_support import each_script


@each_script
@pytest.mark.parametrize(("kwargs", "is_visible"), [({}, True), ({"camera_id": -1}, False)])
def test_the_camera_follows_the_robot_unless_another_is_selected(script, kwargs, is_visible):
    args = script.Args(env_id="Hopper-v5", env_kwargs={"width": 64, "height": 64} | kwargs)
    with script.make_env(args, render=True) as env:
        try:
            script.check_rendering(env)
        except script.UsageError as error:
            (pytest.fail if os.getenv("REQUIRE_OPENGL") else pytest.skip)(str(error))
        data = env.unwrapped.data
        env.unwrapped.set_state(data.qpos + 10 * np.eye(6)[0], data.qvel)
        red, green, _ = env.render().astype(int).T
    assert (red > green + 20).any() == is_visible  # only the robot is orange


@pytest.mark.parametrize("env_id", ["Reacher-v4", "InvertedPendulum-v4", "Ant-v4", "Swimmer-v5", "Pusher-v5"])
@each_script
def test_other_tasks_accept_the_camera(script, env_id):
    with script.make_env(script.Args(env_id=env_id)) as env:
        assert env.unwrapped.camera_name == "track"
