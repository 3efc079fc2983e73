# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "torch>=2.16", "gymnasium[mujoco]>=1.4", "mujoco>=4.2,<4.3", "numpy>=2.6", "tyro>=1.0.17", "pydantic>=2.14",
#     "tensorboard>=2.22", "tqdm>=4.70", "pillow>=13.1", "filelock>=4.7", "psutil>=7.2",
# ]
# ///
"""ALH on TD3: "Augmenting Decision with Hypothesis in Reinforcement Learning" (Quang and Lauw, ICML 2024).

Paper: https://proceedings.mlr.press/v235/quang24a.html

TD3's actor and critics get one more input, a hypothesis h: a unit vector that summarizes a few observed
x = (state, action, reward). A weak model M computes it. M learns by denoising, and predicts nothing.
During an episode h adapts to each new x, without a gradient step.

    python alh_td3.py --env-id Hopper-v4
    python alh_td3.py --env-id Hopper-v4 --variant td3
    python alh_td3.py --run-dir runs/NAME                   # resume a run

    weak model M         Hypothesis.encode       local hypotheses                Hypothesis.local
    global hypothesis    Hypothesis.h0           denoising, diversity penalty    Hypothesis.loss
    adaptive rollout     adapt, Agent.step       TD3 with h                      Learner.update_td3

Shapes: B batch, S state, A action, X = S + A + 1, D hypothesis, K context set, P --policy-frequency.
"""

import ast
import contextlib
import copy
import dataclasses
import difflib
import functools
import importlib.metadata
import inspect
import io
import itertools
import json
import logging
import math
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, NoReturn, get_type_hints

import filelock
import gymnasium as gym
import numpy as np
import psutil
import pydantic
import torch
import torch._dynamo  # loads triton, which crashes the process if Mesa's OpenGL is loaded first
import torch.nn.functional as F
import tyro
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.wrappers.utils import RunningMeanStd
from PIL import Image
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils import tensorboard
from torch.utils._pytree import tree_leaves, tree_map
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec

EnvKwargs = Annotated[tuple[str, ...], BeforeValidator(lambda kwargs: format_env_kwargs(kwargs))]
EnvFn = Callable[..., gym.Env[Any, Any]] | None


@pydantic.with_config(extra="forbid", allow_inf_nan=False)
@dataclasses.dataclass(frozen=True, init=False)
class Args:
    """One field per flag. Intervals are in environment steps, and 0 disables one."""

    # Experiment
    env_id: str = "Hopper-v4"  # a Gymnasium id, module:Name-v0 for your own, or dm_control/DOMAIN-TASK-v0
    env_kwargs: EnvKwargs = ()  # KEY=VALUE arguments of the environment's constructor
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # seed of the networks, the noise and the episodes
    total_timesteps: PositiveInt = 1_000_000  # environment steps to train for
    init_from: str | Path | None = None  # an agent file or run directory whose weights and flags a new run starts from

    # ALH
    variant: Literal["alh-a", "alh-g", "td3"] = "alh-a"  # collect data with the adaptive h, with h0, or without h
    context: Literal["batch", "episode"] = "batch"  # source of the context sets; episode is not in the paper
    hypothesis_size: PositiveInt = 16  # dimensions of h
    detach: bool = True  # stop the gradients of the actor and the critics at M
    localize: bool = True  # train with one local hypothesis per transition, not with the global one
    adapt: bool = True  # adapt h during an episode; otherwise it stays h0, in evaluation too

    # TD3
    hidden_size: PositiveInt = 256  # width of the two hidden layers of the actor and the critics
    learning_rate: PositiveFloat = 3e-4  # Adam's learning rate for the actor and the critics
    batch_size: PositiveInt = 256  # transitions per update
    buffer_size: PositiveInt = 1_000_000  # capacity of the replay buffer, in transitions
    learning_starts: NonNegativeInt = 25_000  # warm-up steps before the first update
    warmup_actions: Literal["random", "zero"] = "random"  # the actions during warm-up
    gamma: Annotated[float, Field(ge=0, le=1)] = 0.99  # discount factor
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005  # rate of the target networks' Polyak average
    exploration_noise: NonNegativeFloat = 0.1  # standard deviation of the action noise; 1 is half the action range
    policy_noise: NonNegativeFloat = 0.2  # standard deviation of the target action noise, in the same unit
    noise_clip: NonNegativeFloat = 0.5  # bound of the target action noise, in the same unit
    policy_frequency: PositiveInt = 2  # critic updates per update of the actor and the target networks

    # Logging and evaluation
    exp_name: str = "alh_td3"  # part of the default run directory's name
    run_dir: str | Path | None = None  # the run directory; if it contains a checkpoint, that run resumes
    log_every: NonNegativeInt = 1_000  # logging interval
    checkpoint_every: NonNegativeInt = 50_000  # checkpoint interval
    eval_every: NonNegativeInt = 5_000  # evaluation interval
    eval_episodes: NonNegativeInt = 10  # episodes per evaluation
    eval_env_id: str | None = None  # the evaluation environment, if it is not --env-id
    eval_only: bool = False  # evaluate the agent in --run-dir or --init-from, and exit
    capture_video: bool = False  # save the first episode of each evaluation as a GIF
    track: bool = False  # mirror the metrics to Weights & Biases
    wandb_project_name: str = "alh-td3"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team

    # Hardware
    cuda: bool = True  # use a GPU if one is available
    torch_deterministic: bool = True  # use deterministic cuDNN kernels
    threads: Annotated[int, Field(ge=0, le=1024)] = 0  # CPU threads for torch; 0 selects them by cores and sizes
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of the hidden layers; auto selects the faster one
    compile: bool = True  # use torch.compile

    # The keywords that the caller passed. A resumed run takes all other values from its checkpoint.
    explicit_fields: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def __init__(self, **values: Any) -> None:
        initialize_args(self, {"explicit_fields": tuple(values)} | values)


HYPOTHESIS_LEARNING_RATE = 1e-3
HYPOTHESIS_UPDATE_INTERVAL = 10  # steps per update of the state normalizer, and of M with --context batch
NORMALIZED_STATE_STD = 0.5  # narrow inputs keep the early critic smooth, which helps the actor past local maxima
NORMALIZED_STATE_BOUND = 5.0

# ---- The hypothesis: what ALH adds to TD3 ----


def adapt(h: Tensor, embedding: Tensor) -> Tensor:
    """h' = norm(h + M(x)): move the hypothesis towards the embedding M(x) of a new observation."""
    return F.normalize(h + embedding, dim=-1)  # (B, D)


class Context(NamedTuple):
    """For --context episode: the K observations before each transition, oldest first, in place of the paper's sets."""

    x: Tensor  # (K, B, X)
    mask: Tensor  # (K, B, 1), False where the episode has fewer
    targets: Tensor  # (K, B, X), random earlier observations of the episode, for the decoder to denoise


class Hypothesis(nn.Module):
    """The weak model M, the global hypothesis h0, and the denoising decoder that trains both."""

    DIVERSITY_WEIGHT = 0.1
    MAX_SQUARED_DISTANCE = 2.0  # of orthogonal unit vectors; without this bound the loss is lowest at h = −h0
    SHORT_CONTEXT_FRACTION = 0.25  # of the context sets, which have 0 to K − 1 members, as early in an episode
    MIN_TRACKING_RATE = 0.01
    VARIANCE_EPSILON = 1e-8
    STANDARDIZED_BOUND = 10.0  # for entries whose variance has been 0 so far

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, x_size: int, size: int = 16, width: int = 64, set_size: int = 4) -> None:
        super().__init__()
        self.set_size = set_size
        self.encoder = MLP(x_size, width, size, F.silu)
        self.decoder = MLP(x_size + size, width, x_size, F.silu)
        self.raw_h0 = nn.Parameter(F.normalize(torch.randn(size), dim=0))
        self.register_buffer("running_mean", torch.zeros(x_size))
        self.register_buffer("running_var", torch.ones(x_size))
        self.register_buffer("num_batches_tracked", torch.zeros(()))

    def h0(self) -> Tensor:
        """The global hypothesis, which applies before the first observation of an episode."""
        return F.normalize(self.raw_h0, dim=0)  # (D,)

    def encode(self, x: Tensor) -> Tensor:
        """M(x): the unit-length embedding of each observation."""
        return F.normalize(self.encoder(self.standardize(x)), dim=-1)  # (B, D)

    def build_context_sets(self, rows: Tensor) -> Tensor:
        """The paper's context sets: the K rows after each row of the batch. The batch is random, so they are too."""
        return torch.stack([rows.roll(-k, dims=-2) for k in range(1, self.set_size + 1)])  # (K, B, ·)

    def get_context_masks(self, x: Tensor, shorten: bool) -> list[Tensor]:
        """Whether each row uses member k of its set. With `shorten`, a quarter of the rows use only 0 to K − 1."""
        index = torch.arange(x.shape[-2], device=x.device)[:, None]
        short_count = int(len(index) * self.SHORT_CONTEXT_FRACTION) if shorten else 0
        lengths = torch.where(index < short_count, index % self.set_size, self.set_size)
        return [k < lengths for k in range(self.set_size)]  # each (B, 1)

    def local(self, x: Tensor, context_length: int | None = None, context: Context | None = None) -> Tensor:
        """One hypothesis per row, computed as in a rollout: h0, adapted to each member of the row's context set."""
        if context is None:
            embeddings = self.build_context_sets(self.encode(x))
            masks = self.get_context_masks(x, shorten=context_length is None)
        else:
            embeddings = self.encode(context.x)
            masks = list(context.mask)
        h = self.h0().expand(*x.shape[:-1], -1)
        for embedding, mask in zip(embeddings[:context_length], masks[:context_length], strict=True):
            h = torch.where(mask, adapt(h, embedding), h)
        return h  # (B, D)

    def compute_denoising_error(self, x: Tensor, h: Tensor, noise: Tensor, context: Context | None = None) -> Tensor:
        """E(h) = mean (decoder(x + noise, h) − x)² over each context set's standardized x, or `context.targets`."""
        targets = self.standardize(context.targets) if context else self.build_context_sets(self.standardize(x))
        denoised = self.decoder(targets + noise, h.expand(self.set_size, len(x), -1))  # (K, B, X)
        if context is None:
            return F.mse_loss(denoised, targets)
        # h can help with distant targets only through what the whole episode shares. The reward counts as much as all
        # of x, or h would describe the state and miss a reward function that differs between episodes.
        error = (denoised - targets).where(context.mask[-1], 0).square()
        return error.mean() + error[..., -1].mean()

    def loss(self, x: Tensor, noise: Tensor, context: Context | None = None) -> Tensor:
        """E(h) − 0.1 · min(‖h − sg(h0)‖², 2), where sg stops the gradient and `noise` is standard normal."""
        h = self.local(x, context=context)
        squared_distance = (h - self.h0().detach()).square().sum(dim=-1)
        diversity = squared_distance.clamp(max=self.MAX_SQUARED_DISTANCE).mean()
        return self.compute_denoising_error(x, h, noise, context) - self.DIVERSITY_WEIGHT * diversity

    def track(self, x: Tensor) -> None:
        """Update the running mean and variance of x: a cumulative average at first, then an exponential one."""
        self.num_batches_tracked += 1
        rate = (1 / self.num_batches_tracked).clamp(min=self.MIN_TRACKING_RATE)
        self.running_mean.lerp_(x.mean(dim=0), rate)
        self.running_var.lerp_((x - self.running_mean).square().mean(dim=0), rate)

    def standardize(self, x: Tensor) -> Tensor:
        """Scale all of x, action and reward too, to zero mean and unit variance. Otherwise M collapses."""
        standardized = (x - self.running_mean) * (self.running_var + self.VARIANCE_EPSILON).rsqrt()
        return standardized.clamp(-self.STANDARDIZED_BOUND, self.STANDARDIZED_BOUND)


# ---- Networks and the agent ----


class MLP(nn.Module):
    """Two hidden layers, which follow torch.autocast, and an output layer that is always float32."""

    class Linear(nn.Linear):
        """Written so that torch.compile fuses the bias, or a whole single-output layer, with the activation."""

        def forward(self, x: Tensor) -> Tensor:
            if self.out_features == 1:
                return (x * self.weight[0]).sum(dim=-1, keepdim=True) + self.bias
            return F.linear(x, self.weight) + self.bias

    def __init__(self, in_features: int, hidden_size: int, out_features: int, activation: Any = F.relu) -> None:
        super().__init__()
        self.fc1 = self.Linear(in_features, hidden_size)
        self.fc2 = self.Linear(hidden_size, hidden_size)
        self.fc3 = self.Linear(hidden_size, 1) if out_features == 1 else nn.Linear(hidden_size, out_features)
        self.activation = activation

    def forward(self, *inputs: Tensor) -> Tensor:
        x = self.activation(self.fc1(torch.cat(inputs, dim=-1)))
        x = self.activation(self.fc2(x))
        with torch.autocast(x.device.type, enabled=False):
            return self.fc3(x)


class Actor(MLP):
    """a = π(s, h), in [−1, 1]."""

    def forward(self, state: Tensor, h: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(state, h).tanh()


class QNetwork(MLP):
    """Q(s, a, h)."""

    def __init__(self, in_features: int, hidden_size: int) -> None:
        super().__init__(in_features, hidden_size, out_features=1)


class Normalizer(nn.Module):
    """Scales states by the statistics of all batches so far, so that their units do not matter. Not in the paper."""

    mean: Tensor
    var: Tensor
    scale: Tensor
    bound: Tensor
    batch_count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name in "mean", "var", "scale":
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("bound", torch.tensor(NORMALIZED_STATE_BOUND))
        self.register_buffer("batch_count", torch.zeros(()))

    def update(self, states: Tensor) -> None:
        self.batch_count += 1
        rate = 1 / self.batch_count
        var, mean = torch.var_mean(states, dim=0, correction=0)
        self.var.lerp_(var + (1 - rate) * (mean - self.mean).square(), rate)
        self.mean.lerp_(mean, rate)
        self.scale.copy_(NORMALIZED_STATE_STD / self.var.sqrt().clamp(min=1e-30))  # only to avoid 0 / 0

    def forward(self, state: Tensor) -> Tensor:
        """An entry that has been constant gives 0 at that value, and ±bound at any other."""
        return ((state - self.mean) * self.scale).clamp(-self.bound, self.bound)


class Agent(nn.Module):
    """The networks that acting needs: the normalizer, the actor and M.

    An episode state is [h, state, action] of the previous step. Zeros start an episode.
    """

    def __init__(self, args: Args, spaces: "SpaceAdapter") -> None:
        super().__init__()
        self.spaces = spaces
        self.adaptive = args.adapt
        self.exploration_noise = args.exploration_noise
        self.x_size = spaces.state_size + spaces.action_size + 1
        self.h_size = 0 if args.variant == "td3" else args.hypothesis_size  # plain TD3's h has no entries
        self.normalizer = Normalizer(spaces.state_size)
        self.actor = Actor(spaces.state_size + self.h_size, args.hidden_size, spaces.action_size)
        self.hypothesis = Hypothesis(self.x_size, self.h_size) if self.h_size else None
        self.reset()

    def get_initial_state(self, count: int) -> Tensor:
        return self.normalizer.mean.new_zeros(count, self.h_size + self.x_size - 1)

    def step(self, inputs: Tensor, episode_state: Tensor) -> Tensor:
        """The adaptive rollout: h ← norm(h + M(x)), then a = π(s, h) + noise. Returns the next episode state."""
        state, reward, noise = inputs.split([self.spaces.state_size, 1, self.spaces.action_size], dim=-1)
        h, state_action = episode_state.split([self.h_size, self.x_size - 1], dim=-1)
        if model := self.hypothesis:
            x = self.normalize_x(torch.cat([state_action, reward], dim=-1))
            should_adapt = h.any(dim=-1, keepdim=True) & self.adaptive
            h = torch.where(should_adapt, adapt(h, model.encode(x)), model.h0())
        action = (self.actor(self.normalizer(state), h) + noise).clamp(-1, 1)
        return torch.cat([h, state, action], dim=-1)

    def normalize_x(self, x: Tensor) -> Tensor:
        size = self.spaces.state_size
        return torch.cat([self.normalizer(x[..., :size]), x[..., size:]], dim=-1)

    @torch.no_grad()
    def select_action(
        self, inputs: np.ndarray, episode_state: Tensor, compile: bool = False
    ) -> tuple[np.ndarray, Tensor]:
        """Return actions in [−1, 1] and the next episode state, for rows of [state, reward, action noise]."""
        tensor = torch.as_tensor(inputs, dtype=torch.float32, device=episode_state.device)
        episode_state = maybe_compile(self.step, compile)(tensor, episode_state)
        return episode_state.cpu().numpy()[:, -self.spaces.action_size :], episode_state

    def forward(
        self, obs: Tensor, reward: Tensor, episode_state: Tensor, deterministic: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The complete policy, in the environment's units, for torch.export. `reward` follows the previous action."""
        state = (obs.reshape(obs.shape[0], -1) - torch.as_tensor(self.spaces.origin, device=obs.device)).float()
        noise = torch.zeros_like(episode_state[:, -self.spaces.action_size :])
        noise = noise if deterministic else self.exploration_noise * torch.randn_like(noise)
        episode_state = self.step(torch.cat([state, reward.float()[:, None], noise], dim=-1), episode_state)
        return self.spaces.to_env_units(episode_state[:, -self.spaces.action_size :]), episode_state

    def reset(self) -> None:
        """Start an episode for `act`: h ← h0."""
        self.episode_state = self.get_initial_state(1)

    @torch.no_grad()
    def act(self, obs: Any, reward: float = 0.0, deterministic: bool = True) -> Any:
        """Return the environment's action for `obs`, given the reward of the previous action."""
        device = self.normalizer.mean.device
        flat_obs = check_finite("observation", gym.spaces.flatten(self.spaces.observation_space, obs))
        inputs = (torch.tensor(np.array([x]), device=device) for x in (flat_obs, np.asarray(reward).item()))
        action, self.episode_state = self(*inputs, self.episode_state.to(device), deterministic)
        return gym.spaces.unflatten(self.spaces.action_space, action[0].cpu().numpy())


# ---- The TD3 update ----


class Batch(NamedTuple):
    state: Tensor  # normalized
    action: Tensor
    reward: Tensor
    next_state: Tensor  # normalized
    terminated: Tensor
    episode_step: Tensor
    history: Tensor  # the earlier transitions that `ReplayBuffer.sample` appends; empty with --context batch

    @property
    def x(self) -> Tensor:
        return torch.cat([self.state, self.action, self.reward], dim=-1)


class Learner(nn.Module):
    """The agent and all that trains it: twin critics, target networks and optimizers."""

    transitions: Tensor  # the P batches of the current TD3 update
    noise: Tensor  # their target action noise

    def __init__(self, args: Args, agent: Agent, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.args = args
        self.agent = agent
        self.dtype = dtype
        state_size = agent.spaces.state_size
        action_size = agent.spaces.action_size
        self.critics = nn.ModuleList(
            QNetwork(state_size + action_size + agent.h_size, args.hidden_size) for _ in range(2)
        )
        self.target_actor = copy.deepcopy(agent.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        shared_params = []  # with --no-detach, both TD3 losses also train M
        if model := agent.hypothesis:
            self.hypothesis_optimizer = Adam(model.parameters(), HYPOTHESIS_LEARNING_RATE)
            if not args.detach:
                shared_params = [model.raw_h0, *(model.encoder.parameters() if args.localize else [])]
        self.critic_optimizer = Adam([*self.critics.parameters(), *shared_params], args.learning_rate)
        self.actor_optimizer = Adam([*agent.actor.parameters(), *shared_params], args.learning_rate)
        self.history_length = model.set_size if model and args.context == "episode" else 0
        history_size = 2 * self.history_length * (agent.x_size + 1)
        self.column_sizes = [state_size, action_size, 1, state_size, 1, 1, history_size]
        batch_shape = (args.policy_frequency, args.batch_size)
        self.register_buffer("transitions", torch.zeros(*batch_shape, sum(self.column_sizes)))
        self.register_buffer("noise", torch.zeros(*batch_shape, action_size))

    def train_step(self, replay: "ReplayBuffer", update_index: int) -> dict[str, Tensor]:
        """Sample a batch. Update the normalizer and M when they are due, and TD3 on every P-th call, with P batches."""
        metrics: dict[str, Tensor] = {}
        batch_index = update_index % self.args.policy_frequency
        transitions = replay.sample(self.args.batch_size, self.history_length, out=self.transitions[batch_index])
        if is_due := update_index % HYPOTHESIS_UPDATE_INTERVAL == 0:
            self.agent.normalizer.update(transitions[:, : self.agent.spaces.state_size])
        # With episode context, M learns on every call: it must tell tasks apart before the actor settles on one.
        if (model := self.agent.hypothesis) and (is_due or self.history_length):
            noise = torch.randn(model.set_size, len(transitions), self.agent.x_size, device=transitions.device)
            metrics |= maybe_compile(self.update_hypothesis, self.args.compile)(transitions, noise)
        self.noise[batch_index].normal_()
        if batch_index == self.args.policy_frequency - 1:
            metrics |= maybe_compile(self.update_td3, self.args.compile)(self.transitions, self.noise)
        return metrics

    def update_hypothesis(self, transitions: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """One gradient step of M, its decoder and h0."""
        model = self.agent.hypothesis
        assert model is not None
        batch = self.make_batch(transitions)
        model.track(batch.x)
        loss = model.loss(batch.x, noise, self.get_context(batch))
        self.hypothesis_optimizer.minimize(loss)
        return {"losses/hypothesis_loss": loss.detach()}

    def update_td3(self, transitions: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """P critic updates, then one update of the actor and the target networks. Returns the metrics to log."""
        batches = self.make_batch(transitions)  # each column is (P, B, ·)
        with torch.no_grad():  # the target networks change last, so one pass serves all P batches
            hypotheses = self.compute_hypotheses(batches)
            targets = self.compute_targets(batches, hypotheses, noise)
        for i in range(len(targets)):
            batch = Batch(*(column[i] for column in batches))
            h = hypotheses[i] if self.args.detach else self.compute_hypotheses(batch)
            metrics = self.update_critics(batch, h, targets[i])
        h = hypotheses[-1] if self.args.detach else self.compute_hypotheses(batch)
        metrics |= self.update_actor(batch, h)
        self.update_target_networks()
        return {tag: value.detach() for tag, value in metrics.items()}

    def compute_hypotheses(self, batch: Batch) -> Tensor:
        """The h of each transition."""
        model = self.agent.hypothesis
        if model is None:
            return batch.state[..., :0]
        if not self.args.localize:
            return model.h0().expand(*batch.state.shape[:-1], -1)
        with self.autocast():
            return model.local(batch.x, context=self.get_context(batch))

    def compute_targets(self, batch: Batch, h: Tensor, noise: Tensor) -> Tensor:
        """y = r + γ · (1 − terminated) · min(Q1'(s', a', h), Q2'(s', a', h)), with a' = π'(s', h) + clipped noise."""
        clipped_noise = (self.args.policy_noise * noise).clamp(-self.args.noise_clip, self.args.noise_clip)
        with self.autocast():
            if self.history_length and self.args.localize and (model := self.agent.hypothesis):
                h = adapt(h, model.encode(batch.x))  # in s', a rollout has also observed this transition
            next_action = (self.target_actor(batch.next_state, h) + clipped_noise).clamp(-1, 1)
            next_q1, next_q2 = (critic(batch.next_state, next_action, h) for critic in self.target_critics)
        return batch.reward + self.args.gamma * (1 - batch.terminated) * torch.minimum(next_q1, next_q2)

    def update_critics(self, batch: Batch, h: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Minimize (Q1(s, a, h) − y)² + (Q2(s, a, h) − y)²."""
        with self.autocast():
            q1, q2 = (critic(batch.state, batch.action, h) for critic in self.critics)
        qf1_loss = F.mse_loss(q1, target)
        qf2_loss = F.mse_loss(q2, target)
        self.critic_optimizer.minimize(qf1_loss + qf2_loss)
        return {
            "losses/qf1_values": q1.mean(),
            "losses/qf2_values": q2.mean(),
            "losses/qf1_loss": qf1_loss,
            "losses/qf2_loss": qf2_loss,
            "losses/qf_loss": (qf1_loss + qf2_loss) / 2,
        }

    def update_actor(self, batch: Batch, h: Tensor) -> dict[str, Tensor]:
        """Maximize Q1(s, π(s, h), h)."""
        with self.autocast():
            actor_loss = -self.critics[0](batch.state, self.agent.actor(batch.state, h), h).mean()
        self.actor_optimizer.minimize(actor_loss)
        return {"losses/actor_loss": actor_loss}

    def update_target_networks(self) -> None:
        """The Polyak average w' ← (1 − τ) · w' + τ · w."""
        for target, online in (self.target_actor, self.agent.actor), (self.target_critics, self.critics):
            for target_param, param in zip(target.parameters(), online.parameters(), strict=True):
                target_param.lerp_(param.detach(), self.args.tau)

    def make_batch(self, transitions: Tensor) -> Batch:
        batch = Batch(*transitions.split(self.column_sizes, dim=-1))
        normalize = self.agent.normalizer
        return batch._replace(state=normalize(batch.state), next_state=normalize(batch.next_state))

    def get_context(self, batch: Batch) -> Context | None:
        if not self.history_length:
            return None
        history = batch.history.unflatten(-1, (2 * self.history_length, -1)).movedim(-2, 0)  # (2·K, B, X + 1)
        x, targets = self.agent.normalize_x(history[..., :-1]).chunk(2)
        return Context(x, history[: len(x), ..., -1:] > 0, targets)

    def autocast(self) -> torch.autocast:
        """The context in which hidden layers run in `self.dtype`."""
        return torch.autocast(self.noise.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


# ---- The replay buffer and the training loop ----


class ReplayBuffer:
    """A ring buffer of transitions [state, action, reward, next state, terminated, episode step], on the device."""

    def __init__(self, capacity: int, state_size: int, action_size: int, device: torch.device) -> None:
        self.storage = torch.empty(capacity, 2 * state_size + action_size + 3, device=device)
        self.x_size = state_size + action_size + 1
        self.insert_count = 0

    def __len__(self) -> int:
        return min(self.insert_count, len(self.storage))

    def add(self, state: Any, action: Any, reward: float, next_state: Any, terminated: bool, episode_step: int) -> None:
        transition = np.concatenate([state, action, [reward], next_state, [terminated, episode_step]], dtype=np.float32)
        self.storage[self.insert_count % len(self.storage)] = torch.from_numpy(transition)
        self.insert_count += 1

    def sample(self, count: int, history_length: int = 0, out: Tensor | None = None) -> Tensor:
        """Return random transitions, each followed by [x, is valid] of 2·K earlier ones of its episode.

        K is `history_length`. The first K directly precede the transition, and the other K are random.
        """
        indices = torch.randint(len(self), (count,), device=self.storage.device)
        if not history_length:
            return torch.index_select(self.storage, 0, indices, out=out)
        preceding_count = (indices - self.insert_count) % len(self)  # of transitions that have not been overwritten
        max_offset = torch.minimum(self.storage[indices, -1], preceding_count)[:, None]
        recent_offsets = torch.arange(history_length, 0, -1, device=indices.device).expand(count, -1)
        random_offsets = 1 + (max_offset * torch.rand(count, history_length, device=indices.device)).long()
        offsets = torch.cat([recent_offsets, random_offsets], dim=1)
        is_valid = offsets <= max_offset
        x = self.storage[(indices[:, None] - offsets) % len(self), : self.x_size]
        return torch.cat([self.storage[indices], torch.cat([x, is_valid[..., None]], dim=-1).flatten(1)], 1, out=out)


def collect_transition(
    args: Args, agent: Agent, env: "ResumableEnv", replay: ReplayBuffer, episode_state: Tensor
) -> Tensor:
    """Take one environment step, store its transition, and return the next episode state."""
    state = env.obs
    if env.is_first or args.variant == "alh-g":  # ALH-g collects with h0, and adapts in evaluation only
        episode_state = agent.get_initial_state(1)
    if replay.insert_count >= args.learning_starts or args.init_from:  # one transition is inserted per step
        noise = args.exploration_noise * torch.randn(agent.spaces.action_size).numpy()
        inputs = np.concatenate([state, [env.reward], noise])[None]
        (action,), episode_state = agent.select_action(inputs, episode_state, args.compile)
    elif args.warmup_actions == "random":
        action = 2 * torch.rand(agent.spaces.action_size).numpy() - 1
    else:
        action = agent.spaces.zero_action
    episode_step = len(env.actions)
    env.step(action)
    replay.add(state, action, env.reward, env.obs, env.is_terminal, episode_step)  # a truncation still bootstraps
    return episode_state


def train(args: Args, env_fn: EnvFn = None) -> Path:
    """Start or resume a run, and return its directory. `env_fn` creates the environment, in place of --env-id."""
    with contextlib.ExitStack() as stack:
        checkpointer = Checkpointer(stack, args, env_fn)
        args, checkpoint = checkpointer.load()
        device, dtype = configure_torch(args)
        env = open_env(stack, args, checkpoint, env_fn)
        evaluator = Evaluator(stack, args, env, checkpointer.run_dir, checkpoint)
        if args.eval_only or checkpoint.get("step", 0) >= args.total_timesteps:
            return evaluate_checkpoint(args, checkpoint, evaluator, device)

        check_memory(args, env.spaces, device)
        agent = Agent(args, env.spaces)
        learner = Learner(args, agent, dtype).to(device)
        capacity = min(args.buffer_size, args.total_timesteps)
        replay = ReplayBuffer(capacity, env.spaces.state_size, env.spaces.action_size, device)
        logger = Logger(stack, args, checkpointer, checkpoint)
        logger.print_header(args, env.spaces, device, dtype)
        episode_state, metrics = load_training_state(checkpoint, learner, replay, env)
        stop_handler = StopHandler(stack, checkpointer.run_dir, env_fn)

        def save_checkpoint() -> None:
            state = get_training_state(learner, replay, env, episode_state, metrics)
            state["pending_eval_step"] = evaluator.pending_step
            checkpointer.save(get_agent_state(learner, env, state["step"]), state, logger)

        if replay.insert_count == 0:
            save_checkpoint()
        for global_step in range(replay.insert_count + 1, args.total_timesteps + 1):
            episode_state = collect_transition(args, agent, env, replay, episode_state)
            if env.is_last:
                logger.log_episode(global_step, env.episode_return, len(env.actions))
                env.reset()
            if global_step > args.learning_starts:
                metrics |= learner.train_step(replay, update_index=global_step - args.learning_starts - 1)

            evaluator.evaluate_if_due(learner, global_step, logger, on_error=save_checkpoint)
            if is_interval_step(args, global_step, args.log_every):
                diagnostics = compute_diagnostics(learner, replay) if metrics else {}
                logger.log_progress(global_step, metrics | diagnostics)
            should_stop = stop_handler.received_signal != 0
            if is_interval_step(args, global_step, args.checkpoint_every) or should_stop:
                save_checkpoint()
            if should_stop:
                stop_handler.exit()
            logger.progress_bar.update()
    return evaluator.print_summary()


# ======================================================================================================================
# Only infrastructure follows: the optimizer, compilation, environments, evaluation, checkpoints, logging and the
# command line. The algorithm is complete above this line.
# ======================================================================================================================

# ---- The optimizer and compilation ----


class Adam(nn.Module):
    """Adam as tensor operations, which compile into one graph with the loss. torch.optim.Adam breaks the graph."""

    BETAS = (0.9, 0.999)
    EPSILON = 1e-8

    lr: Tensor
    bias_correction1: Tensor
    bias_correction2: Tensor

    def __init__(self, params: Iterable[nn.Parameter], learning_rate: float) -> None:
        super().__init__()
        self.params = list(params)
        self.exp_avg = nn.ParameterList(torch.zeros_like(param) for param in self.params).requires_grad_(False)
        self.exp_avg_sq = copy.deepcopy(self.exp_avg)
        self.moments = list(zip(self.exp_avg, self.exp_avg_sq, strict=True))  # a plain list needs far fewer guards
        self.register_buffer("lr", torch.tensor(learning_rate), persistent=False)
        self.register_buffer("bias_correction1", torch.zeros(()))
        self.register_buffer("bias_correction2", torch.zeros(()))

    @property
    def learning_rate(self) -> float:
        """Stored in a tensor, so that a new value needs no recompilation."""
        return self.lr.item()

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.lr.fill_(value)

    def minimize(self, loss: Tensor) -> None:
        """w ← w − lr · m̂ / (√v̂ + ε), where m̂ and v̂ are bias-corrected averages of the gradient and its square."""
        grads = torch.autograd.grad(loss, self.params)
        rate1, rate2 = (1 - beta for beta in self.BETAS)
        with torch.no_grad():
            self.bias_correction1 += rate1 * (1 - self.bias_correction1)  # 1 − βᵗ is the same average of a constant 1
            self.bias_correction2 += rate2 * (1 - self.bias_correction2)
            step_size = self.lr * (1 / self.bias_correction1)
            correction = 1 / self.bias_correction2
            for param, grad, (exp_avg, exp_avg_sq) in zip(self.params, grads, self.moments, strict=True):
                exp_avg += rate1 * (grad - exp_avg)
                exp_avg_sq += rate2 * (grad * grad - exp_avg_sq)
                param.sub_(step_size * exp_avg / ((correction * exp_avg_sq).sqrt() + self.EPSILON))


def maybe_compile(method: Any, enabled: bool) -> Callable[..., Any]:
    """Return a module's bound `method`, compiled if `enabled`. The module is an argument of the compiled function."""
    if not enabled:
        return method
    module = method.__self__
    return functools.partial(compile_function(method.__func__, next(module.parameters()).device), module)


@functools.cache
def compile_function(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    if not can_compile(device):
        return function
    torch._dynamo.config.trace_autograd_ops = True  # the backward pass is part of the graph
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # a new forward hook causes a recompilation
    if device.type == "cuda":
        graphed = torch.compile(function, dynamic=False, options={"triton.cudagraphs": True})
        return lambda *inputs: tree_map(torch.clone, graphed(*inputs))  # the next CUDA graph overwrites the outputs
    # Call the kernels from C++, and turn acting's single-row matrix multiplications into fused loops.
    options: Any = {"cpp_wrapper": True, "size_asserts": False, "post_grad_fusion_options": {"decompose_mm_pass": {}}}
    return torch.compile(function, dynamic=False, options=options)


@functools.cache
def can_compile(device: torch.device) -> bool:
    print_line("Compiling. This takes a minute or two if the result is not cached yet; --no-compile skips it.")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns of a missing CUDA on a CPU
    try:
        torch.compile(torch.neg, options={"cpp_wrapper": device.type == "cpu"})(torch.ones(1, device=device))
    except RuntimeError:
        print_line("Training uncompiled, which is slower: torch.compile needs a C++ compiler and Python's headers.")
        return False
    return True


MIN_MULTIPLICATIONS_PER_THREAD = 2**22  # in one hidden layer; with fewer, a thread costs more than it saves


def configure_torch(args: Args) -> tuple[torch.device, torch.dtype]:
    """Seed torch, and return the device and the dtype of the hidden layers."""
    torch.manual_seed(args.seed)
    useful_thread_count = max(1, args.batch_size * args.hidden_size**2 // MIN_MULTIPLICATIONS_PER_THREAD)
    torch.set_num_threads(args.threads or min(torch.get_num_threads(), useful_thread_count))
    torch.backends.cudnn.deterministic = args.torch_deterministic
    if args.compile:
        torch.compiler.reset()  # earlier runs in this process would count towards the recompilation limit
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    # In layers narrower than 128, and on a GPU, the conversions cost more than bfloat16 saves.
    is_faster = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") and args.hidden_size >= 128
    use_bfloat16 = args.precision == "bfloat16" or (args.precision == "auto" and is_faster)
    return device, torch.bfloat16 if use_bfloat16 else torch.float32


# ---- Memory ----


def estimate_memory(args: Args, spaces: "SpaceAdapter") -> dict[str, int]:
    """Return the approximate bytes that a run needs on its device, keyed by the flags that determine them."""
    width = spaces.state_size + spaces.action_size + args.hypothesis_size + args.hidden_size
    buffer_floats = min(args.buffer_size, args.total_timesteps) * (2 * spaces.state_size + spaces.action_size + 3)
    param_floats = 3 * 5 * width * args.hidden_size  # 3 networks, each with a target, a gradient and 2 moments
    activation_floats = 4 * args.policy_frequency * args.batch_size * width
    return {
        f"--buffer-size {args.buffer_size}": 4 * buffer_floats,
        f"--hidden-size {args.hidden_size} with --hypothesis-size {args.hypothesis_size}": 4 * param_floats,
        f"--batch-size {args.batch_size} with --policy-frequency {args.policy_frequency}": 4 * activation_floats,
    }


def check_memory(args: Args, spaces: "SpaceAdapter", device: torch.device) -> None:
    require_memory(estimate_memory(args, spaces), device)


def estimate_run_memory(args: Args) -> int:
    """Return the approximate bytes of host memory that a run on a CPU needs, for a scheduler."""
    with make_env(args) as env:
        spaces = SpaceAdapter(env)
    return PROCESS_BYTES + sum(estimate_memory(args, spaces).values())


PROCESS_BYTES = 2**29  # Python, torch and the environments
CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit(device: torch.device) -> int:
    """Return the free bytes of a GPU, or the lowest of the host's physical, cgroup and Slurm limits."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    limits = [psutil.virtual_memory().total]
    cgroups = CGROUP_FILE.read_text() if CGROUP_FILE.exists() else ""
    for controller, cgroup in re.findall(r"(?m)^\d+:(memory|):/(.*)", cgroups):
        for directory in Path(cgroup), *Path(cgroup).parents:  # a parent's limit applies too
            path = CGROUP_ROOT / controller / directory / ("memory.limit_in_bytes" if controller else "memory.max")
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(path.read_text()))
    slurm = {name: int(os.getenv(f"SLURM_{name}") or 0) for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")}
    limits.append(2**20 * (slurm["MEM_PER_NODE"] or slurm["MEM_PER_CPU"] * slurm["CPUS_ON_NODE"]))
    return min(limit for limit in limits if limit > 0)


def require_memory(bytes_by_flag: dict[str, int], device: torch.device) -> None:
    required = sum(bytes_by_flag.values()) + PROCESS_BYTES
    if required > (limit := get_memory_limit(device)):
        raise UsageError(
            f"the run requires {required / 2**30:.1f} GiB of {device.type} memory, but the limit is "
            f"{limit / 2**30:.1f} GiB. Most is for {max(bytes_by_flag, key=bytes_by_flag.__getitem__)}; reduce that."
        )


# ---- Environments ----

ENV_FN_ID = "env_fn"  # the --env-id of a run whose environment comes from a function


def make_env(args: Args, env_id: str | None = None, render: bool = False, env_fn: EnvFn = None) -> gym.Env[Any, Any]:
    """Return the environment as `gym.make` does. Raise UsageError if TD3 does not support its spaces."""
    env_id = env_id or args.env_id
    if re.fullmatch(r"(ale_py:)?(ALE/\w+-v5|\w+NoFrameskip-v[04])", env_id):
        raise UsageError(f"TD3 needs vectors and continuous actions, but {env_id} is Atari. Use dreamerv3_xp.py.")
    with contextlib.ExitStack() as on_error:
        env = on_error.enter_context(make_base_env(env_id, parse_env_kwargs(args.env_kwargs), render, env_fn))
        check_spaces(env)  # what passes this check trains in dreamerv3_xp.py
        if not all(isinstance(space, Box) for _, space, _ in iterate_leaves(env.action_space)):
            raise UsageError(f"TD3 needs continuous actions, but {env_id} has {env.action_space}. Use dreamerv3_xp.py.")
        for key, space, _ in iterate_leaves(env.observation_space):
            if is_byte_image(space) or not is_flattenable(space):
                raise UsageError(f"TD3 needs vectors, but {key} of {env_id} is an image or text. Use dreamerv3_xp.py.")
        on_error.pop_all()
    return env


class SpaceAdapter:
    """Converts between the environment's spaces and the agent's flat states and actions in [−1, 1]."""

    def __init__(self, env: gym.Env[Any, Any], origin: Any = 0.0) -> None:
        self.origin = np.zeros(gym.spaces.flatdim(env.observation_space)) + origin
        self.entry_kinds = {key: "vector" for key, _, _ in iterate_leaves(env.observation_space)}
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.state_size = gym.spaces.flatdim(env.observation_space)
        self.action_size = gym.spaces.flatdim(env.action_space)
        self.low, self.high = get_bounds(env.action_space)
        self.offset = (self.high + self.low) / 2
        self.scale = np.where(self.high > self.low, (self.high - self.low) / 2, 1)
        self.zero_action = (-self.offset / self.scale).clip(-1, 1)  # zero in the environment's units

    def get_preprocessing(self) -> Any:
        return self.origin.tolist()

    def preprocess_observation(self, obs: Any) -> np.ndarray:
        state = gym.spaces.flatten(self.observation_space, obs) - self.origin
        return check_finite("observation", state.astype(np.float32).reshape(self.state_size))

    def calibrate(self, observations: list[Any]) -> None:
        """Make large float64 entries relative to their first value, or float32 would round away their variation."""
        first: Any = gym.spaces.flatten(self.observation_space, observations[0])
        self.origin = np.where((first.dtype == np.float64) & (np.abs(first) > 10), first, 0.0)

    def to_env_units(self, action: Any) -> Any:
        """Map [−1, 1] to the action bounds, in float64. `action` is a NumPy array or a tensor."""
        constants: Any = self.offset, self.scale, self.low, self.high
        if isinstance(action, Tensor):
            constants = [torch.as_tensor(array, device=action.device) for array in constants]
        offset, scale, low, high = constants
        return (offset + scale * action).clip(low, high)

    def to_env_action(self, action: np.ndarray) -> Any:
        return gym.spaces.unflatten(self.action_space, self.to_env_units(action))


def make_space_adapter(args: Args, env: gym.Env[Any, Any], saved: dict[str, Any]) -> SpaceAdapter:
    return SpaceAdapter(env, saved.get("preprocessing", 0.0))


def open_env(
    stack: contextlib.ExitStack, args: Args, checkpoint: dict[str, Any], env_fn: EnvFn = None
) -> "ResumableEnv":
    """Create and check the training environment, which also renders the video unless evaluation has its own."""
    render = args.capture_video and not has_own_eval_envs(args)
    env = stack.enter_context(make_env(args, render=render, env_fn=env_fn))
    return prepare_env(ResumableEnv(env, make_space_adapter(args, env, checkpoint)), checkpoint)


class ControlSuite(gym.Env[Any, Any]):
    """A dm_control task with state observations."""

    def __init__(self, domain: str, task: str, task_kwargs: dict[str, Any]) -> None:
        try:
            from dm_control import suite
        except ModuleNotFoundError as error:  # a plain `pip install dm-control` fails on labmaze, which needs Bazel
            raise ValueError(f"{error}. Run `pip install --no-deps dm-control dm-env lxml scipy`.") from error
        if (domain, task) not in suite.ALL_TASKS:
            nearest = difflib.get_close_matches(f"{domain}-{task}", map("-".join, suite.ALL_TASKS), 1, cutoff=0)
            raise ValueError(f"there is no such task. Did you mean dm_control/{nearest[0]}-v0?")
        self.env = suite.load(domain, task, {"random": 0} | task_kwargs)
        spec = self.env.action_spec()
        low, high = (np.where(abs(b) < 1e9, b, np.sign(b)) for b in (spec.minimum, spec.maximum))  # lqr has no bounds
        self.action_space = Box(low, high, spec.shape, np.float64)
        entries = self.env.observation_spec().items()
        self.observation_space = gym.spaces.Dict({key: Box(-np.inf, np.inf, entry.shape) for key, entry in entries})
        if task == "escape":  # its reset uploads the terrain to OpenGL
            check_rendering(self)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.task.random.seed(seed)
        return self.env.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        return step.observation, step.reward, step.discount == 0, step.last() and step.discount != 0, {}

    def render(self) -> Any:
        return self.env.physics.render(camera_id=0)


def is_gymnasium_mujoco(env_id: str) -> bool:
    return str(getattr(gym.registry.get(env_id), "entry_point", "")).startswith("gymnasium.envs.mujoco")


def make_base_env(env_id: str, kwargs: dict[str, Any], render: bool = False, env_fn: EnvFn = None) -> gym.Env[Any, Any]:
    if env_id == ENV_FN_ID:
        if env_fn is None:
            raise UsageError("this run's environment comes from Python, not from an id. Call train(args, env_fn=...).")
        if not callable(env_fn) or not isinstance(env := env_fn(**kwargs), gym.Env):
            raise UsageError(f"env_fn must be a function that returns one gymnasium.Env, got {env_fn}")
        return env
    try:
        task = re.fullmatch(r"dm_control/(\w+)-(\w+)-v0", env_id)
        configure_mujoco(env_id, opengl=render or task is not None)
        if task:
            env = ControlSuite(task[1], task[2], kwargs)
            return env if "time_limit" in kwargs else gym.wrappers.TimeLimit(env, 1000)  # lqr has no limit of its own
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # the v4 tasks are the published benchmark
            options: dict[str, Any] = kwargs | ({"render_mode": "rgb_array"} if render else {})
            if is_gymnasium_mujoco(env_id) and not any("camera" in key for key in kwargs):
                options["camera_name"] = "track"  # the default camera is fixed, so the robot would leave the frame
            return gym.make("multinorm_env:" + env_id if env_id.startswith("MultiNorm") else env_id, **options)
    except Exception as error:  # a constructor can raise anything
        hint = "Ids look like Hopper-v4, ALE/Boxing-v5, dm_control/reacher-hard-v0 or my_module:Name-v0."
        raise UsageError(f"cannot make {env_id}: {error}\n{hint}") from error


def configure_mujoco(env_id: str, opengl: bool) -> None:
    """Select a renderer before MuJoCo needs one, and keep MUJOCO_LOG.TXT out of the working directory."""
    gpu_index = os.getenv("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    if opengl and gpu_index.isdigit() and torch.cuda.is_available():
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", gpu_index)  # EGL ignores CUDA_VISIBLE_DEVICES
    select_renderer = opengl and sys.platform == "linux" and "MUJOCO_GL" not in os.environ
    module_name, _, name = env_id.rpartition(":")
    if module_name:  # MuJoCo reads MUJOCO_GL on import, and the user's module may set it too
        if select_renderer and "DISPLAY" not in os.environ:
            os.environ["MUJOCO_GL"] = "egl"  # needs no display
        importlib.import_module(module_name)
    entry_point = str(getattr(gym.registry.get(name), "entry_point", ""))
    if env_id.startswith("dm_control/") or "mujoco" in entry_point or "mujoco" in sys.modules:
        import mujoco

        mujoco.set_mju_user_warning(lambda text: "deprecated" in text or warnings.warn(text, stacklevel=1))
        if select_renderer and "MUJOCO_GL" not in os.environ:
            try:
                importlib.import_module("mujoco.egl").GLContext(1, 1).free()
                os.environ["MUJOCO_GL"] = "egl"
            except Exception:  # state observations need no renderer, and `check_rendering` reports a missing one
                os.environ["MUJOCO_GL"] = "glfw" if "DISPLAY" in os.environ else "off"


def check_rendering(env: gym.Env[Any, Any]) -> None:
    try:
        env.reset(seed=0)
        Image.fromarray(np.asarray(env.render()))
    except Exception as error:  # each renderer has its own exception types
        hint = "MuJoCo needs `apt install libegl1 libgl1-mesa-dri libopengl0`, classic control `pip install pygame-ce`"
        raise UsageError(f"cannot render ({error}). {hint}, and an env_fn render_mode='rgb_array'.") from error


def is_builtin(env_id: str) -> bool:
    """True for the environments whose instances are known to be independent and to have no learned state."""
    spec = gym.registry.get(env_id)
    is_gymnasium_env = spec and str(spec.entry_point).startswith("gymnasium.envs.") and not spec.additional_wrappers
    return bool(is_gymnasium_env) or env_id.startswith(("ALE/", "dm_control/", "MultiNorm"))


def iterate_leaves(space: Any, value: Any = None, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key, the space and the value of each entry of nested Dicts and Tuples, with Dict keys sorted."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        yield ".".join(map(str, path)) or "obs", space, value
        return
    keys: Any = sorted(space.spaces) if isinstance(space, gym.spaces.Dict) else range(len(space))
    for key in keys:
        yield from iterate_leaves(space[key], None if value is None else value[key], (*path, key))


def is_flattenable(space: gym.Space[Any]) -> bool:
    with contextlib.suppress(NotImplementedError):  # raised by custom spaces
        return space.is_np_flattenable
    return False


def is_text(space: gym.Space[Any]) -> bool:
    return np.dtype(space.dtype).kind == "U"


def is_byte_image(space: Any) -> bool:
    """True for a uint8 Box from 0 to 255 with two adjacent axes of at least 32. Smaller ones are usually tile ids."""
    is_bytes = isinstance(space, Box) and space == Box(0, 255, space.shape, np.uint8)
    return is_bytes and any(min(sides) >= 32 for sides in itertools.pairwise(space.shape))


def get_bounds(space: gym.Space[Any]) -> tuple[np.ndarray, np.ndarray]:
    flat_space: Any = gym.spaces.flatten_space(space)
    return flat_space.low.astype(float), flat_space.high.astype(float)


def check_spaces(env: gym.Env[Any, Any]) -> None:
    for _, space, _ in iterate_leaves(env.action_space):
        is_continuous = isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)
        if not is_continuous and not isinstance(space, Discrete | MultiDiscrete | MultiBinary):
            raise UsageError(f"an action must be a Box of floats, Discrete, MultiDiscrete or MultiBinary, got {space}")
        if is_continuous and not (np.abs(get_bounds(space)) < 1e30).all():
            raise UsageError(f"actions must be bounded, got {space}. Give that Box a finite low and high.")
    numeric = [space for _, space, _ in iterate_leaves(env.observation_space) if not is_text(space)]
    if not numeric or not all(map(is_flattenable, numeric)):
        raise UsageError(f"observations must have numeric entries of a fixed size, got {env.observation_space}")


SPACE_FIELDS = {Box: ("low", "high"), Discrete: ("n", "start"), MultiDiscrete: ("nvec", "start"), MultiBinary: ("n",)}


def encode_space(space: Any) -> tuple[str, Any]:
    """Return a class name and constructor arguments that `torch.load` accepts with weights_only=True."""
    if isinstance(space, gym.spaces.Dict):
        return "Dict", [(key, encode_space(subspace)) for key, subspace in space.items()]
    if isinstance(space, gym.spaces.Tuple | gym.spaces.OneOf):
        return "Tuple" if isinstance(space, gym.spaces.Tuple) else "OneOf", list(map(encode_space, space.spaces))
    for cls, fields in SPACE_FIELDS.items():
        if isinstance(space, cls):
            return cls.__name__, {field: torch.from_numpy(np.array(getattr(space, field))) for field in fields}
    if is_text(space):
        return "Text", {"max_length": torch.tensor(1)}
    return encode_space(gym.spaces.flatten_space(space))


def decode_space(name: str, content: Any) -> Any:
    if name == "Dict":
        return gym.spaces.Dict([(key, decode_space(*subspace)) for key, subspace in content])
    if name in ("Tuple", "OneOf"):
        return getattr(gym.spaces, name)([decode_space(*subspace) for subspace in content])
    if name == "Box":
        low, high = (content[field].numpy().copy() for field in SPACE_FIELDS[Box])
        return Box(low, high, dtype=low.dtype)
    return getattr(gym.spaces, name)(**{field: tensor.tolist() for field, tensor in content.items()})


def encode_spaces(env: Any) -> dict[str, Any]:
    return {name: encode_space(getattr(env, name)) for name in ("observation_space", "action_space")}


def describe_spaces(encoded_spaces: dict[str, Any]) -> dict[str, str]:
    """Return one line per entry of both spaces, which changes whenever its type, shape or bounds do."""
    lines = {}
    for name, encoded_space in encoded_spaces.items():
        for key, space, _ in iterate_leaves(decode_space(*encoded_space)):
            line = (
                f"{type(space).__name__} of shape {space.shape}, start {np.ravel(getattr(space, 'start', 0)).tolist()}"
            )
            if not is_text(space):
                bounds = np.stack(get_bounds(space)) + 0.0  # −0.0 becomes 0.0
                line += f", from {bounds.min():g} to {bounds.max():g} (checksum {zlib.crc32(bounds.tobytes()):x})"
            lines[name if key == "obs" else f"{name}[{key}]"] = line
    return lines


def check_finite(name: str, value: Any) -> Any:
    if not np.isfinite(value).all():
        raise FloatingPointError(f"the environment's {name} is NaN or infinite")
    return value


class ResumableEnv:
    """The current episode of an environment. A simulator cannot be saved, so its seed and actions are."""

    def __init__(self, env: gym.Env[Any, Any], spaces: SpaceAdapter) -> None:
        self.env = env
        self.spaces = spaces
        self.longest_episode = 0

    @property
    def is_first(self) -> bool:
        return not self.actions

    def reset(self, seed: int | None = None) -> None:
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed
        random.seed(self.seed)  # for environments that use the global generators
        np.random.seed(self.seed)
        self.raw_obs, _ = self.env.reset(seed=self.seed)
        self.obs: Any = self.spaces.preprocess_observation(self.raw_obs)
        self.actions: list[np.ndarray] = []
        self.reward = self.episode_return = 0.0
        self.is_last = self.is_terminal = False
        self.is_success = None

    def step(self, action: np.ndarray) -> None:
        if math.isnan(action.sum()):
            raise FloatingPointError("the action is NaN, so a loss has diverged")
        self.raw_obs, reward, terminated, truncated, info = self.env.step(self.spaces.to_env_action(action))
        self.obs = self.spaces.preprocess_observation(self.raw_obs)
        self.actions.append(action.copy())  # a view would keep the whole episode state alive
        self.reward = float(check_finite("reward", np.asarray(reward).item()))
        self.episode_return += self.reward
        self.is_last = bool(terminated or truncated)
        self.is_terminal = bool(terminated)
        if self.is_last:
            self.is_success = info.get("is_success")
            self.longest_episode = max(self.longest_episode, len(self.actions))

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("seed", "episode_return", "longest_episode")}
        return state | {"actions": torch.from_numpy(np.array(self.actions)), "statistics": get_statistics(self.env)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_statistics(self.env, state["statistics"])
        self.longest_episode = state["longest_episode"]
        with freeze_statistics(self.env):
            self.reset(state["seed"])
            for action in state["actions"].numpy().copy():
                if self.is_last:  # an environment that ignores its seed has ended early
                    return self.reset()
                self.step(action)
        self.episode_return = state.get("episode_return", self.episode_return)  # NormalizeReward's scale has changed


def prepare_env(env: ResumableEnv, checkpoint: dict[str, Any]) -> ResumableEnv:
    """Check that `env` follows Gymnasium's interface and matches `checkpoint`, and load its saved statistics."""
    try:
        with fork_rng(0), freeze_statistics(env.env):
            probe = ResumableEnv(env.env, env.spaces)
            probe.reset()
            observations = [copy.deepcopy(probe.raw_obs)]
            while len(observations) < 10 and not probe.is_last:
                probe.step(env.spaces.zero_action)
                observations.append(copy.deepcopy(probe.raw_obs))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UsageError(
            f"the environment failed with {error!r} at {frame.filename}:{frame.lineno}. reset(seed=...) must return "
            "(obs, info), and step(action) (obs, reward, terminated, truncated, info), with obs in observation_space."
        ) from error
    if checkpoint:
        match_checkpoint(env.env, checkpoint)
        env.longest_episode = checkpoint["longest_episode"]
    else:
        env.spaces.calibrate(observations)
    return env


def check_equal_spaces(encoded_spaces: dict[str, Any], expected_spaces: dict[str, Any], message: str) -> None:
    actual, expected = map(describe_spaces, (encoded_spaces, expected_spaces))
    for key in actual | expected:
        if actual.get(key) != expected.get(key):
            raise UsageError(f"{key} is {actual.get(key)}, but {message.format(expected.get(key))}")


def match_checkpoint(env: gym.Env[Any, Any], checkpoint: dict[str, Any]) -> None:
    """Raise UsageError unless `env` has the checkpoint's spaces. Load the saved statistics into its wrappers."""
    check_equal_spaces(encode_spaces(env), checkpoint["spaces"], "the run has {}. Restore it, or start a new run.")
    statistics = checkpoint["statistics"]
    if len(find_statistics(env)) > len(statistics):
        print_line("The checkpoint has no statistics for this environment's normalizing wrappers, so they start anew.")
    load_statistics(env, statistics)


def iterate_wrappers(env: gym.Env[Any, Any]) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def find_statistics(env: gym.Env[Any, Any]) -> list[RunningMeanStd]:
    """The running statistics of wrappers such as NormalizeObservation, which are part of the trained policy."""
    return [x for wrapper in iterate_wrappers(env) for x in vars(wrapper).values() if isinstance(x, RunningMeanStd)]


def get_statistics(env: gym.Env[Any, Any]) -> list[tuple[Tensor, Tensor, float]]:
    return [(torch.tensor(rms.mean), torch.tensor(rms.var), float(rms.count)) for rms in find_statistics(env)]


def load_statistics(env: gym.Env[Any, Any], statistics: list[tuple[Tensor, Tensor, float]]) -> None:
    for rms, (mean, var, count) in zip(find_statistics(env), statistics, strict=False):
        rms.mean, rms.var = (tensor.numpy().copy() for tensor in (mean, var))
        rms.count = count


@contextlib.contextmanager
def freeze_statistics(env: gym.Env[Any, Any], enabled: bool = True) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for wrapper in iterate_wrappers(env):
            if enabled and getattr(wrapper, "update_running_mean", False):
                wrapper.update_running_mean = False
                stack.callback(setattr, wrapper, "update_running_mean", True)
        yield


# ---- Evaluation ----


def has_own_eval_envs(args: Args) -> bool:
    return is_builtin(args.env_id) or args.eval_env_id not in (None, args.env_id)


def make_eval_envs(stack: contextlib.ExitStack, args: Args, train_env: ResumableEnv) -> list[gym.Env[Any, Any]]:
    """Up to 20 copies of a built-in environment. Any other is instantiated once, as it may wrap a single simulator."""
    if not has_own_eval_envs(args):
        return [train_env.env]
    env_id = args.eval_env_id or args.env_id
    count = min(args.eval_episodes, 20 if is_builtin(env_id) else 1)
    envs = [stack.enter_context(make_env(args, env_id, render=args.capture_video and i == 0)) for i in range(count)]
    for name in "observation_space", "action_space":
        train_space, eval_space = (getattr(env, name) for env in (train_env.env, envs[0]))
        if gym.spaces.flatdim(train_space) != gym.spaces.flatdim(eval_space):
            raise UsageError(f"--eval-env-id has {eval_space} and --env-id {train_space}. Their sizes must be equal.")
    return envs


def run_eval_episodes(args: Args, agent: Agent, envs: list[ResumableEnv], first_index: int) -> Iterator[None]:
    """Run one episode without noise in each of `envs`, as one batch. Yields before each step."""
    generator = random.Random(args.seed)
    seeds = [generator.getrandbits(31) for _ in range(first_index + len(envs))]
    for env, seed in zip(envs, seeds[first_index:], strict=True):
        env.reset(seed)
    episode_state = agent.get_initial_state(len(envs))
    no_noise = np.zeros(agent.spaces.action_size)
    while not all(env.is_last for env in envs):
        yield
        inputs = np.stack([np.concatenate([env.obs, [env.reward], no_noise]) for env in envs])
        actions, episode_state = agent.select_action(inputs, episode_state)
        for env, action in zip(envs, actions, strict=True):
            if not env.is_last:
                env.step(action)


@torch.no_grad()
def compute_diagnostics(learner: Learner, replay: ReplayBuffer) -> dict[str, Tensor]:
    """Three measures of how informative the hypotheses are. Each is 0 if M has collapsed to a constant."""
    model = learner.agent.hypothesis
    if model is None:
        return {}
    with fork_rng(replay.insert_count, replay.storage.device):
        batch = learner.make_batch(replay.sample(1024, learner.history_length))
        context = learner.get_context(batch)
        noise = torch.randn(model.set_size, *batch.x.shape, device=batch.x.device)
        h, h_one = (model.local(batch.x, length, context) for length in (model.set_size, 1))
        candidates = [h, h_one, model.h0(), F.normalize(torch.randn_like(h), dim=-1)]
    errors = (model.compute_denoising_error(batch.x, candidate, noise, context) for candidate in candidates)
    error, error_one, error_h0, error_random = errors
    return {
        "hypothesis/validity": 1 - error / torch.minimum(error_h0, error_random),
        "hypothesis/robustness": 1 - error / error_one,
        "hypothesis/spread": h.std(dim=0, correction=0).norm(),
    }


@contextlib.contextmanager
def fork_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of Python, NumPy, the CPU and `device`, and restore their states on exit."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


class Evaluator:
    """Schedules and runs evaluations. On the training instance of an environment, they run between its episodes."""

    MIN_STEP_LIMIT = 10_000  # per episode, in an environment that declares no time limit
    MAX_VIDEO_FRAMES = 1000

    def __init__(
        self,
        stack: contextlib.ExitStack,
        args: Args,
        train_env: ResumableEnv,
        run_dir: Path,
        checkpoint: dict[str, Any],
    ) -> None:
        self.args = args
        self.train_env = train_env
        self.run_dir = run_dir
        self.summary = ""
        self.best_path = run_dir / "best_agent.pt"
        self.best_return = -math.inf
        if not args.eval_only and self.best_path.exists():  # it may be newer than the checkpoint
            self.best_return = read_checkpoint(self.best_path)["eval_return"]
        self.pending_step = checkpoint.get("pending_eval_step", 0)  # of an evaluation that waits for an episode's end
        self.envs = make_eval_envs(stack, args, train_env) if args.eval_episodes else []
        if self.envs and args.capture_video:
            with freeze_statistics(self.envs[0]):
                check_rendering(self.envs[0])

    def evaluate_if_due(
        self, learner: Learner, global_step: int, logger: "Logger", on_error: Callable[[], None]
    ) -> None:
        """Log an evaluation at the step at which it became due. If it fails, call `on_error` to save the run first."""
        if self.envs and is_interval_step(self.args, global_step, self.args.eval_every):
            if self.pending_step and global_step < self.args.total_timesteps:
                warnings.warn(
                    "a training episode is longer than --eval-every, so evaluations are skipped", stacklevel=1
                )
            self.pending_step = global_step
        if not (self.envs and self.pending_step):
            return
        must_reset = self.envs[0] is self.train_env.env and global_step < self.args.total_timesteps
        if must_reset and not self.train_env.is_first:
            return
        step = self.pending_step
        self.pending_step = 0
        try:
            metrics = self.run_episodes(learner.agent, step)
            logger.log_evaluation(step, metrics)
            if metrics["eval/episodic_return"] > self.best_return:
                self.best_return = metrics["eval/episodic_return"]
                state = get_agent_state(learner, self.train_env, global_step) | {"eval_return": self.best_return}
                write_atomically(self.best_path, functools.partial(torch.save, state))
        except Exception as error:
            on_error()
            error.add_note(f"This happened in the evaluation at step {global_step}, which was saved.")
            raise
        if must_reset:
            with fork_rng(0), freeze_statistics(self.train_env.env):
                self.train_env.reset(self.train_env.seed)

    def get_step_limit(self, env: gym.Env[Any, Any]) -> int:
        time_limit = env.spec and env.spec.max_episode_steps
        return time_limit or max(self.MIN_STEP_LIMIT, 2 * self.train_env.longest_episode)

    def run_episodes(self, agent: Agent, global_step: int) -> dict[str, float]:
        """Run --eval-episodes episodes, or fewer if one is cut at the step limit, and return the metrics."""
        args = self.args
        returns: list[float] = []
        successes = []
        frames: list[Image.Image] = []
        cut_count = 0
        step_limit = self.get_step_limit(self.envs[0])
        statistics = get_statistics(self.train_env.env)
        load_statistics(self.envs[0], statistics)
        is_trained = all(count >= 1 for _, _, count in statistics)  # a format 1 checkpoint has no statistics
        with fork_rng(args.seed, next(agent.parameters()).device), freeze_statistics(self.envs[0], is_trained):
            while len(returns) < args.eval_episodes and not cut_count:
                envs = [ResumableEnv(env, agent.spaces) for env in self.envs[: args.eval_episodes - len(returns)]]
                for _ in itertools.islice(run_eval_episodes(args, agent, envs, len(returns)), step_limit + 1):
                    if args.capture_video and not (returns or envs[0].is_last or len(frames) == self.MAX_VIDEO_FRAMES):
                        frames.append(Image.fromarray(np.asarray(envs[0].env.render())).quantize())
                returns += [env.episode_return for env in envs]
                successes += [env.is_success for env in envs]
                cut_count = sum(not env.is_last for env in envs)
        if frames:
            path = self.run_dir / "videos" / f"{global_step}.gif"
            path.parent.mkdir(parents=True, exist_ok=True)
            frames[0].save(path, save_all=True, append_images=frames[1:], duration=30, loop=0)
        self.summary = f"Evaluation: {np.mean(returns):.1f} ± {np.std(returns):.1f} over {len(returns)} episodes"
        metrics = {"eval/episodic_return": float(np.mean(returns))}
        if any(success is not None for success in successes):
            metrics["eval/success_rate"] = float(np.mean([bool(success) for success in successes]))
        if cut_count:
            self.summary += f", {cut_count} of them cut at {step_limit} steps (set max_episode_steps to change that)"
            metrics["eval/cut_episodes"] = cut_count
        return metrics

    def print_summary(self) -> Path:
        directory_line = f"Run directory: {self.run_dir}" if self.run_dir.exists() else ""
        print_line(f"{self.summary}\n{directory_line}".strip())
        return self.run_dir


def evaluate_checkpoint(args: Args, checkpoint: dict[str, Any], evaluator: Evaluator, device: torch.device) -> Path:
    if args.eval_episodes:
        agent = build_agent(args, checkpoint, evaluator.train_env.spaces)
        evaluator.run_episodes(agent.to(device), checkpoint.get("step", 0))
    return evaluator.print_summary()


# ---- Checkpoints ----

FORMAT = ("alh_td3", 2)
RESUME_OVERRIDABLE_ARGS = {"total_timesteps", "cuda", "torch_deterministic", "threads", "precision", "compile"}
RESUME_OVERRIDABLE_ARGS |= {"log_every", "checkpoint_every", "eval_every", "eval_episodes", "capture_video"}
RESUME_OVERRIDABLE_ARGS |= {"track", "wandb_project_name", "wandb_entity"}
AGENT_FILE_KEYS = ("format", "args", "step", "learner", "spaces", "preprocessing", "statistics", "longest_episode")


def resolve_args(args: Args, checkpoint: dict[str, Any]) -> Args:
    """Return the arguments to run with. `checkpoint` is {} for a new run."""
    if checkpoint:
        resolved = merge_args(args, checkpoint["args"])
        check_conflicts(resolved, Args(**checkpoint["args"]), checkpoint["step"])
        return resolved
    if args.total_timesteps <= args.learning_starts and not args.eval_only:
        raise UsageError(
            f"--total-timesteps ({args.total_timesteps}) must be > --learning-starts ({args.learning_starts}), "
            "or no update would run"
        )
    return args


def describe_variant(args: Args) -> str:
    return "--variant td3" if args.variant == "td3" else f"--variant {args.variant} --context {args.context}"


def describe_networks(args: Args) -> str:
    """The flags that determine the shapes of the weights."""
    hypothesis = "--variant td3" if args.variant == "td3" else f"ALH with --hypothesis-size {args.hypothesis_size}"
    return f"{hypothesis} and --hidden-size {args.hidden_size}"


def is_weight(key: str) -> bool:
    """True for the keys of the learner's state that an agent file stores."""
    return "optimizer" not in key and key not in ("transitions", "noise")


def get_training_state(
    learner: Learner, replay: ReplayBuffer, env: ResumableEnv, episode_state: Tensor, metrics: Any
) -> dict[str, Any]:
    """Return what a run needs, beyond an agent file, to resume exactly."""
    return {
        "step": replay.insert_count,
        "learner": learner.state_dict(),
        "metrics": metrics,
        "replay": torch.from_dlpack(replay.storage[: len(replay)]),  # a plain slice would save the unused rows too
        "envs": [env.state_dict()],
        "rollout": episode_state,
    }


def load_training_state(
    checkpoint: dict[str, Any], learner: Learner, replay: ReplayBuffer, env: ResumableEnv
) -> tuple[Tensor, dict[str, Tensor]]:
    """Restore a run, or start a new one with any weights in `checkpoint`. Return the episode state and the metrics."""
    if "replay" not in checkpoint:
        learner.load_state_dict(learner.state_dict() | checkpoint.get("learner", {}))
        env.reset()
        return learner.agent.get_initial_state(1), {}
    device = replay.storage.device
    learner.load_state_dict(checkpoint["learner"])
    replay.insert_count = checkpoint["step"]
    replay.storage[: len(checkpoint["replay"])] = checkpoint["replay"]
    env.load_state_dict(checkpoint["envs"][0])
    restore_rng(checkpoint, device)
    episode_state = checkpoint["rollout"].to(device, copy=True)
    metrics = tree_map(torch.clone, checkpoint["metrics"])
    checkpoint.clear()  # or the file would stay mapped into memory
    return episode_state, metrics


def migrate_format_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stored states scaled to ±0.5 by their declared bounds. That scaling becomes a fixed normalizer."""
    with make_base_env(checkpoint["args"]["env_id"], {}) as env:
        spaces = SpaceAdapter(env)
        checkpoint["spaces"] = encode_spaces(env)
    low, high = get_bounds(spaces.observation_space)
    is_bounded = high / 2 - low / 2 <= 5000
    low, high = (np.where(is_bounded, bound, default) for bound, default in ((low, -0.5), (high, 0.5)))
    span = torch.tensor(np.where(high > low, high - low, 1))
    checkpoint["preprocessing"] = ((high + low) / 2).tolist()

    renames = {r"\.first\.": ".fc1.", r"\.second\.": ".fc2.", r"\.last\.": ".fc3.", "_adam": "_optimizer"}
    renames |= {"means": "exp_avg", "squares": "exp_avg_sq", "debias": "bias_correction", "^batches": "transitions"}
    renames |= {"origin": "raw_h0", "mean$": "running_mean", "variance": "running_var"}
    renames |= {"batches": "num_batches_tracked"}
    learner, checkpoint["metrics"] = {}, {}
    for key, value in checkpoint["learner"].items():
        if key.startswith("latest."):
            checkpoint["metrics"][key.replace("latest.", "losses/")] = value
        else:
            learner[functools.reduce(lambda name, old: re.sub(old, renames[old], name), renames, str(key))] = value
    if checkpoint["step"] <= checkpoint["args"]["learning_starts"]:
        checkpoint["metrics"] = {}
    unbounded = torch.tensor(1e30)  # as a bound it never applies, and as a count it gives new batches no weight
    statistics = {"mean": 0 * span, "var": (NORMALIZED_STATE_STD * span) ** 2, "scale": 1 / span}
    statistics |= {"bound": unbounded, "batch_count": unbounded}
    learner |= {f"agent.normalizer.{name}": value.float() for name, value in statistics.items()}

    size = spaces.state_size
    for transitions in checkpoint["replay"], learner["transitions"]:
        for states in transitions[..., :size], transitions[..., -size - 1 : -1]:
            states.mul_(span.float())
    checkpoint["replay"] = F.pad(checkpoint["replay"], (0, 1))  # the episode step, which --context batch ignores
    learner["transitions"] = F.pad(learner["transitions"], (0, 1))
    h, previous = checkpoint["rollout"]
    episode_state = torch.zeros(1, len(learner.get("agent.hypothesis.raw_h0", ())) + size + spaces.action_size)
    if previous is not None:
        state_action = torch.tensor(previous)
        state_action[:size] *= span
        episode_state = torch.cat([h.flatten(), state_action])[None]
    seed, actions = checkpoint.pop("episode")
    actions = (np.reshape(actions, (-1, spaces.action_size)) - spaces.offset) / spaces.scale
    defaults = {"statistics": [], "longest_episode": 50_000}
    envs = [{"seed": seed, "actions": torch.tensor(actions)} | defaults]
    return checkpoint | defaults | {"learner": learner, "envs": envs, "rollout": episode_state}


def merge_args(args: Args, saved_config: dict[str, Any]) -> Args:
    """Return the saved arguments, overridden by the explicit ones. Another --env-id drops those that go with it."""
    values = {name: x for name, x in get_explicit_values(args).items() if x is not None or name == "eval_env_id"}
    if values.get("env_id", saved_config["env_id"]) != saved_config["env_id"]:
        values = {"env_kwargs": (), "eval_env_id": None} | values
    return Args(**saved_config | values)


def inherit_args(args: Args, agent_config: dict[str, Any]) -> Args:
    """Return the arguments of a new run with --init-from: the agent's, apart from those that belong to one run."""
    excluded = RESUME_OVERRIDABLE_ARGS | {"exp_name", "decay_steps"}
    merged = merge_args(args, {name: value for name, value in agent_config.items() if name not in excluded})
    if (actual := describe_networks(merged)) != (expected := describe_networks(Args(**agent_config))):
        raise UsageError(f"the weights in --init-from require {expected}, got {actual}")
    return merged


def check_conflicts(args: Args, saved_args: Args, saved_step: int) -> None:
    is_training = not args.eval_only and saved_step < args.total_timesteps
    overridable = RESUME_OVERRIDABLE_ARGS | (set() if is_training else {"eval_env_id"})
    overridable |= {"seed", "env_id", "env_kwargs", "adapt"} if args.eval_only else set()
    config = get_config(args)
    for name, saved_value in get_config(saved_args).items():
        if name not in overridable and (value := config[name]) != saved_value:
            raise UsageError(f"{to_flag(name)} is {saved_value} in the saved run, got {value}. Use a new --run-dir.")


def restore_rng(checkpoint: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(checkpoint["random"])
    if device.type == "cuda" and checkpoint["cuda_random"] is not None:
        torch.cuda.set_rng_state(checkpoint["cuda_random"])


def write_atomically(path: Path, write: Callable[[BinaryIO], Any]) -> None:
    """Write a temporary file and rename it, so that a failure leaves the previous file intact."""
    temporary_path = path.with_suffix(".tmp")
    try:
        with open(temporary_path, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except RuntimeError as error:  # torch wraps the OSError of a full disk
        raise OSError(f"cannot write {path}: {error.__context__ or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read a checkpoint or an agent file, which has a subset of its keys. A directory stands for its checkpoint."""
    path = Path(path).expanduser()
    path = path / "checkpoint.pt" if path.is_dir() else path
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch writes checksums, but does not verify them
                raise ValueError("it is damaged")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        file_format = checkpoint.get("format")
    except Exception as error:  # torch has no single exception type for a damaged file
        raise UsageError(f"cannot read {path}: {error}. Give an intact run directory or agent file.") from error
    if file_format == (FORMAT[0], 1):
        with fork_rng(0):
            return migrate_format_1(checkpoint)
    if file_format != FORMAT:
        raise UsageError(f"{path} has the format {file_format}. Open it with the script that wrote it.")
    return dict(checkpoint)


def read_agent_file(path: str | Path) -> dict[str, Any]:
    """Return the keys of an agent file, from such a file, a checkpoint or a run directory."""
    latest_path = Path(path).expanduser() / "agent.pt"
    content = read_checkpoint(latest_path if latest_path.exists() else path)
    weights = {key: value for key, value in content["learner"].items() if is_weight(key)}
    return {key: content[key] for key in AGENT_FILE_KEYS} | {"learner": weights}


def get_agent_state(learner: Learner, env: ResumableEnv, global_step: int) -> dict[str, Any]:
    """Return the content of an agent file."""
    return {
        "format": FORMAT,
        "args": get_config(learner.args),
        "step": global_step,
        "learner": {key: value for key, value in learner.state_dict().items() if is_weight(key)},
        "spaces": encode_spaces(env.spaces),
        "preprocessing": env.spaces.get_preprocessing(),
        "statistics": get_statistics(env.env),
        "longest_episode": env.longest_episode,
    }


def build_agent(args: Args, saved: dict[str, Any], spaces: SpaceAdapter) -> Agent:
    agent = Agent(args, spaces)
    weights = saved["learner"].items()
    agent.load_state_dict({key.removeprefix("agent."): value for key, value in weights if key.startswith("agent.")})
    return agent


def load_agent(path: str | Path, env: gym.Env[Any, Any] | None = None) -> Agent:
    """Return the agent of a run directory, a checkpoint or an agent file, on the CPU.

    The normalizing wrappers of `env`, the environment to act in, get their statistics from training.
    """
    saved = read_agent_file(path)
    if env is None and saved["statistics"]:
        raise UsageError("this agent needs the statistics of its environment's wrappers: call load_agent(path, env)")
    if env is None:
        env = gym.Env()  # only holds the spaces
        env.observation_space = decode_space(*saved["spaces"]["observation_space"])
        env.action_space = decode_space(*saved["spaces"]["action_space"])
    match_checkpoint(env, saved)
    args = Args(**saved["args"])
    with fork_rng(0):
        return build_agent(args, saved, make_space_adapter(args, env, saved))


class Checkpointer:
    """Locks a run's directory, and reads and writes its checkpoint."""

    def __init__(self, stack: contextlib.ExitStack, args: Args, env_fn: EnvFn = None) -> None:
        self.args = args if env_fn is None else dataclasses.replace(args, env_id=ENV_FN_ID)
        self.initial_agent: dict[str, Any] = {}
        if args.init_from and not (args.run_dir and Path(args.run_dir, "checkpoint.pt").expanduser().exists()):
            self.initial_agent = read_agent_file(args.init_from) | {"step": 0}
            self.args = inherit_args(self.args, self.initial_agent["args"])
        name = f"{self.args.env_id}__{args.exp_name}__{self.args.seed}__{datetime.now():%y%m%d-%H%M%S-%f}"
        self.run_dir = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "_", name))).expanduser()
        self.path = self.run_dir / "checkpoint.pt"
        self.stack = stack
        self.run_id = uuid.uuid4().hex

    def lock(self) -> None:
        try:
            self.run_dir.mkdir(parents=True, exist_ok=True)
            self.stack.enter_context(filelock.FileLock(self.run_dir / "lock", blocking=False))
        except OSError as error:
            cause = "another process is training there" if isinstance(error, filelock.Timeout) else error
            raise UsageError(f"cannot write to {self.run_dir}: {cause}. Use another --run-dir.") from error

    def load(self) -> tuple[Args, dict[str, Any]]:
        """Return the arguments to run with, and the checkpoint. For a new run that is {}, or --init-from's agent."""
        args = self.args
        checkpoint = {}
        if self.path.exists():
            if not args.eval_only:
                self.lock()  # before reading, or another process could still replace the checkpoint
            checkpoint = read_checkpoint(self.path)
            self.run_id = checkpoint.get("run_id", self.run_id)
        elif not args.eval_only and any(self.run_dir.glob("*agent.pt")):
            raise UsageError(f"{self.run_dir} has an agent but no checkpoint. Use it as --init-from, in a new run.")
        args = resolve_args(args, checkpoint)
        if args.eval_only and not ((checkpoint or self.initial_agent) and args.eval_episodes):
            raise UsageError("--eval-only needs --init-from or a --run-dir with checkpoint.pt, and --eval-episodes > 0")
        return args, checkpoint or self.initial_agent

    def create_directory(self) -> None:
        self.lock()
        if self.path.exists():
            raise UsageError(f"another process has just started a run in {self.run_dir}. Use another --run-dir.")

    def save(self, agent_state: dict[str, Any], training_state: dict[str, Any], logger: "Logger") -> None:
        """Write checkpoint.pt, and agent.pt."""
        state = agent_state | training_state
        if not all(tensor.isfinite().all() for tensor in tree_leaves([state["learner"], state["metrics"]])):
            raise FloatingPointError(f"a loss is NaN or infinite at step {state['step']}")
        state |= {"run_id": self.run_id, "chart_bytes": logger.flush(), "random": torch.get_rng_state()}
        state["cuda_random"] = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        write_atomically(self.path, functools.partial(torch.save, state))
        write_atomically(self.run_dir / "agent.pt", functools.partial(torch.save, agent_state))


# ---- Logging and stop handling ----


def is_interval_step(args: Args, global_step: int, interval: int) -> bool:
    """True every `interval` steps, and at the last step."""
    return global_step == args.total_timesteps or (interval > 0 and global_step % interval == 0)


def print_line(text: str) -> None:
    with contextlib.suppress(OSError):  # after the terminal has closed, the run must still reach its checkpoint
        tqdm.write(text)
        sys.stdout.flush()


class Logger:
    """Writes metrics to TensorBoard, and progress to the terminal."""

    PRINT_INTERVAL = 30  # seconds between progress lines, when the output is not a terminal

    def __init__(
        self, stack: contextlib.ExitStack, args: Args, checkpointer: Checkpointer, checkpoint: dict[str, Any]
    ) -> None:
        self.run_dir = checkpointer.run_dir
        self.status_text = "waiting for an episode to end"
        self.evaluation_text = ""
        self.is_resumed = "replay" in checkpoint
        self.logged_step = checkpoint.get("step", 0)
        self.logged_time = time.perf_counter()
        self.printed_time = -math.inf
        if args.track:
            start_wandb(stack, args, self.run_dir, checkpointer.run_id)
        if self.is_resumed:
            for path in self.run_dir.glob("events.*.run"):  # the steps after the checkpoint will be logged again
                os.truncate(path, min(path.stat().st_size, checkpoint["chart_bytes"].get(path.name, 0)))
        else:
            checkpointer.create_directory()
        writer = tensorboard.SummaryWriter(self.run_dir, purge_step=self.logged_step + 1, filename_suffix=".run")
        self.writer = stack.enter_context(writer)
        versions = {package: importlib.metadata.version(package) for package in ("torch", "gymnasium", "numpy")}
        versions |= {name: sys.modules[name].__version__ for name in ("mujoco", "ale_py") if sys.modules.get(name)}
        text = json.dumps({"args": get_config(args), "versions": versions}, indent=2) + "\n"
        write_atomically(self.run_dir / "args.json", lambda file: file.write(text.encode()))
        table = "\n".join(f"    {key}: {value!r}" for key, value in (get_config(args) | versions).items())
        self.writer.add_text("hyperparameters", table, self.logged_step)
        progress_bar = tqdm(total=args.total_timesteps, initial=self.logged_step, unit="step", disable=None)
        self.progress_bar = stack.enter_context(progress_bar)

    def print_header(self, args: Args, spaces: SpaceAdapter, device: torch.device, dtype: torch.dtype) -> None:
        source = f" from {args.init_from}" if args.init_from else ""
        start = f"Resuming from step {self.logged_step}" if self.is_resumed else f"New run{source}"
        print_line(f"{start} in {self.run_dir}")
        hardware = f"{device}, {str(dtype).removeprefix('torch.')}, --threads {torch.get_num_threads()}"
        print_line(f"{describe_variant(args)} on {' '.join([args.env_id, *args.env_kwargs])}: {hardware}")
        for key, space, _ in iterate_leaves(spaces.observation_space):
            description = f"{type(space).__name__} {space.shape or ''}".strip()
            print_line(f"Observation {key}, {description}: {spaces.entry_kinds[key]}")

    def log_scalars(self, global_step: int, scalars: dict[str, Any]) -> None:
        for tag, value in scalars.items():
            if not math.isfinite(value):
                raise FloatingPointError(f"{tag} is {float(value)} at step {global_step}")
            self.writer.add_scalar(tag, float(value), global_step)

    def log_episode(self, global_step: int, episode_return: float, length: int) -> None:
        self.log_scalars(global_step, {"charts/episodic_return": episode_return, "charts/episodic_length": length})
        self.status_text = f"latest return {episode_return:.1f}"
        self.progress_bar.set_postfix_str(self.status_text + self.evaluation_text, refresh=False)

    def log_evaluation(self, global_step: int, metrics: dict[str, float]) -> None:
        self.log_scalars(global_step, metrics)
        self.evaluation_text = f", evaluation {metrics['eval/episodic_return']:.1f}"
        self.progress_bar.set_postfix_str(self.status_text + self.evaluation_text)

    def log_progress(self, global_step: int, metrics: dict[str, Any]) -> None:
        now = time.perf_counter()
        speed = (global_step - self.logged_step) / (now - self.logged_time)
        self.logged_step = global_step
        self.logged_time = now
        self.log_scalars(global_step, metrics | {"charts/SPS": speed})
        total = self.progress_bar.total
        if self.progress_bar.disable and (now - self.printed_time > self.PRINT_INTERVAL or global_step >= total):
            self.printed_time = now
            print_line(f"step {global_step}/{total}: {self.status_text}{self.evaluation_text}, {speed:.1f} steps/s")

    def flush(self) -> dict[str, int]:
        """Write all pending events, and return the size of each event file."""
        self.writer.flush()
        return {path.name: path.stat().st_size for path in self.run_dir.glob("events.*.run")}


def start_wandb(stack: contextlib.ExitStack, args: Args, run_dir: Path, run_id: str) -> None:
    try:
        wandb: Any = importlib.import_module("wandb")

        options: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity, "resume": "allow"}
        stack.enter_context(wandb.init(**options, id=run_id, dir=run_dir, name=run_dir.name, config=get_config(args)))
        wandb.tensorboard.patch(root_logdir=str(run_dir), save=False)  # a saved event file would be imported again
        stack.callback(wandb.tensorboard.unpatch)
    except Exception as error:  # not installed, not logged in, or offline
        raise UsageError(f"--track needs `pip install wandb` and `wandb login`: {error}") from error


class StopHandler:
    """Defers a termination signal to the end of the step, so that the run can be saved."""

    SIGNALS = tuple(number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"))

    def __init__(self, stack: contextlib.ExitStack, run_dir: Path, env_fn: EnvFn = None) -> None:
        command = shlex.join([sys.executable, __file__, "--run-dir", str(run_dir)])
        self.resume_hint = f"train(Args(run_dir={str(run_dir)!r}), env_fn)" if env_fn else command
        self.received_signal = 0
        for number in self.SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                stack.callback(signal.signal, number, signal.signal(number, self.handle_signal))
        stack.push(self.handle_exception)

    def handle_signal(self, received: int, frame: Any) -> None:
        """A second signal ends the process at once. SIGHUP is exempt: a closing terminal sends it twice."""
        self.received_signal = received
        for number in self.SIGNALS:
            signal.signal(number, signal.SIG_IGN if number.name == "SIGHUP" else signal.SIG_DFL)

    def handle_exception(self, error_type: Any, error: BaseException | None, error_traceback: Any) -> None:
        if self.received_signal and isinstance(error, RuntimeError):  # the same Ctrl-C has killed the C++ compiler
            self.exit()

    def exit(self) -> NoReturn:
        print_line(f"Stopped. To resume: {self.resume_hint}")
        raise SystemExit(128 + self.received_signal)


# ---- Arguments and the command line ----

HELP = """Train ALH on TD3. Intervals are in environment steps, and 0 disables one. Integers may be written as 1e6.

Train: python alh_td3.py --env-id Hopper-v4

Train plain TD3: python alh_td3.py --env-id Hopper-v4 --variant td3

Resume and extend a run: python alh_td3.py --run-dir runs/NAME --total-timesteps 2e6"""
DEFAULT_HINTS = {"run_dir": "a new one under runs/", "eval_env_id": "--env-id", "wandb_entity": "your own"}
DEFAULT_HINTS |= {"env_kwargs": "none", "init_from": "random weights"}


class UsageError(ValueError):
    """An invalid argument, environment or checkpoint. The command line prints it and exits with status 2."""


def to_flag(name: Any) -> str:
    return "--" + str(name).replace("_", "-")


def initialize_args(args: Args, values: dict[str, Any]) -> None:
    """Set the fields of `args` to `values`, validated and converted according to their annotations."""
    try:
        pydantic.TypeAdapter(type(args)).validator.validate_python(values, self_instance=args)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{to_flag(first['loc'][0])}: {first['msg']}, got {first['input']!r}") from None


def parse_literal(text: str) -> Any:
    """Return a Python literal's value, or else the text. A string "false" would be truthy, so such words count too."""
    words = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "-inf": -math.inf}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError):
        if text.startswith(("(", "[", "{")):
            raise ValueError(f"{text} is not a Python literal; quote a value that contains spaces") from None
        return text


def parse_env_kwargs(items: Iterable[str]) -> dict[str, Any]:
    kwargs = {}
    for item in items:
        if not (match := re.fullmatch(r"(?s)\s*(\w+)\s*=\s*(.+?)\s*", str(item))):
            raise ValueError(f"expected KEY=VALUE, not {item!r}")
        kwargs[match[1]] = parse_literal(match[2])
    return kwargs


def format_env_kwargs(kwargs: Any) -> tuple[str, ...]:
    """Return a dictionary or KEY=VALUE items in one canonical form, so that equal arguments compare equal."""
    if not isinstance(kwargs, dict):
        kwargs = parse_env_kwargs(shlex.split(kwargs) if isinstance(kwargs, str) else kwargs)
    for key, value in kwargs.items():
        if type(parse_literal(repr(value))) is not type(value):
            raise ValueError(f"{key} is not a Python literal, so it cannot be saved; use train(args, env_fn=...)")
    return tuple(f"{key}={kwargs[key]!r}" for key in sorted(kwargs))


def get_config(args: Args) -> dict[str, Any]:
    """The arguments that a checkpoint stores."""
    values = (dataclasses.asdict(args) | {"init_from": args.init_from and str(args.init_from)}).items()
    return {name: value for name, value in values if name not in ("run_dir", "eval_only", "explicit_fields")}


def get_explicit_values(args: Args) -> dict[str, Any]:
    """The values that were passed to the constructor, and any that dataclasses.replace made non-default."""
    values = dataclasses.asdict(args).items()
    return {name: x for name, x in values if name in args.explicit_fields or x != getattr(type(args), name, None)}


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse a command line. The comments in `Args` are the group titles and the help texts."""
    argv = sys.argv[1:] if argv is None else argv
    source = inspect.getsource(Args)
    hints = get_type_hints(Args, include_extras=True)
    groups: dict[str, list[Any]] = {}
    title = "General"
    for field in dataclasses.fields(Args):
        comments = re.search(rf"(?m)(?:\n\n +# (.+)\n)?^    {field.name}:.*?(?:  # (.+))?$", source)
        if comments and field.name != "explicit_fields":
            title = comments[1] or title
            default = f"(default: {DEFAULT_HINTS[field.name]})" if field.name in DEFAULT_HINTS else None
            option = tyro.conf.arg(help=comments[2], help_behavior_hint=default, prefix_name=False)
            groups.setdefault(title, []).append((field.name, Annotated[hints[field.name], option], copy.copy(field)))
    make_class: Any = functools.partial(dataclasses.make_dataclass, "Flags", kw_only=True)
    schema = [(f"group{i}", Annotated[make_class(groups[x]), tyro.conf.arg(name=x)]) for i, x in enumerate(groups)]
    registry = tyro.constructors.ConstructorRegistry()
    number = PrimitiveConstructorSpec(1, "INT", lambda tokens: float(tokens[0]), lambda _: True, lambda n: [str(n)])
    registry.primitive_rule(lambda info: number if info.type is int else None)  # accepts 1e6, which `Args` converts
    try:
        parsed = tyro.cli(make_class(schema), args=argv, description=HELP, registry=registry)
    except BrokenPipeError:  # as in `--help | head`; redirected so that the flush at exit does not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    values = {name: value for group in vars(parsed).values() for name, value in vars(group).items()}
    flags = {re.sub(r"^--(no[-_])?|=.*", "", token).replace("-", "_") for token in argv if token.startswith("--")}
    return Args(**values, explicit_fields=tuple(name for name in values if name in flags))


def main() -> None:
    sys.path.append(os.getcwd())  # for --env-id module:Name-v0, wherever this script is
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)  # a legacy encoding lacks some characters
    try:
        train(parse_args())
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:  # before training started
        sys.exit(130)
    except (FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}. " + " ".join(getattr(error, "__notes__", ["The last checkpoint is intact."])))


if __name__ == "__main__":
    main()
