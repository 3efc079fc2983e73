import copy
import dataclasses
import math

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses import FakeTensor, FakeTensorMode

from alh_support import COUNTER, clone_state_dict, make_learner, make_random_replay
from alh_td3 import MLP, Adam, can_compile
from support import assert_identical, needs_cuda


def make_linear(network, first_row):
    """With a width of 1 and positive inputs, the network computes first_row · inputs."""
    for layer in network.fc1, network.fc2, network.fc3:
        layer.weight.data.fill_(1)
        layer.bias.data.zero_()
    network.fc1.weight.data[0] = torch.tensor(first_row)


def test_one_update_equals_the_hand_calculation():
    sizes = {"env_id": COUNTER, "hidden_size": 1, "hypothesis_size": 1, "localize": False}
    learner = make_learner(**sizes, gamma=0.9, tau=0.25, learning_rate=0.1)
    learner.agent.hypothesis.raw_h0.data.fill_(3.0)  # h = 1
    for actor in learner.agent.actor, learner.target_actor:
        make_linear(actor, [0.5, 0.25])  # a = tanh(s/2 + h/4)
    for critics in learner.critics, learner.target_critics:
        make_linear(critics[0], [1, 2, 0.5])  # Q1 = s + 2a + h/2
        make_linear(critics[1], [2, 1, 1.0])  # Q2 = 2s + a + h
    batch = torch.tensor([[1, 0.5, 1, 0.5, 0, 0], [0.5, 0, 2, 1, 1, 0], [1, 0, 0, 2, 0, 0]])

    metrics = learner.update_td3(batch[None], noise=torch.tensor([[[10.0], [0.0], [1.0]]]))

    # Row 0: the noise is clipped, a' = tanh(0.5) + 0.5 = 0.96212, y = 1 + 0.9 · min(2.92423, 2.96212) = 3.63181.
    # Row 1 is a termination: y = 2. Row 2: a' = tanh(1.25) + 0.2 is clipped to 1, y = 0.9 · min(4.5, 6) = 4.05.
    # Q1 = (2.5, 1, 1.5) and Q2 = (3.5, 2, 3) are too low, so Adam's first step raises each weight by its rate.
    # Then Q1 = 1.21 · (1.1 s + 2.1 a + 0.7) + 0.21, at a = tanh(0.75, 0.5, 0.75), is (4.00191, 2.89674, 4.00191).
    expected = {"qf1_loss": 2.92783, "qf2_loss": 0.37329, "qf_loss": 1.65056, "actor_loss": -3.63352}
    expected |= {"qf1_values": 5 / 3, "qf2_values": 8.5 / 3}
    assert {name: metrics[f"losses/{name}"].item() for name in expected} == pytest.approx(expected, abs=1e-4)
    assert learner.critics[1].fc1.weight[0].tolist() == pytest.approx([2.1, 1.1, 1.1])
    assert learner.agent.actor.fc1.weight[0].tolist() == pytest.approx([0.6, 0.35])
    assert learner.target_critics[0].fc1.weight[0].tolist() == pytest.approx([1.025, 2.025, 0.525])
    assert learner.target_actor.fc1.weight[0].tolist() == pytest.approx([0.525, 0.275])


def test_the_target_reads_the_target_networks():
    learner = make_learner(env_id=COUNTER, hidden_size=1, variant="td3", gamma=1.0)
    make_linear(learner.target_actor, [0.5])
    make_linear(learner.target_critics[0], [9.0, 9.0])
    make_linear(learner.target_critics[1], [1.0, 1.0])
    make_linear(learner.critics[0], [0.0, 0.0])
    metrics = learner.update_td3(torch.tensor([[[0.0, 0, 0, 1, 0, 0]]]), torch.zeros(1, 1, 1))
    assert metrics["losses/qf1_loss"].item() == pytest.approx(1.46212**2, abs=1e-4)  # y = 1 + tanh(0.5)


def test_a_cycle_equals_its_steps_taken_one_by_one():
    whole = make_learner(learning_rate=1e-2, tau=0.5)
    stepped, batches, noise = (
        copy.deepcopy(whole),
        make_random_replay().sample(48).view(3, 16, 10),
        torch.randn(3, 16, 1),
    )
    whole.update_td3(batches, noise)
    args = stepped.args
    stepped.actor_optimizer.minimize, stepped.args = lambda loss: None, dataclasses.replace(args, tau=1e-30)
    for i in 0, 1:  # these move the critics alone
        stepped.update_td3(batches[i, None], noise[i, None])
    del stepped.actor_optimizer.minimize
    stepped.args = args
    stepped.update_td3(batches[2:], noise[2:])
    torch.testing.assert_close(clone_state_dict(whole), clone_state_dict(stepped))


def test_adam_equals_torchs():
    network, x = MLP(3, 8, 2), torch.randn(10, 3)
    reference_network = copy.deepcopy(network)
    adam, reference = Adam(network.parameters(), 0.01), torch.optim.Adam(reference_network.parameters(), 0.01)
    for _ in range(30):
        adam.minimize(network(x).square().mean())
        reference.zero_grad()
        reference_network(x).square().mean().backward()
        reference.step()
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_update_frequencies():
    learner, replay = make_learner(policy_frequency=3), make_random_replay()
    parts = learner.critics, learner.agent.actor, learner.target_critics, learner.agent.hypothesis
    moved = [[] for _ in parts]
    for update in range(12):
        before = [clone_state_dict(part) for part in parts]
        learner.train_step(replay, update)
        for when, part, old in zip(moved, parts, before, strict=True):
            if any(not torch.equal(old[name], new) for name, new in part.state_dict().items()):
                when.append(update)
    assert moved == [[2, 5, 8, 11]] * 3 + [[0, 10]]
    steps = [math.log(1 - adam.bias_correction1, 0.9) for adam in (learner.critic_optimizer, learner.actor_optimizer)]
    assert steps == pytest.approx([12, 4], abs=0.01)


def test_target_noise_is_sampled_per_row():
    learner, seen = make_learner(), []
    learner.update_td3 = lambda batches, noise: seen.append(noise) or {}
    for update in 0, 1:
        learner.train_step(make_random_replay(), update)
    assert seen[0].unique().numel() == 2 * 16


@pytest.mark.parametrize("localize", [True, False])
@pytest.mark.parametrize("detach", [True, False])
def test_td3s_gradients_reach_m_only_in_the_ablation(detach, localize):
    learner = make_learner(detach=detach, localize=localize)
    before = clone_state_dict(learner.agent.hypothesis)
    learner.update_td3(make_random_replay().sample(32).view(2, 16, 10), torch.randn(2, 16, 1))
    after = clone_state_dict(learner.agent.hypothesis)
    moved = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert moved == (set() if detach else {"raw_h0", "encoder"} if localize else {"raw_h0"})


def test_without_localizing_every_row_gets_h0():
    learner = make_learner(localize=False)
    assert_identical(
        learner.compute_hypotheses(learner.make_batch(torch.randn(5, 10))), learner.agent.hypothesis.h0().expand(5, -1)
    )


def test_bfloat16_keeps_values_and_weights_in_float32():
    learner = make_learner(torch.bfloat16, hidden_size=64)
    learner.critics[0].fc3.bias.data += 300  # where bfloat16 has steps of 2
    x = torch.randn(32, 20)
    with learner.autocast():
        values = learner.critics[0](x)
    assert 0 < (values - learner.critics[0](x)).abs().max() < 0.01
    learner.train_step(make_random_replay(), 1)
    assert {tensor.dtype for tensor in learner.state_dict().values()} == {torch.float32}


@pytest.mark.parametrize(
    ("device", "overrides"),
    [
        ("cpu", {}),
        *(
            pytest.param("cuda", s, marks=needs_cuda)
            for s in ({}, {"detach": False}, {"context": "episode"}, {"variant": "td3"})
        ),
    ],
)
def test_compiled_and_eager_updates_agree(device, overrides):
    results, replay = [], make_random_replay(device)
    assert can_compile(replay.storage.device)
    for compile in False, True:
        torch.manual_seed(0)
        learner = make_learner(compile=compile, **overrides).to(device)
        torch.compiler.reset()
        counters.clear()
        for update_index in range(32):
            metrics = learner.train_step(replay, update_index)
        actions, episode_state = [], learner.agent.get_initial_state(1)
        for inputs in torch.randn(3, 1, 5).numpy():
            action, episode_state = learner.agent.select_action(inputs, episode_state, compile=compile)
            actions.append(action)
        results.append((clone_state_dict(learner), actions, metrics))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)
    # TD3's update, M's, and acting.
    assert counters["stats"]["unique_graphs"] == (3 if learner.agent.hypothesis else 2)
    assert not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]


def test_an_update_never_reads_a_value_on_the_host():
    """Fake tensors have shapes but no values, so any branch on a value or copy to the host fails."""
    learner = make_learner()
    with FakeTensorMode(allow_non_fake_inputs=True):
        replay = make_random_replay()
        metrics = learner.train_step(replay, 0) | learner.train_step(replay, 1)
    assert isinstance(metrics["losses/actor_loss"], FakeTensor)


@needs_cuda
def test_an_update_never_synchronizes_with_the_gpu():
    learner, replay = make_learner().cuda(), make_random_replay("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for update in range(2):
            metrics = learner.train_step(replay, update)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["losses/actor_loss"].item() != 0
