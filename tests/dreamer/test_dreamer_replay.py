import collections

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dreamerv3_xp
from dreamer_support import IMAGE, TINY, make_adapter, make_box, make_learner, make_small_args
from dreamerv3_xp import (
    SIZES,
    Agent,
    Args,
    Replay,
    ResumableEnv,
    SpaceAdapter,
    UpdateResult,
    UsageError,
    apply_suite_defaults,
    compress_state,
    finish_update,
    make_replay,
    select_and_store_actions,
    start_update,
    step_envs,
    train,
)
from support import load_checkpoint, read_scalars, register_env

CPU = torch.device("cpu")


class ScriptedEnv(gym.Env):
    """Observes its step and the previous action. The reward is ten times the step. `script` lists the episodes."""

    observation_space, action_space = gym.spaces.Box(-9, 99, (2,)), gym.spaces.Discrete(3, start=5)

    def __init__(self, script):
        self.script, self.episode = script, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episode + 1, 0
        return np.float32([0, -1]), {}

    def step(self, action):
        length, terminates = self.script[self.episode % len(self.script)]
        self.steps += 1
        assert self.steps <= length
        over = self.steps == length
        return np.float32([self.steps, action]), 10.0 * self.steps, over and terminates, over and not terminates, {}


def collect_rows(args, agent, envs, row_count):
    """Return a replay buffer with `row_count` rows, and the agent's state after each."""
    replay, states = make_replay(args, agent.spaces, agent.size), []
    envs = [ResumableEnv(env, agent.spaces) for env in envs]
    for env in envs:
        env.reset()
    episode_state = agent.get_initial_state(len(envs))
    for _ in range(row_count):
        actions, episode_state = select_and_store_actions(agent, envs, replay, episode_state)
        step_envs(envs, actions)
        states.append(compress_state(episode_state[:, : TINY.state], TINY))
    return replay, states


def make_numbered_row(row, envs):
    ids = np.float32(100 * row + np.arange(envs))
    return {"reward": ids, "action": ids, "h": ids, "z": ids, "is_first": ids < 0, "is_last": ids < 0}


def make_filled_replay(rows, length, window, envs=1):
    replay = Replay(make_numbered_row(0, envs), length, window)
    for row in range(rows):
        replay.add(make_numbered_row(row, envs))
    return replay


scripts = st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=3)


@given(st.lists(scripts, min_size=1, max_size=3), st.integers(2, 4), st.integers(0, 6), st.integers(5, 25))
def test_every_sequence_equals_a_slice_of_a_plain_list(env_scripts, length, spare, rows):
    envs = [ScriptedEnv(script) for script in env_scripts]
    capacity = length + spare
    sizes = {"batch_length": length, "buffer_size": capacity * len(envs), "num_envs": len(envs)}
    args = make_small_args(**sizes, batch_size=1, total_timesteps=999)
    replay, states = collect_rows(args, Agent(TINY, SpaceAdapter(envs[0])), envs, rows)

    sequences = set(replay.sample_uniform(1000))
    assert sequences == {(first, e) for first in range(rows - length)[-capacity:] for e in range(len(envs))}
    for first, e in sequences:
        plain = [(t, t == 0, t == n, t == n and true) for n, true in env_scripts[e] * rows for t in range(n + 1)]
        steps, is_first, is_last, is_terminal = map(list, zip(*plain[first + 1 : first + 1 + length], strict=True))
        batch = {
            key: value.squeeze(0 if key in "hz" else 1) for key, value in replay.get_batch([(first, e)], CPU).items()
        }
        assert batch["vector"][:, 0].tolist() == steps == (batch["reward"] / 10).tolist()
        assert [batch[key].tolist() for key in ("is_first", "is_last", "is_terminal")] == [
            is_first,
            is_last,
            is_terminal,
        ]
        taken = [[float(action == a) for a in (5, 6, 7)] for action in batch["vector"][:, 1]]  # zeros after a reset
        assert batch["previous_action"].tolist() == taken
        assert (batch["h"].tolist(), batch["z"].tolist()) == (
            states[first]["h"][e].tolist(),
            states[first]["z"][e].tolist(),
        )


def test_environments_that_end_at_once_are_all_logged_and_keep_their_last_observation():
    run = train(make_small_args(env_id=register_env(ScriptedEnv, script=[(3, True)]), num_envs=3, total_timesteps=24))
    assert read_scalars(run, "charts/episodic_return") == [(12, 60)] * 3 + [(24, 60)] * 3
    assert load_checkpoint(run)["replay"]["vector"][:, :, 0].T.tolist() == [[0, 1, 2, 3] * 2] * 3


def test_the_online_queue_serves_each_new_row_once_and_first():
    replay = make_filled_replay(rows=196, length=300, window=65, envs=2)
    assert replay.sample(4) == [(1, 0), (1, 1), (66, 0), (66, 1)]
    assert replay.sample(5)[:2] == [(131, 0), (131, 1)]
    assert not replay.online_queue
    assert not make_filled_replay(rows=65, length=300, window=65).online_queue


def test_the_online_queue_drops_overwritten_sequences():
    assert list(make_filled_replay(rows=31, length=12, window=5).online_queue) == [(21, 0), (26, 0)]


def test_sequences_are_sampled_uniformly():
    counts = collections.Counter(make_filled_replay(rows=23, length=9, window=5, envs=2).sample_uniform(20_000))
    assert list(counts.values()) == pytest.approx([2000] * 10, rel=0.1)


def test_write_back_preserves_the_context_row_and_wraps():
    replay = make_filled_replay(rows=8, length=6, window=3, envs=2)
    replay.update_fields([(4, 1)], {"h": np.float32([[-1], [-2]])})
    assert replay.rows["h"].T.tolist() == [[600, 700, 200, 300, 400, 500], [-2, 701, 201, 301, 401, -1]]


def test_learning_writes_the_inferred_states_back(monkeypatch):
    env = ScriptedEnv([(9, True)])
    learner = make_learner(env.observation_space, env.action_space, batch_size=1)
    replay, _ = collect_rows(learner.args, learner.agent, [env], 6)
    result = UpdateResult({}, {}, torch.full((4, 1, 48), 0.5), torch.ones(4, 1, 2))
    monkeypatch.setattr(learner, "update", lambda batch, beta: result)
    finish_update(learner, replay, *start_update(learner, replay, beta=0.5))
    assert (replay.rows["h"][:6] == 0.5).all(axis=(1, 2)).tolist() == [False] * 2 + [True] * 4


def test_an_episode_that_was_not_restored_is_marked_as_truncated():
    replay = make_filled_replay(rows=5, length=5, window=5)
    replay.rows["is_first"][3] = True
    assert replay.get_batch([(0, 0)], CPU)["is_last"].flatten().tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("envs", "ratio", "expected"),
    [(1, 128, [1088, 1096, 1104]), (1, 384, [1088, 1091, 1094, 1096]), (16, 512, [2048] + [2064] * 8)],
)
def test_updates_start_with_one_and_follow_the_train_ratio(envs, ratio, expected, monkeypatch):
    steps = []
    monkeypatch.setattr(
        dreamerv3_xp, "start_update", lambda _, replay, beta: steps.append(replay.insert_count * envs) or ()
    )
    monkeypatch.setattr(dreamerv3_xp, "finish_update", lambda *_: {})
    monkeypatch.setitem(SIZES, "1m", TINY)
    train(
        make_small_args(batch_size=16, batch_length=64, num_envs=envs, train_ratio=ratio, total_timesteps=expected[-1])
    )
    assert steps == expected


@pytest.mark.parametrize(
    ("env_count", "update_count", "expected"),
    [(4, 2, "(EE)(EE)"), (3, 2, "(EE)(E)"), (1, 3, "(E)()()"), (4, 1, "(EEEE)")],
)
def test_the_environments_step_while_the_updates_run(env_count, update_count, expected, monkeypatch):
    events = []
    monkeypatch.setattr(dreamerv3_xp, "get_update_count", lambda _, step: step // env_count * update_count)
    monkeypatch.setattr(dreamerv3_xp, "start_update", lambda *_: events.append("(") or (None, None))
    monkeypatch.setattr(dreamerv3_xp, "finish_update", lambda *_: events.append(")") or {})
    monkeypatch.setattr(dreamerv3_xp, "step_envs", lambda envs, _: events.append("E" * len(envs)) or [])
    train(make_small_args(num_envs=env_count, total_timesteps=20 * env_count))
    assert "".join(events) == 20 * expected


def test_a_default_buffer_is_small_enough_and_takes_memory_only_as_it_fills(monkeypatch):
    args, before = apply_suite_defaults(Args(env_id="dm_control/reacher-hard-v0")), psutil.Process().memory_info().rss
    replay = make_replay(args, make_adapter(IMAGE, make_box(6)), SIZES["12m"])
    assert sum(array.nbytes for array in replay.rows.values()) == 500_000 * (12288 + 2 * 2048 + 32 + 4 * 6 + 4 + 3 + 12)
    assert psutil.Process().memory_info().rss - before < 50e6


def test_a_buffer_that_cannot_fit_is_rejected_with_its_size(tmp_path):
    with pytest.raises(UsageError, match=r"requires 101235\.\d GiB.*--buffer-size"):  # 1087 bytes a row
        train(make_small_args(total_timesteps=1e11, buffer_size=1e11))
    assert not list(tmp_path.iterdir())
