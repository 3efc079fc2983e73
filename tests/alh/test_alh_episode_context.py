import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import alh_td3
from alh_support import make_learner, make_random_replay
from alh_td3 import ReplayBuffer, adapt
from benchmark import hidden_tasks

CPU = torch.device("cpu")


@given(st.integers(1, 12), st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_a_history_crosses_neither_an_episode_boundary_nor_the_write_position(capacity, episode_lengths):
    replay = ReplayBuffer(capacity, 1, 1, CPU)
    episode_steps = [step for length in episode_lengths for step in range(length)]
    for index, step in enumerate(episode_steps):
        replay.add([index], [0], 0, [0], False, step)
    for row in replay.sample(200, history_length=4):
        index, (history, targets) = int(row[0]), row[6:].view(2, 4, 4)
        first = max(index - 4, index - episode_steps[index], len(episode_steps) - capacity)
        assert history[history[:, -1] == 1, 0].tolist() == list(range(first, index))
        earliest = max(index - episode_steps[index], len(episode_steps) - capacity)
        assert first == index or set(targets[:, 0].tolist()) <= set(range(earliest, index))


def test_the_decoders_targets_cover_the_episode_so_far():
    replay = ReplayBuffer(12, 1, 1, CPU)
    for step in range(12):
        replay.add([step], [0], 0, [0], False, step)
    rows = replay.sample(2000, history_length=4)
    assert rows[rows[:, 0] == 11, 6:].view(-1, 2, 4, 4)[:, 1, :, 0].unique().tolist() == list(range(11))


def test_the_h_of_training_equals_the_rollouts_over_the_first_steps_of_an_episode():
    learner = make_learner(context="episode", learning_starts=0)
    learner.agent.normalizer.update(torch.randn(9, 3))
    replay, rollout_hs, episode_state = ReplayBuffer(99, 3, 1, CPU), [], None
    with contextlib.ExitStack() as stack:
        env = alh_td3.open_env(stack, learner.args, {})
        for _ in range(2):
            env.reset()
            for _ in range(5):
                episode_state = alh_td3.collect_transition(learner.args, learner.agent, env, replay, episode_state)
                rollout_hs.append(episode_state[0, :16])
    transitions = replay.sample(100, history_length=4)
    indices = (transitions[:, None, 0] == replay.storage[:10, 0]).int().argmax(dim=1)
    assert len(indices.unique()) == 10
    torch.testing.assert_close(
        learner.compute_hypotheses(learner.make_batch(transitions)), torch.stack(rollout_hs)[indices]
    )


@pytest.mark.parametrize("context", ["batch", "episode"])
def test_the_target_networks_get_the_next_h_only_with_episode_context(context):
    learner, inputs = make_learner(context=context), []
    for network in learner.target_actor, *learner.target_critics:
        network.register_forward_pre_hook(lambda module, args: inputs.append(args[-1]))
    batch = learner.make_batch(make_random_replay().sample(8, learner.history_length))
    h = learner.compute_hypotheses(batch)
    learner.compute_targets(batch, h, torch.zeros(8, 1))
    expected = adapt(h, learner.agent.hypothesis.encode(batch.x)) if context == "episode" else h
    torch.testing.assert_close(inputs, [expected] * 3)


def test_transitions_of_another_episode_do_not_affect_the_loss():
    model, x, noise = alh_td3.Hypothesis(3), torch.randn(6, 3), torch.randn(4, 6, 3)
    members, targets = torch.randn(2, 4, 6, 3)
    mask = torch.arange(4, 0, -1)[:, None, None] <= torch.arange(6)[:, None]  # row i is step i of its episode
    losses = [
        model.loss(x, noise, alh_td3.Context(members.where(is_kept, 0), mask, targets.where(is_kept[-1], 0)))
        for is_kept in (mask, mask | True, ~mask)
    ]
    assert losses[0] == losses[1] != losses[2]


def test_the_denoising_error_of_an_episode_by_hand():
    model, zeros = alh_td3.Hypothesis(3), torch.zeros(4, 1, 3)
    model.decoder.register_forward_hook(lambda *_: zeros)
    context = alh_td3.Context(zeros, torch.ones(4, 1, 1, dtype=bool), zeros + torch.tensor([1.0, 2.0, 3.0]))
    error = model.compute_denoising_error(zeros[0], model.h0(), zeros, context)
    assert error.item() == pytest.approx((1 + 4 + 9) / 3 + 9)


@pytest.mark.parametrize("task", ["PointDirection", "TwoPeaks", "CheetahDirection", "CheetahVelocity"])
def test_a_hidden_parameter_changes_only_the_reward_and_the_oracle_observes_it(task):
    env, oracle = (gym.make(f"{hidden_tasks.__name__}:{task}{suffix}-v0") for suffix in ("", "Oracle"))
    action, parameters = np.full(env.action_space.shape, 0.5, np.float32), set()
    for seed in range(8):
        env.reset(seed=seed)
        oracle.reset(seed=seed)
        (obs, reward, *_, info), (oracle_obs, oracle_reward, *_) = env.step(action), oracle.step(action)
        parameter = oracle_obs[len(obs) :]
        assert (oracle_obs[: len(obs)].tolist(), oracle_reward) == (np.float32(obs).tolist(), reward)
        if task == "PointDirection":
            expected = parameter.sum() / 2
        elif task == "TwoPeaks":
            weights = [-81, -27, 27, 3, -27, -81] if parameter[0] else [-81, -27, 3, 27, -27, -81]
            expected = norm.pdf(obs[0], np.arange(0, 601, 120), 20) @ weights
        else:
            velocity = info["x_velocity"]
            expected = (velocity * parameter[0] if task == "CheetahDirection" else -abs(velocity - parameter[0])) - 0.15
        assert reward == pytest.approx(expected, abs=1e-5)
        parameters.add(parameter[0])
    assert len(parameters) > 1


@pytest.mark.parametrize(("context", "update_count"), [("batch", 2), ("episode", 12)])
def test_m_learns_on_every_step_only_with_episode_context(context, update_count):
    learner, replay = make_learner(context=context), make_random_replay()
    for update_index in range(12):
        learner.train_step(replay, update_index)
    assert learner.agent.hypothesis.num_batches_tracked == update_count
    assert learner.agent.normalizer.batch_count == 2
