import numpy as np
import pytest
import torch

import alh_td3
from alh_support import clone_state_dict, make_learner, make_random_replay, make_small_args
from alh_td3 import Hypothesis, adapt, train
from support import assert_identical, read_scalars


def test_adapting_by_hand():
    assert adapt(torch.tensor([1.0, 0]), torch.tensor([0.28, 0.96])).tolist() == pytest.approx([0.8, 0.6])


def test_a_local_hypothesis_is_a_rollout_over_the_following_rows():
    model, x = Hypothesis(5), torch.randn(16, 5)
    for row, (actual, length) in enumerate(zip(model.local(x), [0, 1, 2, 3] + [4] * 12, strict=True)):
        h = model.raw_h0 / model.raw_h0.norm()
        for k in range(length):
            h = h + model.encode(x[(row + 1 + k) % 16])
            h = h / h.norm()
        torch.testing.assert_close(actual, h)


@pytest.mark.parametrize(("h", "penalty"), [([1.0, 0], 0), ([0.6, 0.8], 0.08), ([0.0, 1], 0.2), ([-1.0, 0], 0.2)])
def test_the_loss_by_hand(h, penalty):
    model = Hypothesis(1, size=2)
    model.raw_h0.data = torch.tensor([1.0, 0])
    model.local = lambda x, context: torch.tensor(h).expand(len(x), -1)
    model.decoder.forward = lambda noisy, h: noisy
    assert model.loss(torch.randn(8, 1), noise=torch.full((4, 8, 1), 0.5)).item() == pytest.approx(0.25 - penalty)


def test_a_constant_feature_that_starts_to_vary_stays_bounded():
    model = Hypothesis(2)
    model.track(torch.tensor([[1.0, 7], [5, 7]]))
    assert model.standardize(torch.tensor([4.0, 8])).tolist() == pytest.approx([0.5, 10])


def test_the_diagnostics_are_zero_for_a_collapsed_model():
    learner = make_learner()
    agent = learner.agent
    agent.hypothesis.encode = lambda x: agent.hypothesis.h0().expand(len(x), -1)
    metrics = alh_td3.compute_diagnostics(learner, make_random_replay())
    assert metrics["hypothesis/validity"] < 1e-5
    assert metrics["hypothesis/robustness"].abs() < 1e-5
    assert metrics["hypothesis/spread"] < 1e-5


def test_hypothesis_encoder_does_not_collapse_on_hopper():
    sizes = {"batch_size": 128, "learning_starts": 5000, "total_timesteps": 13_000}
    run = train(make_small_args(env_id="Hopper-v4", **sizes, log_every=0, eval_episodes=0, policy_frequency=10))
    assert read_scalars(run, "hypothesis/validity")[-1][1] > 0.1
    assert read_scalars(run, "hypothesis/robustness")[-1][1] > 0.05
    assert read_scalars(run, "hypothesis/spread")[-1][1] > 0.3


def test_h_follows_the_episode_changes_no_weight_and_resets():
    agent = make_learner().agent
    model, before = agent.hypothesis, clone_state_dict(agent)
    obs = np.array([0.6, 0.8, 2.0])
    first = agent.act(obs, 0.0)
    assert_identical(agent.episode_state[0, :16], model.h0())
    second = agent.act(-obs, -3.0)
    x = torch.tensor([0.6, 0.8, 2.0, first.item() / 2, -3.0])  # Pendulum's actions are bounded by 2
    torch.testing.assert_close(agent.episode_state[0, :16], adapt(model.h0(), model.encode(x)))
    assert agent.act(-obs, -3.0) != second
    assert_identical(clone_state_dict(agent), before)
    agent.reset()
    assert agent.act(obs, 0.0) == first


@pytest.mark.parametrize(
    ("overrides", "collecting", "evaluating"),
    [({}, True, True), ({"variant": "alh-g"}, False, True), ({"adapt": False}, False, False)],
)
def test_when_each_variant_adapts(monkeypatch, overrides, collecting, evaluating):
    is_h0, step = [], alh_td3.Agent.step

    def spy(self, *inputs):
        episode_state = step(self, *inputs)
        is_h0.append(torch.equal(episode_state[0, :16], self.hypothesis.h0()))
        return episode_state

    monkeypatch.setattr(alh_td3.Agent, "step", spy)
    train(make_small_args(**overrides))  # 160 collected steps, with a new episode at 100, then 200 evaluated ones
    assert np.flatnonzero(is_h0[:160]).tolist() == ([0, 100] if collecting else list(range(160)))
    assert np.flatnonzero(is_h0[160:]).tolist() == ([0] if evaluating else list(range(200)))
