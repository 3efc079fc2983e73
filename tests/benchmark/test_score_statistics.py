import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmark.score_statistics import (
    Curve,
    align_results,
    compute_confidence_band,
    compute_interquartile_mean,
    compute_margin_of_error,
    compute_min_max_average,
)


def make_single_step_curve(*returns):
    """One seed for each return, evaluated once."""
    return Curve(np.array([10]), np.array(returns, float)[:, None])


def test_final_score_is_the_mean_of_the_last_tenth():
    assert Curve(np.array([50, 90, 95, 100]), np.array([[99.0, 99, 1, 3]])).compute_final_scores() == [2]


def test_margin_of_error_uses_students_t():
    assert compute_margin_of_error(2.0, 4) == pytest.approx(3.182, abs=1e-3)  # from a table: 3 degrees of freedom


def test_band_is_the_range_of_four_seeds_and_the_confidence_interval_of_five():
    assert np.ravel(compute_confidence_band(make_single_step_curve(1, 9, 2, 3).returns)).tolist() == [1, 9]
    margin = 2.776 / 5**0.5  # a standard deviation of 1, and 4 degrees of freedom
    band = compute_confidence_band(make_single_step_curve(2, 2, 3, 4, 4).returns)
    assert np.ravel(band) == pytest.approx([3 - margin, 3 + margin], abs=1e-3)


def test_min_max_average_takes_the_best_mean_and_scores_a_tie_as_zero():
    peaked = Curve(np.array([10, 20]), np.array([[8.0, 0], [12, 0]]))
    results = {
        "distinct": {"a": peaked, "b": make_single_step_curve(4), "c": make_single_step_curve(2)},
        "tie": dict.fromkeys("abc", make_single_step_curve(7)),
    }
    assert compute_min_max_average(results) == {"a": 50, "b": 12.5, "c": 0}


def test_interquartile_mean_trims_a_quarter_at_each_end():
    iqm, low, high = compute_interquartile_mean([np.array([-1000.0, 1, 2, 3]), np.array([0.0, 6, 7, 1000])])
    assert iqm == 3
    assert low < iqm < high


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=4))
def test_differences_between_tasks_do_not_widen_the_interval(task_means):
    iqm, low, high = compute_interquartile_mean([np.full(3, float(mean)) for mean in task_means])
    assert low == pytest.approx(iqm) == high


def test_agents_are_compared_on_shared_tasks_steps_and_seed_counts():
    longer = Curve(np.array([10, 20]), np.array([[1.0, 50], [2, 50], [3, 50]]))
    results = {"both": {"a": longer, "b": make_single_step_curve(5, 6)}, "only a": {"a": longer}}
    aligned = align_results(results, ["a", "b"])
    assert list(aligned) == ["both"]
    assert aligned["both"]["a"].returns.tolist() == [[1], [2]]
