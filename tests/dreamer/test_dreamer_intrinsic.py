import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import dreamerv3_xp
from dreamer_support import BETA, DREAMERV3_LOSSES, TINY, make_box, make_learner, make_random_batch, make_small_args
from dreamerv3_xp import Args, Ensemble, Rollout, Schedule, make_mlp, train, window_mean
from support import assert_identical, load_checkpoint, read_events, read_scalars


def make_states(*shape):
    return torch.cat([torch.rand(*shape, 32) - 0.5, F.one_hot(torch.randint(4, (*shape, 4)), 4).flatten(-2)], dim=-1)


def compute_bonus(rewards, largest):
    """The intrinsic reward of one step for which the members predict these rewards, and the world model their mean."""
    ensemble, rewards = Ensemble(TINY, members=len(rewards)), torch.tensor(rewards)[:, None]
    ensemble.max_abs_reward.fill_(largest)
    disagreement = ensemble.compute_disagreement(make_states(1), make_mlp(48, 8, 1, 1), lambda _: rewards)
    return ensemble.compute_intrinsic_reward(rewards.mean(dim=0)[None], disagreement[None], torch.ones(1, 1)).item()


@pytest.mark.parametrize(
    ("rewards", "largest", "expected"),
    [
        ([0.0, 0.5, 1.0], 1, 0.5 + 1 / 6),  # the paper's m + v
        ([0.0, 500.0, 1000.0], 1000, 500 + 1000 / 6),  # the same in other units
        ([-3.0, -1.0], 4, -2 + 1 / 4),
        ([-9.0, 9.0], 2, 0 + 2),  # capped
        ([-0.1, 0.1], 0, 0),  # no reward has been seen
        ([0.0, 0.0], 0, 0),
    ],
)
def test_mean_plus_variance_by_hand(rewards, largest, expected):
    assert compute_bonus(rewards, largest) == pytest.approx(expected)


def test_the_window_by_hand():
    x, cont = torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[0.5], [0.0], [1.0]])
    assert window_mean(x, cont, 3).flatten().tolist() == pytest.approx([(1 + 0.5 * 2) / 1.5, 2, 4])
    assert window_mean(x, torch.ones(3, 1), 2).flatten().tolist() == [1.5, 3, 4]
    assert_identical(window_mean(x, cont, 1), x)


@given(st.integers(1, 6), st.integers(1, 8))
def test_the_window_equals_a_plain_loop(steps, length):
    x, cont = torch.randn(steps, 2), torch.rand(steps, 2)
    for t, actual in enumerate(window_mean(x, cont, length)):
        weights = torch.stack([cont[t:later].prod(dim=0) for later in range(t, min(t + length, steps))])
        torch.testing.assert_close(actual, (weights * x[t : t + length]).sum(dim=0) / weights.sum(dim=0))


def test_each_member_corrects_h_by_the_difference_from_its_own_prior():
    ensemble, states, head, rewards = Ensemble(TINY, members=3), make_states(5), make_mlp(48, 8, 1, 1), []
    ensemble.max_abs_reward.fill_(100)
    for k in range(3):
        hidden, output, prior_hidden, prior_output, projection = (
            lambda x, k=k, layer=layer: F.linear(x, layer.weight[k], layer.bias[k, 0]) for layer in ensemble.children()
        )
        h = states[:, :32]
        trained, prior = (
            F.silu(x / (x.square().mean(dim=1, keepdim=True) + 1e-4).sqrt()) for x in (hidden(h), prior_hidden(h))
        )
        difference = output(trained) - prior_output(prior)
        rewards.append(head(torch.cat([h + 4 * projection(difference), states[:, 32:]], dim=1)))
    actual = ensemble.compute_disagreement(states, head, lambda x: x[..., 0])
    torch.testing.assert_close(100 * actual, torch.cat(rewards, dim=1).var(dim=1, correction=0))


def test_members_that_equal_their_priors_equal_the_world_model():
    ensemble, states, head = Ensemble(TINY), make_states(3, 2), make_mlp(48, 8, 1, 1)
    ensemble.max_abs_reward.fill_(1)
    assert ensemble.loss(states).min() > 0.1
    ensemble.hidden.load_state_dict(ensemble.prior_hidden.state_dict())
    ensemble.output.load_state_dict(ensemble.prior_output.state_dict())
    assert ensemble.compute_disagreement(states[0], head, lambda x: x[..., 0]).max() < 1e-12
    assert_identical(ensemble.loss(states), torch.zeros(3, 2))


def test_rarely_visited_states_get_a_bonus_that_changes_the_advantages():
    """The world model predicts a reward of 1 in both sets of states, so only the bonus can tell them apart."""
    learner = make_learner(make_box(3), make_box(2))
    ensemble, head = learner.ensemble, learner.world_model.reward
    ensemble.max_abs_reward.fill_(1)
    common, rare, unrewarded = make_states(3, 1, 8)
    unrewarded[..., 32:] = rare[..., 32:] = common[..., 32:]
    optimizer = torch.optim.Adam([*ensemble.parameters(), *head.parameters()], 1e-2)
    for step in range(400):
        loss = ensemble.loss(common if step % 100 else rare).mean()
        for states, reward in (common, 1.0), (rare, 1.0), (unrewarded, 0.0):
            loss = loss + learner.twohot.loss(head(states), torch.full((1, 8), reward)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    states = torch.cat([common, rare], dim=1).expand(2, -1, -1)  # rollouts of one step, which stay where they are
    rollout = Rollout(states, None, log_prob=-torch.ones(1, 16), entropy=torch.zeros(1, 16))
    predictions = learner.predict_heads(states)
    mixed, metrics = learner.mix_intrinsic_reward(rollout, predictions, BETA)
    advantages = [  # with ln π = −1 and an untrained critic, the policy loss is the weighted advantage
        learner.compute_actor_critic_losses(rollout, predictions._replace(reward=reward, cont=torch.ones(2, 16)))[0]
        for reward in (predictions.reward, mixed)
    ]
    common_gain, rare_gain = (advantages[1]["policy"] - advantages[0]["policy"]).view(2, 8).mean(dim=1)
    assert predictions.reward.flatten().tolist() == pytest.approx([1] * 32, abs=0.05)
    assert rare_gain > 0.02
    assert 0 <= common_gain < rare_gain / 10
    assert metrics["xp/reward_shift"] > 0


def test_a_seed_starts_the_same_run_with_and_without_the_ensemble():
    plain, xp = (load_checkpoint(train(make_small_args(intrinsic=kind))) for kind in ("none", "decay"))
    assert_identical(plain["replay"]["action"], xp["replay"]["action"])


def test_the_ensemble_and_the_other_networks_send_each_other_no_gradient():
    learner = make_learner(make_box(3), make_box(2))
    losses, *_ = learner(make_random_batch(learner), BETA)
    named = {name: w for name, w in learner.named_parameters() if w.requires_grad}

    def reached(loss):
        gradients = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
        return {name for name, gradient in zip(named, gradients, strict=True) if gradient is not None}

    members = {name for name in named if name.startswith("ensemble.")}
    assert reached(losses.pop("ensemble").sum()) == members
    assert reached(sum(loss.sum() for loss in losses.values())) == set(named) - members


def test_the_reward_is_mixed_once_and_only_in_imagination(monkeypatch):
    learner, rewards, compute_lambda_return = (
        make_learner(make_box(3), make_box(2)),
        [],
        dreamerv3_xp.compute_lambda_return,
    )
    monkeypatch.setattr(
        dreamerv3_xp, "compute_lambda_return", lambda r, *rest: rewards.append(r) or compute_lambda_return(r, *rest)
    )
    monkeypatch.setattr(learner.world_model, "predict_reward", lambda s: torch.full(s.shape[:-1], 2.0))
    monkeypatch.setattr(learner.ensemble, "compute_intrinsic_reward", lambda *_: intrinsic)
    intrinsic = torch.tensor([[10.0], [6.0]]).expand(2, 8)
    batch = make_random_batch(learner)
    real = batch["reward"].clone()
    metrics = learner(batch, torch.tensor(0.25)).metrics
    assert rewards[0][1:, 0].tolist() == [0.75 * 2 + 0.25 * 10, 0.75 * 2 + 0.25 * 6]
    assert_identical(rewards[1], real)
    assert metrics["xp/reward_shift"] == 1.5


@pytest.mark.parametrize("reward", [0, -3, 1000])
def test_any_reward_gives_a_finite_bonus_of_its_own_size(reward):
    learner = make_learner(make_box(3), make_box(2), learning_rate=1e-2)
    batch = make_random_batch(learner)
    for step in range(40):
        batch["reward"] = reward / (1 + step // 39) * (torch.rand(4, 2) < 0.5)
        metrics = learner.update(batch, torch.tensor(1.0)).metrics
    assert all(value.isfinite().all() for value in learner.parameters())
    assert learner.ensemble.max_abs_reward == abs(reward)
    assert 0 <= metrics["xp/disagreement"] <= abs(reward)
    assert 0 <= metrics["xp/reward_shift"] <= abs(reward)


def compute_beta(returns):
    schedule = Schedule("slope", 1)
    for episode_return in returns:
        schedule.record_return(episode_return)
    return schedule.get_weight(0)


def test_the_constant_and_the_decay_by_hand():
    assert Schedule("constant", 100).get_weight(70) == 0.5
    assert [Schedule("decay", 100).get_weight(step) for step in (0, 40, 95, 900)] == pytest.approx(
        [1, 1 / math.e, 0.1, 0.1]
    )


def test_the_slope_by_hand():
    rise = 0.1 / math.sqrt(0.05 * 0.95)  # the EMA has gone from 0 to 0.1, and 1 of the last 20 returns is 1
    assert compute_beta([0] * 30 + [1]) == pytest.approx(1 / (1 + math.exp(3 * rise)))
    rise = (0.1 * 0.9**10 - 0.1) / math.sqrt(0.05 * 0.95)
    assert compute_beta([0] * 30 + [1] + [0] * 10) == pytest.approx(1 / (1 + math.exp(3 * rise)))
    assert compute_beta(range(40)) == 0.1
    assert compute_beta(range(0, -40, -1)) == pytest.approx(1 / (1 + math.exp(-3)))


@pytest.mark.parametrize("returns", [[], range(10), [0.1] * 30])
def test_an_undefined_slope_counts_as_flat(returns):
    assert compute_beta(returns) == 0.5


def test_a_longer_budget_does_not_stretch_the_decay():
    run = train(make_small_args(decay_steps=None, total_timesteps=100, log_every=20))
    train(Args(run_dir=run, total_timesteps=120))
    weights = dict(read_scalars(run, "xp/intrinsic_weight"))
    assert [weights[20], weights[120]] == pytest.approx([math.exp(-2.5 * 20 / 25), 0.1])


def test_metrics_and_the_slope_schedule_see_only_real_returns():
    run = train(make_small_args(intrinsic="slope", total_timesteps=120, learning_rate=1e-2))
    lengths = read_scalars(run, "charts/episodic_length")  # CartPole pays 1 a step
    assert read_scalars(run, "charts/episodic_return") == lengths
    assert load_checkpoint(run)["schedule"][0] == [length for _, length in lengths] != []


def test_plain_dreamer_builds_and_logs_nothing_of_xp():
    run = train(make_small_args(replay="uniform", intrinsic="none"))
    saved, tags = load_checkpoint(run), read_events(run).Tags()["scalars"]
    assert "errors" not in saved["replay"]
    assert not [key for key in saved["learner"] if "ensemble" in key]
    assert {tag for tag in tags if tag.startswith(("losses", "xp"))} == {f"losses/{name}" for name in DREAMERV3_LOSSES}
