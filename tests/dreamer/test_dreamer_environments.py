import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from PIL import Image

from dreamer_support import IMAGE, make_adapter, make_box, make_pixel_env, make_small_args
from dreamerv3_xp import Args, UsageError, apply_suite_defaults, load_agent, make_env, train
from support import load_checkpoint, register_env, run_script

CUP = "dm_control/ball_in_cup-catch-v0"


class RandomSpaceEnv(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 1.0, False, False, {}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"env_id": "ALE/Krull-v5"}, ("pixels", 4, 1, 128, 100_000)),
        ({"env_id": "BoxingNoFrameskip-v4"}, ("pixels", 4, 1, 128, 100_000)),
        ({"env_id": CUP}, ("pixels", 2, 16, 512, 500_000)),
        ({"env_id": CUP, "obs": "state", "num_envs": 3}, ("state", 2, 3, 512, 250_000)),
        ({"env_id": "CartPole-v1"}, ("auto", 1, 1, 128, 100_000)),
    ],
)
def test_each_suite_has_the_papers_defaults(overrides, expected):
    args = apply_suite_defaults(Args(**overrides))
    assert (args.obs, args.action_repeat, args.num_envs, args.train_ratio, args.total_timesteps) == expected


# ---- Atari ----


def run_actions(env, actions, seed=0):
    env.reset(seed=seed)
    return [env.step(action) for action in actions]


@pytest.mark.parametrize(("game", "actions"), [("Pong", 6), ("Boxing", 18), ("Krull", 18), ("BattleZone", 18)])
def test_atari_has_minimal_actions_and_color_frames(game, actions):
    env = make_env(Args(env_id=f"ALE/{game}-v5"))
    frame = run_actions(env, [0] * 20)[-1][0]
    assert env.action_space == Discrete(actions)
    assert frame in IMAGE
    assert (frame[..., 0] != frame[..., 2]).any()
    with pytest.raises(ValueError, match="is not in"):
        env.step(actions)


def test_atari_starts_with_up_to_30_no_ops_and_repeats_for_4_frames():
    ale = make_env(Args(env_id="ALE/Boxing-v5")).ale
    starts = [ale.reset(seed=seed)[1]["episode_frame_number"].item() for seed in range(8)]
    assert len(set(starts)) > 3
    assert max(starts) <= 30
    assert ale.step(np.array([0]))[4]["episode_frame_number"].item() == starts[-1] + 4


def test_atari_rewards_are_not_clipped_and_only_game_over_ends_an_episode():
    env, rng = make_env(Args(env_id="ALE/MsPacman-v5")), np.random.default_rng(0)
    env.reset(seed=0)
    rewards, lives, terminated, step = [], [], False, env.ale.step
    env.ale.step = lambda action: (result := step(action), lives.append(result[4]["lives"].item()))[0]
    while not terminated:
        _, reward, terminated, truncated, _ = env.step(rng.integers(9))
        rewards.append(reward)
        assert not truncated
    assert max(rewards) >= 10
    assert set(lives) == {3, 2, 1, 0}


def test_atari_does_not_press_fire():
    frames = [step[0] for step in run_actions(make_env(Args(env_id="ALE/Breakout-v5")), [0] * 60)]
    assert all((frame == frames[5]).all() for frame in frames[5:])  # the ball is never served


@pytest.mark.parametrize("sticky", [False, True])
def test_sticky_actions_really_follow_the_flag(sticky):
    env, actions = make_env(Args(env_id="ALE/Boxing-v5", sticky_actions=sticky)), np.arange(100) * 7 % 18
    by_start = {}
    for seed in range(31):  # two seeds with the same number of no-ops differ by their sticky actions alone
        other = by_start.setdefault(env.ale.reset(seed=seed)[1]["episode_frame_number"].item(), seed)
        if other != seed:
            break
    assert other != seed
    assert (run_actions(env, actions, seed)[-1][0] != run_actions(env, actions, other)[-1][0]).any() == sticky


# ---- dm_control ----


def test_control_episodes_equal_the_suites_with_a_repeat_of_two_and_end_by_time_limit():
    env = make_env(Args(env_id="dm_control/cartpole-swingup-v0", obs="state"))
    from dm_control import suite

    plain, actions = suite.load("cartpole", "swingup", {"random": 7}), np.sin(np.arange(500.0))[:, None]
    plain.reset()
    steps = run_actions(env, actions, seed=7)
    for action, (obs, reward, *_) in zip(actions, steps, strict=True):
        one, two = plain.step(action), plain.step(action)
        assert reward == pytest.approx(one.reward + two.reward)
        assert obs["position"].tolist() == two.observation["position"].astype(np.float32).tolist()
    assert [step[2:4] for step in steps] == [(False, False)] * 499 + [(False, True)]


@pytest.mark.parametrize(("task", "camera"), [("ball_in_cup-catch", 0), ("reacher-hard", 0), ("quadruped-walk", 2)])
def test_control_pixels_are_the_suites_own(task, camera):
    with make_pixel_env(Args(env_id=f"dm_control/{task}-v0")) as env:
        from dm_control import suite

        plain = suite.load(*task.split("-"), {"random": 3})
        plain.reset()
        frames, expected = [env.reset(seed=3)[0]], [plain.physics.render(64, 64, camera)]
        action = env.action_space.high
        for _ in range(2):
            for _ in range(5):
                frame = env.step(action)[0]
                plain.step(action)
                plain.step(action)  # the action repeat is 2
            frames.append(frame)
            expected.append(plain.physics.render(64, 64, camera))
        plain.physics.free()
    assert all(frame in IMAGE and frame.std() > 10 for frame in frames)
    errors = np.abs(np.array(frames, float)[:, None] - np.array(expected)).mean((2, 3, 4))
    assert errors.diagonal().max() < 1  # our shadow map and meshes are coarser
    assert errors.argmin(1).tolist() == [0, 1, 2]  # no frame is stale or overwritten


def test_without_opengl_pixels_get_the_install_command_and_state_still_trains(tmp_path):
    flags = f"--env-id {CUP} --size 1m --num-envs 1 --batch-size 1 --batch-length 2 --total-timesteps 4"
    env = os.environ | {"MUJOCO_GL": "off"}
    result = run_script("dreamerv3_xp.py", flags, tmp_path, env=env)
    assert result.returncode == 2
    assert "apt install libegl1" in result.stderr
    assert "Traceback" not in result.stderr
    result = run_script("dreamerv3_xp.py", f"{flags} --obs state --no-compile --eval-episodes 0", tmp_path, env=env)
    assert (result.returncode, result.stderr) == (0, "")


# ---- Any other environment ----


def test_keys_are_joined_in_alphabetical_order():
    space = Dict([("b", Discrete(3, start=1)), ("a", Dict([("y", Box(0, 9, (2, 1))), ("x", Box(0, 9, ()))]))])
    obs = {"b": 2, "a": {"y": np.float32([[7], [8]]), "x": np.float32(6)}}
    assert make_adapter(space, make_box(1)).preprocess_observation(obs)["vector"].tolist() == [6, 7, 8, 0, 1, 0]


def test_images_of_any_layout_are_resized_as_pillow_does():
    image = np.random.default_rng(0).integers(256, size=(210, 160, 3), dtype=np.uint8)
    resized = np.asarray(Image.fromarray(image).resize((64, 64), Image.Resampling.BILINEAR), float)
    for given, low, high, expected in [
        (image, 0, 255, resized),
        (image.transpose(2, 0, 1), 0, 255, resized),
        (image[..., 0], 0, 255, resized[..., :1]),
        (image[..., :1] / 255, 0, 1, resized[..., :1]),
        (image / 127.5 - 1, -1, 1, resized),
        (np.stack([image, 255 - image]), 0, 255, np.concatenate([resized, 255 - resized], axis=-1)),
    ]:
        space = Box(low, high, given.shape, given.dtype)
        actual = make_adapter(space, make_box(1)).preprocess_observation(given)["image"]
        assert (actual.dtype, actual.shape) == (np.uint8, expected.shape)
        assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 2, (3, 3), np.uint8),
        Box(-1.7e308, 1.7e308, (20, 20), np.float64),
        Box(-1000, 1000, (24, 16)),
        Box(0, 1, (64, 40)),
        Box(0, 255, (7, 7, 3), np.uint8),
        Box(0, 65535, (64, 64, 1), np.uint16),
    ],
)
def test_grids_and_float_tables_are_vectors(space):
    obs = np.random.default_rng(0).integers(2, size=space.shape).astype(space.dtype)
    actual = make_adapter(space, make_box(1)).preprocess_observation(obs)
    assert {kind: values.tolist() for kind, values in actual.items()} == {"vector": obs.ravel().tolist()}


def test_mujoco_frames_are_unchanged_after_another_environment_closes():
    args = Args(env_id="InvertedPendulum-v5", obs="pixels")
    with make_pixel_env(args) as env:
        before = env.reset(seed=0)[0]
        make_env(args).close()
        assert before.any()
        assert (env.reset(seed=0)[0] == before).all()


def test_actions_are_clipped_and_mapped_to_their_bounds():
    bounds = Box(np.float32([0, -10, 1]), np.float32([1, 30, 2]))
    assert make_adapter(make_box(1), bounds).to_env_action(np.float32([0.5, 0, -3])).tolist() == [0.75, 10, 1]
    assert make_adapter(make_box(1), Discrete(3, start=-1)).to_env_action(np.float32([1, 0, 0])) == -1


@pytest.mark.parametrize(("obs", "keys"), [("auto", {"image", "vector"}), ("pixels", {"image"}), ("state", {"vector"})])
def test_obs_selects_among_images_and_vectors(obs, keys):
    assert set(make_adapter(Dict(a=IMAGE, b=make_box(2)), make_box(1), obs).example_observation) == keys


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Text(5), make_box(1), "numeric entries"),
        (Dict(a=make_box(1), b=Sequence(Discrete(2))), make_box(1), "fixed size"),
        (make_box(1), Text(5), "got Text"),
        (make_box(1), Box(0, 5, (1,), int), "Box of floats"),
        (make_box(1), Box(0, np.inf, (1,)), "finite low and high"),
    ],
)
def test_other_spaces_are_rejected(observations, actions, message):
    with pytest.raises(UsageError, match=message):
        make_adapter(observations, actions)


MIXED = Dict(
    grey=Box(0, 255, (32, 40), np.uint8), color=Box(0, 255, (96, 96, 3), np.uint8), n=Discrete(4), v=make_box(2)
)


@pytest.mark.parametrize(
    ("overrides", "stored"),
    [
        ({"env_id": "ALE/Krull-v5"}, {"image": (64, 64, 3)}),
        ({"env_id": CUP}, {"image": (64, 64, 3)}),
        ({"env_id": "dm_control/reacher-hard-v0", "obs": "state"}, {"vector": (6,)}),
        (
            {
                "env_id": register_env(RandomSpaceEnv, "Own", 9, observation_space=MIXED, action_space=make_box(1)),
                "obs": "pixels",
            },
            {"image": (64, 64, 4)},
        ),
        ({"env_id": "FrozenLake-v1"}, {"vector": (16,)}),
        ({"env_id": "MultiNormEnv-v0", "obs": "pixels"}, {"image": (64, 64, 3)}),
        (
            {"env_id": register_env(RandomSpaceEnv, None, 9, observation_space=MIXED, action_space=Box(0, 3, (2, 2)))},
            {"image": (64, 64, 4), "vector": (6,)},
        ),
    ],
)
def test_each_kind_of_environment_trains_and_its_agent_plays(overrides, stored, tmp_path):
    args = make_small_args(**overrides, total_timesteps=20)
    with make_pixel_env(args) as env:
        run = train(args)
        agent = load_agent(run)
        agent.reset()
        obs, reward, *_ = env.step(agent.act(env.reset(seed=0)[0], 0.0))
        assert agent.act(obs, reward) in env.action_space
    rows = load_checkpoint(run)["replay"]
    assert {key: rows[key].shape[2:] for key in rows.keys() & {"image", "vector"}} == stored
    assert (run / "dream.gif").exists() == ("image" in stored)
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.parametrize(
    "env_id", ["BoxingNoFrameskip-v4", "ale_py:ALE/Boxing-v5", "ale_py:Boxing-v4", "Boxing-v0", "ALE/Boxing"]
)
def test_every_spelling_of_an_atari_id_gets_the_same_protocol(env_id):
    assert apply_suite_defaults(Args(env_id=env_id)) == apply_suite_defaults(Args(env_id="ALE/Boxing-v5"))
    assert make_env(Args(env_id=env_id)).observation_space == IMAGE


def test_each_channel_is_scaled_by_its_own_bounds():
    space = Box(0, np.broadcast_to(np.float32([255, 255, 255, 2]), (64, 64, 4)).copy())
    obs = np.broadcast_to(np.float32([0, 51, 255, 0.4]), space.shape)
    assert make_adapter(space, make_box(1)).preprocess_observation(obs)["image"][0, 0].tolist() == [0, 51, 255, 51]


class DepthEnv(RandomSpaceEnv):
    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return (
            np.linspace(300, 1500, 64 * 64).reshape(64, 64, 1).astype(self.observation_space.dtype),
            0,
            False,
            False,
            {},
        )


@pytest.mark.parametrize(("dtype", "image_keys"), [(np.float32, None), (np.uint16, ("obs",))])
def test_an_image_that_would_lose_its_resolution_is_rejected_with_the_conversion(dtype, image_keys, tmp_path):
    spaces = {"observation_space": Box(0, 65535, (64, 64, 1), dtype), "action_space": make_box(1)}
    env_id = register_env(DepthEnv, f"Depth_{dtype.__name__}", 5, **spaces)
    with pytest.raises(UsageError, match=r"from 300 to 1500, and keeps only 6 levels.*TransformObservation"):
        train(make_small_args(env_id=env_id, image_keys=image_keys))
    assert not list(tmp_path.iterdir())


def test_image_keys_override_the_rule_and_each_entry_is_printed(capsys):
    observations = Dict(depth=Box(0, 1, (20, 20)), map=Box(0, 255, (32, 32), np.uint8), mission=Text(5))
    env_id = register_env(RandomSpaceEnv, "Keys", 5, observation_space=observations, action_space=make_box(1))
    run = train(make_small_args(env_id=env_id, image_keys=["depth"], total_timesteps=14))
    assert capsys.readouterr().out.splitlines()[2:5] == [
        "Observation depth, Box (20, 20): image",
        "Observation map, Box (32, 32): vector",
        "Observation mission, Text: ignored",
    ]
    assert load_agent(run).spaces.vector_size == 32 * 32


def test_composite_observations_are_one_hot_encoded():
    space = Dict(lamps=MultiBinary(2), dials=MultiDiscrete([2, 3]), pair=Tuple([Discrete(2), make_box(1)]))
    obs = {"lamps": np.int8([1, 0]), "dials": np.array([1, 2]), "pair": (0, np.float32([0.5]))}
    vector = make_adapter(space, make_box(1)).preprocess_observation(obs)["vector"]
    assert vector.tolist() == [0, 1, 0, 0, 1, 1, 0, 1, 0, 0.5]


COMPOSITE_ACTIONS = Dict(
    a=Box(0, 4, (2,)), b=Tuple([Discrete(2, start=7), MultiBinary(2)]), c=MultiDiscrete([3, 2], start=[0, -5])
)


def test_a_composite_action_by_hand():
    flat = np.float32([0, 1, 1, 0, 0, 1, 0, 0, 1, 0, 1, -0.5, 3])  # the one-hots of b and c, then the values of a
    action = make_adapter(make_box(1), COMPOSITE_ACTIONS).to_env_action(flat)
    np.testing.assert_equal(action, {"a": [1, 4], "b": (8, [0, 1]), "c": [2, -4]})
    assert action in COMPOSITE_ACTIONS


@pytest.mark.parametrize(
    "env_id",
    [
        "Blackjack-v1",
        register_env(
            RandomSpaceEnv, "Composite", 5, observation_space=COMPOSITE_ACTIONS, action_space=COMPOSITE_ACTIONS
        ),
    ],
)
def test_composite_spaces_train_and_evaluate(env_id):
    run = train(make_small_args(env_id=env_id, eval_episodes=2))
    assert load_checkpoint(run)["learner"]["optimizer.step_count"] == 4


@pytest.mark.parametrize(("env_kwargs", "side"), [({}, 64), ({"width": 96, "height": 96}, 96)])
def test_mujoco_renders_observations_at_the_size_that_the_agent_reads(env_kwargs, side):
    with make_pixel_env(Args(env_id="Reacher-v5", obs="pixels", env_kwargs=env_kwargs)) as env:
        frame, _ = env.reset(seed=0)
    assert frame.shape == (side, side, 3)
    assert frame.std() > 10
