"""The timing scripts run. Their results are not checked, as they depend on the machine."""

import re

import pytest
import torch

from benchmark import call_counts, costs, speed


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("alh_td3", "--env-id Pendulum-v1 --learning-starts 10 --hidden-size 8"),
        ("dreamerv3_xp", "--env-id CartPole-v1 --size 1m --batch-size 2 --batch-length 2 --train-ratio 1"),
    ],
)
def test_speed_and_inference_are_measured(script, flags):
    assert speed.measure_script_sps(script, f"{flags} --no-compile", 12, 10, speed.Args(), from_python=True) > 0
    assert re.search(
        r"act [\d.]+ ms, evaluation \d+ steps/s", costs.measure_inference(script, f"{flags} --total-timesteps 12")
    )


@pytest.mark.parametrize(
    ("script", "overrides"),
    [("alh_td3", {"hidden_size": 8}), ("dreamerv3_xp", {"batch_size": 1, "batch_length": 2, "horizon": 1})],
)
def test_a_full_buffer_is_measured(script, overrides, monkeypatch):
    monkeypatch.setattr(costs.xp, "disable_malloc_trim", lambda: None)
    assert re.search(
        r"update [\d.]+ ms.*save.*load", costs.measure_full_buffer(script, 1000, compile=False, **overrides)
    )


def test_operator_calls_leave_out_views_and_allocations():
    x = torch.ones(2, 2)
    assert call_counts.count_operator_calls(lambda: (torch.empty(3), (x.T @ x.reshape(2, 2))[0].sum())) == 2


def test_acting_makes_few_transfers(monkeypatch):
    """Both send their inputs and fetch their episode state. ALH also sends the transition to its replay buffer."""
    monkeypatch.setattr(costs.xp, "disable_malloc_trim", lambda: None)
    assert call_counts.count_transfers() == {"ALH": 3, "Dreamer": 2}
