import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_support import make_small_args
from dreamerv3_xp import PrioritizedReplay, train
from support import load_checkpoint

PAPER = (0.1, 0.4, 0.5)


def make_filled_replay(rewards, length=None, window=3, weights=PAPER):
    """`rewards` has a row for each step, and a column for each environment if there are several."""
    rows = [{"reward": np.atleast_1d(np.float32(reward))} for reward in rewards]
    replay = PrioritizedReplay(rows[0], length or len(rows), window, weights)
    for row in rows:
        replay.add(row)
    return replay


def recompute_all(replay):
    replay.recompute_priorities([(0, env) for env in range(replay.num_envs)], radius=replay.insert_count)
    return replay


def get_scores(replay, *starts):
    return replay.get_priorities([(first, 0) for first in starts]) ** (1 / 0.8) - 0.01


def test_the_score_by_hand():
    replay = make_filled_replay(
        [9, 0, 0, 1, 3]
    )  # the sequences' returns are 0, 1 and 4, as row 0 of a window is only context
    replay.rows["errors"][:, 0] = [[99, 99], [1, 2], [3, 4], [5, 0], [1, 1]]
    expected = [0.5 * 3, (0.1 + 0.4 * 4) * 0.25 + 0.5 * 2, (0.1 + 0.4 * 3) * 1 + 0.5 * 0.5]
    assert get_scores(recompute_all(replay), 0, 1, 2) == pytest.approx(expected)


def test_new_rows_count_as_average_and_errors_are_capped():
    replay = make_filled_replay([0, 0, 0, 0, 1])
    assert get_scores(replay, 0, 2) == pytest.approx([0.5, 1])
    replay.rows["errors"][4] = 1e6
    assert get_scores(recompute_all(replay), 2) == pytest.approx([0.1 + 0.4 * 10 + 0.5 * 10])


def test_errors_are_kept_as_multiples_of_their_running_means_and_reach_overlapping_sequences():
    replay = make_filled_replay([0] * 6)
    replay.refresh([(0, 0)], np.float32([[[1, 100]], [[3, 700]]]))
    assert replay.rows["errors"][:4, 0] == pytest.approx(np.array([[1, 1], [0.5, 0.25], [1.5, 1.75], [1, 1]]))
    assert get_scores(replay, 1) == pytest.approx([0.5 * (1.75 + 1) / 2])
    replay.refresh([(3, 0)], np.float32([[[102, 400]], [[102, 400]]]))
    assert replay.rows["errors"][5, 0] == pytest.approx([102 / (0.99 * 2 + 0.01 * 102), 1])


@given(st.integers(5, 20), st.integers(5, 40), st.data())
def test_a_refresh_leaves_no_overlapping_window_stale(length, rows, data):
    replay = make_filled_replay(np.zeros((rows, 2)), length, window=4)
    sequences = [(first, env) for first in range(replay.get_oldest_index(), rows - 3) for env in (0, 1)]
    trained = data.draw(st.lists(st.sampled_from(sequences), min_size=2, max_size=2))
    replay.refresh(trained, np.random.default_rng(0).random((3, 2, 2)))
    actual = replay.get_priorities(sequences)
    assert actual.tolist() == recompute_all(replay).get_priorities(sequences).tolist()
    assert len(set(actual)) > 1


def test_an_overwritten_row_resets_its_errors():
    replay = make_filled_replay([0] * 4)
    replay.rows["errors"][:] = 7
    replay.add({"reward": np.float32([0])})
    assert replay.rows["errors"][:, 0, 0].tolist() == [1, 7, 7, 7]


@pytest.mark.parametrize("rows", [7, 24], ids=["filling", "wrapped"])
def test_sequences_are_sampled_as_often_as_their_priorities_say(rows):
    random = np.random.default_rng(0)
    rewards = random.integers(-2, 3, (rows, 2)).astype(float)
    replay, errors = make_filled_replay(rewards, length=9), random.exponential(1, (rows, 2, 2)) ** 2
    kept = range(max(0, rows - 9), rows)
    for row in kept:
        replay.rows["errors"][row % 9] = errors[row]
    recompute_all(replay)

    returns, expected = rewards[1:-1] + rewards[2:], {}
    returns = (returns - returns.min()) / (returns.max() - returns.min())
    for first in kept[:-2]:
        for env in 0, 1:
            delta, epsilon = np.minimum((errors[first + 1, env] + errors[first + 2, env]) / 2, 10)
            expected[first, env] = ((0.1 + 0.4 * delta) * returns[first, env] + 0.5 * epsilon + 0.01) ** 0.8
    shares = {window: 0.8 * p / sum(expected.values()) + 0.2 / len(expected) for window, p in expected.items()}
    counts = collections.Counter(window for _ in range(2000) for window in replay.sample_offline(50))
    assert set(counts) == set(shares)
    assert sum((counts[window] - 1e5 * p) ** 2 / (1e5 * p) for window, p in shares.items()) < 35  # χ², p = 0.001


def test_the_online_queue_still_comes_first():
    assert make_filled_replay([0, 0, 0, 0, 0, 0, 0, 9, 0]).sample(3)[:2] == [(1, 0), (4, 0)]


@given(st.lists(st.integers(0, 3), min_size=3, max_size=12), st.sampled_from([1, 1000]), st.sampled_from([0, -5000]))
def test_neither_the_scale_nor_the_sign_of_rewards_matters(rewards, scale, offset):
    starts = range(len(rewards) - 2)
    actual = get_scores(make_filled_replay([scale * reward + offset for reward in rewards]), *starts)
    assert actual == pytest.approx(get_scores(make_filled_replay(rewards), *starts))
    assert ((actual > 0.499) & (actual < 1.001)).all()


@pytest.mark.parametrize("weights", [PAPER, (0, 0, 0), (1, 1, 0)])
def test_without_rewards_or_errors_every_window_is_sampled(weights):
    replay = make_filled_replay([0] * 6, weights=weights)
    replay.refresh([(0, 0)], np.zeros((2, 1, 2), np.float32))
    assert set(replay.sample_offline(100)) == {(first, 0) for first in range(4)}


def test_a_run_refreshes_the_errors_of_the_rows_it_trains_on():
    errors = load_checkpoint(train(make_small_args(train_ratio=8)))["replay"]["errors"][:, 0]
    assert (errors[0] == 1).all()  # only ever a context row
    assert (errors[2:35, 1] != 1).all()
