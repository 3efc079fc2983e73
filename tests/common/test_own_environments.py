"""--env-kwargs and env_fn, which need no registration module."""

import gymnasium as gym
import numpy as np
import pytest

import alh_td3
import dreamerv3_xp
from alh_support import CounterEnv
from common_support import each_script, load_training_state, make_args
from multinorm_env import MultiNormEnv
from support import assert_identical, load_checkpoint, read_events, read_scalars, register_env, run_script

COUNTER = register_env(CounterEnv, "KwargsCounter", max_episode_steps=50)


@each_script
@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("a=3", 3),
        ("a=1e-3", 0.001),
        ("a=-2", -2),
        ("a=False", False),
        ("a=false", False),
        ("a='false'", "false"),
        ("a=inf", np.inf),
        ("a = (1, 2.5)", (1, 2.5)),
        ("a=8x8", "8x8"),
        ("a=my dir/x=y.xml", "my dir/x=y.xml"),
        ("a=__import__('os').getcwd()", "__import__('os').getcwd()"),
    ],
)
def test_a_value_is_a_literal_or_else_a_string(script, item, expected):
    args = script.parse_args(["--env-kwargs", "b=1", item])
    assert repr(script.parse_env_kwargs(args.env_kwargs)) == repr({"a": expected, "b": 1})
    assert args == script.Args(env_kwargs={"a": expected, "b": 1})


@each_script
@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [(["a"], "KEY=VALUE"), (["a=(1,", "2)"], "quote"), ({"a": np.ones(2)}, "env_fn"), ({"typo": 1}, "typo")],
)
def test_invalid_env_kwargs_are_named(script, kwargs, cause, tmp_path):
    with pytest.raises(script.UsageError, match=cause):
        script.train(make_args(script, env_kwargs=kwargs))
    assert not list(tmp_path.iterdir())


@each_script
def test_env_kwargs_reach_the_environment_and_are_saved(script):
    script.train(make_args(script, env_id=COUNTER, env_kwargs={"ends_at": 4}, total_timesteps=20))
    run = script.train(script.Args(run_dir="run", total_timesteps=40))
    assert {length for _, length in read_scalars(run, "charts/episodic_length")} == {4}
    with pytest.raises(script.UsageError, match="--env-kwargs is"):
        script.train(script.Args(run_dir="run", total_timesteps=50, env_kwargs={"ends_at": 5}))


def test_env_kwargs_reach_atari_and_dm_control():
    assert dreamerv3_xp.make_env(dreamerv3_xp.Args(env_id="ALE/Pong-v5")).action_space.n == 6
    args = dreamerv3_xp.Args(env_id="ALE/Pong-v5", env_kwargs={"full_action_space": True})
    assert dreamerv3_xp.make_env(args).action_space.n == 18
    env = alh_td3.make_env(alh_td3.Args(env_id="dm_control/cartpole-balance-v0", env_kwargs={"time_limit": 0.02}))
    env.reset()
    assert [env.step(np.zeros(1))[3] for _ in range(2)] == [False, True]


def make_wrapped_env():
    return gym.wrappers.TimeLimit(gym.wrappers.TransformReward(MultiNormEnv(starts=(300, 310)), lambda _: 2.0), 7)


@each_script
def test_an_env_fn_run_trains_and_resumes_exactly(script):
    whole = script.train(make_args(script, run_dir="whole", total_timesteps=60), env_fn=make_wrapped_env)
    assert read_scalars(whole, "eval/episodic_return") == [(50, 14), (60, 14)]
    script.train(make_args(script, total_timesteps=30, eval_episodes=0), env_fn=make_wrapped_env)
    resumed = script.train(script.Args(run_dir="run", total_timesteps=60), env_fn=make_wrapped_env)
    assert_identical(load_training_state(resumed)["learner"], load_training_state(whole)["learner"])
    assert script.load_agent(whole).act(np.float32([300])) in MultiNormEnv().action_space


@each_script
def test_resuming_an_env_fn_run_from_the_command_line_is_a_clear_error(script, tmp_path):
    env = make_wrapped_env()
    run = script.train(make_args(script, total_timesteps=20), env_fn=lambda: env)
    result = run_script(f"{script.__name__}.py", "--run-dir run --total-timesteps 30", tmp_path)
    assert (result.returncode, "train(args, env_fn=...)" in result.stderr) == (2, True)
    assert load_checkpoint(run)["step"] == 20


@each_script
@pytest.mark.parametrize("env_fn", [MultiNormEnv(), lambda: None])
def test_env_fn_must_return_an_environment(script, env_fn):
    with pytest.raises(script.UsageError, match="env_fn must be a function"):
        script.train(make_args(script), env_fn=env_fn)


def test_one_environment_object_cannot_serve_as_several():
    env = make_wrapped_env()
    with pytest.raises(dreamerv3_xp.UsageError, match="--num-envs is 2"):
        dreamerv3_xp.train(make_args(dreamerv3_xp, num_envs=2), env_fn=lambda: env)


class SuccessEnv(CounterEnv):
    """Reports a success in every fourth episode, and nothing in the others."""

    episode_count = 0

    def step(self, action):
        obs, reward, *_ = super().step(action)
        self.episode_count += 1
        return obs, reward, True, False, {"is_success": np.float32(1)} if self.episode_count % 4 == 0 else {}


@each_script
def test_the_success_rate_is_logged_only_where_it_is_reported(script):
    run = script.train(make_args(script, total_timesteps=20, eval_episodes=8), env_fn=SuccessEnv)
    assert read_scalars(run, "eval/success_rate") == [(20, 0.25)]
    run = script.train(make_args(script, total_timesteps=20, run_dir="other"))
    assert "eval/success_rate" not in read_events(run).Tags()["scalars"]
