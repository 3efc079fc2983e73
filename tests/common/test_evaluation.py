"""The reported return is that of the policy being trained, on the kinds of environment that users write."""

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple

import alh_td3
import dreamerv3_xp
from common_support import each_script, load_training_state, make_args, to_argv
from dreamer_support import make_pixel_env
from support import (
    ROOT,
    assert_identical,
    assert_video_shows_motion,
    load_checkpoint,
    read_scalars,
    register_env,
    run_script,
)


class TenStepEnv(gym.Env):
    """Ten steps with random observations around 1000, and a reward of 1."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))
    episode_length = 10

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get_observation(self):
        return np.float32([self.np_random.normal(1000, 100)])

    def get_reward(self, action):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        assert action in self.action_space
        self.step_count += 1
        return self.get_observation(), self.get_reward(action), False, self.step_count == self.episode_length, {}


class SingleInstanceEnv(TenStepEnv):
    is_running = False

    def __init__(self):
        assert not SingleInstanceEnv.is_running
        SingleInstanceEnv.is_running = True

    def close(self):
        SingleInstanceEnv.is_running = False


class SharedSimulatorEnv(TenStepEnv):
    simulator = TenStepEnv()

    def reset(self, *, seed=None, options=None):
        return self.simulator.reset(seed=seed)

    def step(self, action):
        return self.simulator.step(action)


ARRAY_REWARD = register_env(TenStepEnv, "ArrayReward", get_reward=lambda action: np.ones(1))


@each_script
@pytest.mark.parametrize("env_id", [register_env(SingleInstanceEnv), register_env(SharedSimulatorEnv), ARRAY_REWARD])
def test_training_and_evaluation_report_the_true_return(script, env_id):
    run = script.train(make_args(script, env_id=env_id, eval_episodes=4, eval_every=25, total_timesteps=60))
    assert read_scalars(run, "eval/episodic_return") == [(25, 10), (50, 10), (60, 10)]
    assert [value for _, value in read_scalars(run, "charts/episodic_return")][:5] == [10] * 5


def test_an_array_reward_is_summed_over_repeated_actions():
    run = dreamerv3_xp.train(make_args(dreamerv3_xp, env_id=ARRAY_REWARD, action_repeat=2, total_timesteps=20))
    assert read_scalars(run, "eval/episodic_return") == [(20, 10)]


class RewardIsObservation(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, obs.item(), *rest


class ShiftedEnv(TenStepEnv):
    """Observes 1000, then nine times 1100, then 1000 again."""

    def get_observation(self):
        return np.float32([1100 if self.step_count % 10 else 1000])


gym.register("Normalized-v0", lambda: RewardIsObservation(gym.wrappers.NormalizeObservation(ShiftedEnv())))


@each_script
def test_the_statistics_of_a_wrapper_apply_in_evaluation_and_survive_a_resume(script, capsys):
    run = script.train(make_args(script, env_id="Normalized-v0", total_timesteps=47, eval_every=25))
    mean, var, count = (float(x) for x in load_checkpoint(run)["envs"][0]["statistics"][0])
    assert count == pytest.approx(52 if script is alh_td3 else 48, abs=0.01)  # the observations of training alone
    expected = (9 * 1100 + 1000 - 10 * mean) / var**0.5
    assert read_scalars(run, "eval/episodic_return")[-1][1] == pytest.approx(expected, rel=1e-4)

    capsys.readouterr()
    script.train(script.Args(run_dir=run, eval_only=True))
    assert f"Evaluation: {expected:.1f}" in capsys.readouterr().out
    with pytest.raises(script.UsageError, match=r"load_agent\(path, env\)"):
        script.load_agent(run)
    script.load_agent(run, env := gym.make("Normalized-v0"))
    assert env.get_wrapper_attr("obs_rms").mean.item() == mean

    script.train(script.Args(run_dir=run, total_timesteps=70))
    args = make_args(script, env_id="Normalized-v0", total_timesteps=70, eval_episodes=0, run_dir="uninterrupted")
    assert_identical(load_training_state(run), load_training_state(script.train(args)))


class UnseededEnv(TenStepEnv):
    generator = np.random.default_rng(0)

    def get_observation(self):
        return np.float32([self.generator.random()])


@each_script
def test_evaluation_waits_for_the_end_of_a_training_episode(script):
    env_id = register_env(UnseededEnv, f"Unseeded_{script.__name__}")
    run = script.train(make_args(script, env_id=env_id, eval_every=12, total_timesteps=50))
    assert [length for _, length in read_scalars(run, "charts/episodic_length")][:4] == [10] * 4
    assert [step for step, _ in read_scalars(run, "eval/episodic_return")] == [12, 24, 36, 50]


@each_script
def test_an_endless_episode_is_cut_and_reported(script, monkeypatch, capsys):
    steps = []
    env_id = register_env(
        TenStepEnv, f"Endless_{script.__name__}", episode_length=None, get_reward=lambda _: steps.append(1) or 1
    )
    monkeypatch.setattr(script.Evaluator, "MIN_STEP_LIMIT", 30)
    with pytest.warns(UserWarning, match="evaluations are skipped"):
        run = script.train(make_args(script, env_id=env_id, eval_episodes=10, eval_every=25, total_timesteps=100))
    assert read_scalars(run, "eval/episodic_return") == [(100, 30)]
    assert read_scalars(run, "eval/cut_episodes") == [(100, 1)]
    assert "1 of them cut at 30 steps" in capsys.readouterr().out
    assert len(steps) == 9 + 100 + 30  # the interface check, training and evaluation


@each_script
def test_the_step_limit_grows_with_the_episodes_of_training(script, monkeypatch):
    monkeypatch.setattr(script.Evaluator, "MIN_STEP_LIMIT", 3)
    run = script.train(make_args(script, env_id=ARRAY_REWARD, total_timesteps=20))
    assert read_scalars(run, "eval/episodic_return") == [(20, 10)]


@each_script
@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        ("LegacyReset", {"reset": lambda: np.zeros(1)}, "unexpected keyword argument 'seed'"),
        ("LegacyStep", {"step": lambda action: (np.zeros(1), 0.0, False, {})}, "expected 5, got 4"),
        ("WrongShape", {"get_observation": lambda: np.zeros(2)}, "size 2"),
        ("VectorReward", {"get_reward": lambda action: np.zeros(2)}, "size 1"),
    ],
)
def test_an_environment_that_breaks_the_interface_is_rejected_before_any_file_is_made(
    script, name, attributes, cause, tmp_path
):
    env_id = register_env(TenStepEnv, f"{name}_{script.__name__}", **attributes)
    with pytest.raises(script.UsageError, match=rf"{cause}.*reset\(seed=\.\.\.\)"):
        script.train(make_args(script, env_id=env_id))
    assert not list(tmp_path.iterdir())


@each_script
def test_a_tuple_of_boxes_is_an_action(script):
    action_space = Tuple([Box(-1, 1, (1,)), Dict(a=Box(0, 0.5, (2,)))])
    env_id = register_env(TenStepEnv, f"TupleAction_{script.__name__}", action_space=action_space)
    run = script.train(make_args(script, env_id=env_id, total_timesteps=20))
    assert script.load_agent(run).act(np.float32([1000]), 0.0) in action_space


@pytest.mark.parametrize(
    "observations", [Box(0, 255, (32, 32, 3), np.uint8), Text(3), Dict(a=gym.Space(dtype=str), b=Discrete(2))]
)
@pytest.mark.parametrize(
    "actions", [Box(-1, 1), Discrete(2), Box(0, 3, dtype=int), Tuple([Discrete(2), Box(0, np.inf)])]
)
def test_alh_recommends_dreamer_only_for_spaces_that_dreamer_accepts(observations, actions, monkeypatch):
    env = TenStepEnv(observation_space=observations, action_space=actions)
    monkeypatch.setattr(alh_td3, "make_base_env", lambda *_: env)
    with pytest.raises(alh_td3.UsageError) as error:
        alh_td3.make_env(alh_td3.Args())
    if "dreamerv3_xp" in str(error.value):
        assert dreamerv3_xp.SpaceAdapter(env).example_observation
    else:
        with pytest.raises(dreamerv3_xp.UsageError):
            dreamerv3_xp.SpaceAdapter(env)


@each_script
def test_a_mujoco_environment_behind_a_module_id_renders_without_a_display(script, tmp_path, monkeypatch):
    make_pixel_env(dreamerv3_xp.Args(env_id="InvertedPendulum-v5", obs="pixels")).close()  # skips without OpenGL
    entry_point = "gymnasium.envs.mujoco.inverted_pendulum_v5:InvertedPendulumEnv"
    (tmp_path / "mine.py").write_text(
        f"import gymnasium; gymnasium.register('Own-v0', '{entry_point}', None, False, 30)"
    )
    for name in "MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY":
        monkeypatch.delenv(name, raising=False)
    argv = to_argv(make_args(script, env_id="mine:Own-v0", capture_video=True, total_timesteps=14))
    result = run_script(f"{script.__name__}.py", " ".join(argv), tmp_path)
    assert result.returncode == 0, result.stderr
    assert_video_shows_motion("run/videos/14.gif")


def test_mujoco_is_not_imported_before_a_users_module(tmp_path):
    source = "import sys; assert 'mujoco' not in sys.modules"
    (tmp_path / "mine.py").write_text(source)
    program = "import alh_td3 as s; s.make_base_env('mine:Pendulum-v1', {}, render=True)"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
