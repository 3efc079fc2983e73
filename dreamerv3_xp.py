# /// script
# requires-python = ">=3.14,<3.15"  # ale-py has no build for 3.15
# dependencies = [
#     "torch>=2.16", "gymnasium[mujoco]>=1.4", "ale-py>=0.12.1", "dm-control>=1.0.54", "mujoco>=4.2,<4.3", "numpy>=2.6",
#     "tyro>=1.0.17", "pydantic>=2.14", "tensorboard>=2.22", "tqdm>=4.70", "pillow>=13.1", "filelock>=4.7",
#     "psutil>=7.2",
# ]
# tool.uv.exclude-dependencies = ["labmaze"]  # dm_control's mazes, which need Bazel to build
# ///
"""DreamerV3-XP: DreamerV3 with prioritized replay and an intrinsic reward.

Papers: "Mastering Diverse Domains through World Models" (Hafner et al.), https://arxiv.org/abs/2301.04104
        "DreamerV3-XP: Optimizing exploration through uncertainty estimation" (Bierling et al.),
        https://arxiv.org/abs/2510.21418

A world model summarizes the past in a state, and predicts the next state, its reward and the episode's termination.
The actor and the critic are trained on rollouts that the model imagines. XP replays the sequences that are rewarding
and still badly predicted, and rewards the states whose reward an ensemble disagrees about.

    python dreamerv3_xp.py --env-id dm_control/ball_in_cup-catch-v0
    python dreamerv3_xp.py --env-id ALE/Boxing-v5 --replay uniform --intrinsic none     # plain DreamerV3
    python dreamerv3_xp.py --run-dir runs/NAME                                          # resume a run

    sequence model        RSSM.core            world model loss       WorldModel.compute_losses
    posterior q(z | h, x) RSSM.obs_step        imagination            Learner.imagine
    dynamics p(z | h)     RSSM.img_step        actor, critic losses   Learner.compute_actor_critic_losses
    XP's replay score     PrioritizedReplay    XP's intrinsic reward  Ensemble, Schedule

A state is [h, z]: D recurrent entries, then S one-hot variables of C classes, F entries in all. sg stops a gradient.
Shapes, time first: T steps, B batch, H horizon, N = T·B rollouts, E environments, A action, K members, G blocks.
"""

import ast
import collections
import contextlib
import copy
import ctypes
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
import weakref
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
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.utils import tensorboard
from torch.utils._pytree import tree_leaves, tree_map
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec

Fraction = Annotated[float, Field(ge=0, le=1)]
SuiteInt: Any = PositiveInt | None  # None is replaced by the value in SUITE_DEFAULTS before training
SuiteFloat: Any = PositiveFloat | None
EnvKwargs = Annotated[tuple[str, ...], BeforeValidator(lambda kwargs: format_env_kwargs(kwargs))]
EnvFn = Callable[..., gym.Env[Any, Any]] | None


@pydantic.with_config(extra="forbid", allow_inf_nan=False)
@dataclasses.dataclass(frozen=True, init=False)
class Args:
    """One field per flag. Steps and intervals count the agent steps of all environments, and 0 disables an interval."""

    # Experiment
    env_id: str = "ALE/Boxing-v5"  # a Gymnasium id, module:Name-v0 for your own, or dm_control/DOMAIN-TASK-v0
    env_kwargs: EnvKwargs = ()  # KEY=VALUE arguments of the environment's constructor
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # seed of the networks, the noise and the episodes
    total_timesteps: SuiteInt = None  # agent steps to train for
    init_from: str | Path | None = None  # an agent file or run directory whose weights and flags a new run starts from

    # Environment
    obs: Literal["auto", "pixels", "state"] = "auto"  # pixels: only images, or else render(); state: no images
    image_keys: tuple[str, ...] | None = None  # the observation entries that are images; a plain Box has the key obs
    num_envs: SuiteInt = None  # environments that step as one batch
    action_repeat: SuiteInt = None  # environment steps per agent step
    sticky_actions: bool = False  # Atari: each frame repeats the previous action with probability 0.25

    # DreamerV3
    size: Literal["1m", "12m", "25m", "50m", "100m", "200m", "400m"] = "12m"  # approximate parameter count
    train_ratio: SuiteFloat = None  # replayed steps per agent step
    batch_size: PositiveInt = 16  # sequences per update
    batch_length: Annotated[int, Field(ge=2)] = 64  # steps per sequence
    buffer_size: PositiveInt = 5_000_000  # capacity of the replay buffer, in steps
    learning_rate: PositiveFloat = 4e-5  # LaProp's learning rate, for all networks
    warmup_updates: NonNegativeInt = 1_000  # updates over which the learning rate rises from 0
    horizon: PositiveInt = 15  # steps per imagined rollout
    gamma: Fraction = 1 - 1 / 333  # discount factor
    return_lambda: Fraction = 0.95  # lambda of the imagined and the replayed returns
    entropy_weight: NonNegativeFloat = 3e-4  # weight of the actor's entropy bonus

    # XP
    replay: Literal["prioritized", "uniform"] = "prioritized"  # how sequences are sampled
    return_priority: Fraction = 1.0  # weight of a sequence's return in its score
    value_priority: Fraction = 1.0  # weight of its return times its critic error
    reconstruction_priority: Fraction = 0.05  # weight of its reconstruction error
    intrinsic: Literal["decay", "slope", "constant", "none"] = "decay"  # schedule of the intrinsic reward's weight
    decay_steps: SuiteInt = None  # duration of the decay schedule
    ensemble_size: PositiveInt = 5  # K, the number of ensemble members
    intrinsic_window: PositiveInt = 1  # L, the steps over which the intrinsic reward is averaged

    # Logging and evaluation
    exp_name: str = "dreamerv3_xp"  # part of the default run directory's name
    run_dir: str | Path | None = None  # the run directory; if it contains a checkpoint, that run resumes
    log_every: NonNegativeInt = 500  # logging interval
    checkpoint_every: NonNegativeInt = 25_000  # checkpoint interval
    eval_every: NonNegativeInt = 25_000  # interval of evaluations and of open-loop video predictions
    eval_episodes: NonNegativeInt = 10  # episodes per evaluation
    eval_env_id: str | None = None  # the evaluation environment, if it is not --env-id
    eval_only: bool = False  # evaluate the agent in --run-dir or --init-from, and exit
    capture_video: bool = False  # save the first episode of each evaluation as a GIF
    track: bool = False  # mirror the metrics to Weights & Biases
    wandb_project_name: str = "dreamerv3-xp"  # the Weights & Biases project
    wandb_entity: str | None = None  # the Weights & Biases team

    # Hardware
    cuda: bool = True  # use a GPU if one is available
    torch_deterministic: bool = True  # use deterministic cuDNN kernels
    threads: Annotated[int, Field(ge=0, le=1024)] = 0  # CPU threads for torch; 0 keeps torch's default
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of an update; auto selects the faster one
    compile: bool = True  # use torch.compile, and on a GPU also CUDA graphs

    # The keywords that the caller passed. A resumed run takes all other values from its checkpoint.
    explicit_fields: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def __init__(self, **values: Any) -> None:
        initialize_args(self, {"explicit_fields": tuple(values)} | values)


SUITE_FIELDS = ("obs", "action_repeat", "num_envs", "train_ratio", "total_timesteps")
SUITE_DEFAULTS = {  # from the 2024 revision of the DreamerV3 paper
    "Atari": ("pixels", 4, 1, 128, 100_000),
    "dm_control": ("pixels", 2, 16, 512, 500_000),
    "dm_control from state": ("state", 2, 16, 512, 250_000),
    "other": ("auto", 1, 1, 128, 100_000),
}


class Size(NamedTuple):
    deter: int  # D
    hidden: int  # width of the layers inside the RSSM
    units: int  # width of all other dense layers
    classes: int  # C
    depth: int  # the convolutions have 2 to 4 times this many channels
    stoch: int = 32  # S
    blocks: int = 8  # G

    @property
    def state(self) -> int:
        return self.deter + self.stoch * self.classes  # F


WIDTHS = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}
SIZES = {name: Size(8 * width, width, width, width // 16, width // 16) for name, width in WIDTHS.items()}

LOSS_WEIGHTS = {"rep": 0.1, "repval": 0.3}  # every other loss has the weight 1
FREE_NATS = 1.0
UNIMIX = 0.01
SLOW_CRITIC_RATE = 0.02
RETURN_PERCENTILES = (0.05, 0.95)
RETURN_RANGE_RATE = 0.01
MIN_ACTION_STD = 0.1
ACTION_STD_BIAS = 2  # the initial policy is wide
ACTOR_INIT_SCALE = 0.01
UPDATE_GATE_BIAS = -1  # the initial GRU mostly keeps h
MLP_LAYERS = 3  # of the vector encoder and decoder, the actor and the critic
CONV_DEPTH_FACTORS = (2, 3, 4, 4)
IMAGE_SIDE = 64

# ---- Math ----


def symlog(x: Tensor) -> Tensor:
    """sign(x) · ln(1 + |x|)"""
    return x.sign() * x.abs().log1p()


def sample_noise(
    shape: tuple[int, ...], device: torch.device, discrete: bool = True, deterministic: bool = False
) -> Tensor:
    """The source of all the model's randomness: uniform noise for a categorical sample, normal noise otherwise."""
    if deterministic:  # with this constant, a sample is the mode
        return torch.full(shape, 0.5 if discrete else 0.0, device=device)
    return torch.rand(shape, device=device) if discrete else torch.randn(shape, device=device)


def sample_one_hot(p: Tensor, uniform: Tensor) -> Tensor:
    """A one-hot sample of p, as argmax(p / −ln u): the Gumbel-max trick with one logarithm instead of three."""
    return F.one_hot((p / -uniform.log()).argmax(dim=-1), p.shape[-1]).float()


def unimix(logits: Tensor) -> Tensor:
    """P = 0.99 · softmax(logits) + 0.01 / C, so that no probability is 0 and no KL divergence infinite."""
    return (1 - UNIMIX) * logits.softmax(dim=-1) + UNIMIX / logits.shape[-1]


def compute_kl_loss(p: Tensor, q: Tensor, free_nats: float = FREE_NATS) -> Tensor:
    """max(free_nats, KL(p ‖ q)), with the KL divergence summed over all S variables."""
    return (p * (p.log() - q.log())).sum(dim=(-2, -1)).clamp(min=free_nats)


def compute_lambda_return(reward: Tensor, discount: Tensor, value: Tensor, lambdas: Tensor) -> Tensor:
    """R_t = r_(t+1) + γ_(t+1) · ((1 − λ_(t+1)) · v_(t+1) + λ_(t+1) · R_(t+1)), backwards from R_last = v_last."""
    td_term = reward + discount * (1 - lambdas) * value
    trace_decay = discount * lambdas
    returns = [value[-1]]
    for t in range(len(value) - 1, 0, -1):
        returns.append(torch.addcmul(td_term[t], trace_decay[t], returns[-1]))
    return torch.stack(returns[:0:-1])  # one step shorter than the inputs


class TwoHot(nn.Module):
    """A scalar of any magnitude as a distribution over 255 bins, b_i = symexp(−20 + 40 · i / 254)."""

    BIN_COUNT = 255
    MAX_SYMLOG = 20

    bins: Tensor

    def __init__(self) -> None:
        super().__init__()
        upper = torch.linspace(0, self.MAX_SYMLOG, self.BIN_COUNT // 2 + 1, dtype=torch.float64).expm1().float()
        self.register_buffer("bins", torch.cat([-upper[1:].flip(0), upper]), persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        """Σ p_i · b_i. Mirrored bins are subtracted first, or rounding in the outer ones, ±4.85e8, would dominate."""
        p = logits.softmax(dim=-1)
        zero = self.BIN_COUNT // 2  # the index of the bin at 0
        return ((p[..., zero + 1 :] - p[..., :zero].flip(-1)) * self.bins[zero + 1 :]).sum(dim=-1)

    def loss(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """Σ over the targets y of −(1 − w) · ln p_k − w · ln p_(k+1), where y = (1 − w) · b_k + w · b_(k+1)."""
        y = torch.stack(targets, dim=-1).detach()
        log_p = logits.log_softmax(dim=-1)
        k = (torch.bucketize(y, self.bins, right=True) - 1).clamp(0, self.BIN_COUNT - 2)
        w = ((y - self.bins[k]) / (self.bins[k + 1] - self.bins[k])).clamp(0, 1)
        return -(torch.cat([1 - w, w], dim=-1) * log_p.gather(-1, torch.cat([k, k + 1], dim=-1))).sum(dim=-1)


# ---- The world model. Each Linear and convolution ends in RMSNorm and SiLU, unless activate=False ----


class RSSM(nn.Module):
    """The recurrent state-space model: h is a deterministic function of the past, and z a categorical sample."""

    def __init__(self, size: Size, embed_size: int, action_size: int) -> None:
        super().__init__()
        self.size = size
        self.z_shape = (size.stoch, size.classes)
        z_size = size.stoch * size.classes
        self.in_deter = Linear(size.deter, size.hidden)
        self.in_stoch = Linear(z_size, size.hidden)
        self.in_action = Linear(action_size, size.hidden)
        self.hidden = BlockLinear(size.deter + 3 * size.hidden * size.blocks, size.deter, size.blocks)
        self.gates = BlockLinear(size.deter, 3 * size.deter, size.blocks, activate=False)
        self.prior = make_mlp(size.deter, size.hidden, 2, z_size)
        self.posterior = Linear(size.deter + embed_size, size.hidden)
        self.posterior_out = Linear(size.hidden, z_size, activate=False)

    def core(self, state: Tensor, action_input: Tensor) -> Tensor:
        """h' = u · tanh(σ(r) · c) + (1 − u) · h: a GRU in G blocks, which exchange information through `shared`."""
        blocks = self.size.blocks
        h, z = state.split([self.size.deter, self.size.state - self.size.deter], dim=-1)
        shared = torch.cat([self.in_deter(h), self.in_stoch(z), action_input], dim=-1)
        h = h.unflatten(1, (blocks, -1))  # (N, G, D / G)
        block_inputs = torch.cat([h.transpose(0, 1), shared.expand(blocks, -1, -1)], dim=-1)  # block-major in memory
        x = self.hidden(block_inputs.transpose(0, 1))
        reset, candidate, update = self.gates(x).unflatten(1, (blocks, 3, -1)).unbind(2)
        update_gate = (update + UPDATE_GATE_BIAS).sigmoid()
        return (update_gate * (reset.sigmoid() * candidate).tanh() + (1 - update_gate) * h).flatten(1).to(x.dtype)

    def sample_state(self, h: Tensor, logits: Tensor, noise: Tensor) -> Tensor:
        """[h, z] with z = onehot(i ~ P) + P − sg(P): a sample with a straight-through gradient."""
        p = unimix(logits.unflatten(-1, self.z_shape))
        z = sample_one_hot(p, noise) + (p - p.detach())
        return torch.cat([h, z.flatten(1).to(h.dtype)], dim=-1)

    def img_step(self, state: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        """One step without an observation: z ~ prior(h)."""
        h = self.core(state, self.in_action(action.clamp(-1, 1)))
        return self.sample_state(h, self.prior(h), noise)

    def obs_step(
        self, state: Tensor, mask: Tensor, action_input: Tensor, embed_input: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One step with an observation: z ~ posterior(h, e), whose first layer is h_weight · h + embed_input."""
        h = self.core(state * mask, action_input)
        h_weight = self.posterior.weight[:, : self.size.deter]
        logits = self.posterior_out(self.posterior.apply_bias_norm_activation(F.linear(h, h_weight) + embed_input))
        return self.sample_state(h, logits, noise), logits

    def observe(
        self,
        state: Tensor,
        previous_actions: Tensor,
        embeds: Tensor,
        is_first: Tensor,
        compile: bool = False,
        deterministic: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Run `obs_step` for T steps. Return the states (T, B, F) and the posterior logits (T, B, S·C)."""
        mask = ~is_first[..., None]  # the state and the action before an episode's first step are zero
        # The terms that do not depend on the state are computed for all steps at once.
        action_inputs = self.in_action(mask * previous_actions.clamp(-1, 1))
        embed_inputs = F.linear(embeds, self.posterior.weight[:, self.size.deter :])
        noise = sample_noise((*is_first.shape, *self.z_shape), state.device, deterministic=deterministic)
        step = maybe_compile(self.obs_step, compile)
        return scan(self, step, state.to(embeds.dtype), mask, action_inputs, embed_inputs, noise)


class Encoder(nn.Module):
    """The embedding e of an observation: that of its vector, concatenated with that of its image."""

    def __init__(self, size: Size, vector_size: int, channels: int) -> None:
        super().__init__()
        depths = [channels, *(size.depth * factor for factor in CONV_DEPTH_FACTORS)]
        self.vector = make_mlp(vector_size, size.units, MLP_LAYERS) if vector_size else None
        self.image = nn.Sequential(*itertools.starmap(DownConv, itertools.pairwise(depths))) if channels else None
        self.embed_size = (size.units if vector_size else 0) + (4 * 4 * depths[-1] if channels else 0)

    def forward(self, vector: Tensor | None, image: Tensor | None) -> Tensor:
        embeds = []
        if self.vector is not None and vector is not None:
            embeds.append(self.vector(symlog(vector)))
        if self.image is not None and image is not None:
            embeds.append(self.image(image.flatten(0, -4) / 255 - 0.5).reshape(*image.shape[:-3], -1))
        return torch.cat(embeds, dim=-1)


class ImageDecoder(nn.Module):
    """Decodes a state to an image in [0, 1], through a 4×4 feature map to which h and z both contribute."""

    def __init__(self, size: Size, channels: int) -> None:
        super().__init__()
        self.size = size
        depths = [size.depth * factor for factor in reversed(CONV_DEPTH_FACTORS)]
        self.from_deter = BlockLinear(size.deter, 4 * 4 * depths[0], size.blocks, activate=False)
        self.from_stoch = make_mlp(size.stoch * size.classes, 2 * size.units, 1, 4 * 4 * depths[0])
        self.gain = nn.Parameter(torch.ones(depths[0]))
        self.convs = nn.Sequential(*itertools.starmap(UpConv, itertools.pairwise(depths)))
        self.convs.append(UpConv(depths[-1], channels, activate=False))

    def forward(self, state: Tensor) -> Tensor:
        h, z = state.flatten(0, -2).split([self.size.deter, self.size.state - self.size.deter], dim=-1)
        from_h = self.from_deter(h).unflatten(1, (self.size.blocks, 4, 4, -1)).movedim(1, 3).flatten(3)
        from_z = self.from_stoch(z).unflatten(1, (4, 4, -1))
        return self.convs(norm_act(from_h + from_z, self.gain).to(state.dtype)).unflatten(0, state.shape[:-1])


class WorldModel(nn.Module):
    """The agent's encoder and RSSM, with the heads that train them: decoders, reward and continue predictors."""

    def __init__(self, encoder: Encoder, rssm: RSSM, vector_size: int, channels: int, gamma: float) -> None:
        super().__init__()
        size = rssm.size
        self.gamma = gamma
        self.encoder = encoder
        self.rssm = rssm
        self.vector_decoder = make_mlp(size.state, size.units, MLP_LAYERS, vector_size) if vector_size else None
        self.image_decoder = ImageDecoder(size, channels) if channels else None
        self.reward = make_mlp(size.state, size.units, 1, TwoHot.BIN_COUNT, scale=0.0)
        self.cont = make_mlp(size.state, size.units, 1, 1)
        self.twohot = TwoHot()

    def embed(self, vector: Tensor | None, image: Tensor | None) -> Tensor:
        return self.encoder(vector, image)

    def observe(self, batch: dict[str, Tensor], compile: bool = False) -> tuple[Tensor, Tensor]:
        """Infer the posterior states and logits of replayed sequences, starting from their stored states."""
        embeds = maybe_compile(self.embed, compile)(batch.get("vector"), batch.get("image"))
        state = decompress_state(batch["h"], batch["z"], self.rssm.size)
        return self.rssm.observe(state, batch["previous_action"], embeds, batch["is_first"], compile)

    def predict_reward(self, states: Tensor) -> Tensor:
        return self.twohot.mean(self.reward(states))

    def compute_losses(self, batch: dict[str, Tensor], states: Tensor, posterior_logits: Tensor) -> dict[str, Tensor]:
        """A state must explain its observation (rec, rew, con) and be predictable without it (dyn, rep)."""
        reconstruction = torch.zeros_like(batch["reward"])
        if self.vector_decoder is not None:
            reconstruction += (self.vector_decoder(states) - symlog(batch["vector"])).square().sum(dim=-1)
        if self.image_decoder is not None:
            reconstruction += (self.image_decoder(states) - batch["image"] / 255).square().sum(dim=(-3, -2, -1))
        prior_logits = self.rssm.prior(states[..., : self.rssm.size.deter])
        prior = unimix(prior_logits.unflatten(-1, self.rssm.z_shape))
        posterior = unimix(posterior_logits.unflatten(-1, self.rssm.z_shape))
        discount = self.gamma * ~batch["is_terminal"]  # the continue head also learns the discount
        return {
            "rec": reconstruction,
            "rew": self.twohot.loss(self.reward(states), batch["reward"]),
            "con": F.binary_cross_entropy_with_logits(self.cont(states)[..., 0], discount, reduction="none"),
            "dyn": compute_kl_loss(posterior.detach(), prior),
            "rep": compute_kl_loss(posterior, prior.detach()),
        }  # each (T, B)


# ---- The actor and the agent ----


class Actor(nn.Module):
    """π(a | s). An action is a one-hot sample for each discrete entry, then a normal one for each continuous entry."""

    def __init__(self, size: Size, class_counts: list[int], continuous_size: int) -> None:
        super().__init__()
        self.class_counts = class_counts
        self.continuous_size = continuous_size
        self.trunk = make_mlp(size.state, size.units, MLP_LAYERS)
        if class_counts:
            self.logits = Linear(size.units, sum(class_counts), activate=False, scale=ACTOR_INIT_SCALE)
        if continuous_size:
            self.mean = Linear(size.units, continuous_size, activate=False, scale=ACTOR_INIT_SCALE)
            self.std = Linear(size.units, continuous_size, activate=False, scale=ACTOR_INIT_SCALE)

    def sample_noise(self, count: int, device: torch.device, deterministic: bool = False) -> Tensor:
        uniform = sample_noise((count, sum(self.class_counts)), device, deterministic=deterministic)
        normal = sample_noise((count, self.continuous_size), device, discrete=False, deterministic=deterministic)
        return torch.cat([uniform, normal], dim=-1)

    def forward(self, state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return an action a, ln π(a | s), and the entropy of π. Only the RSSM and the environment clip a."""
        x = self.trunk(state)
        *uniforms, normal = noise.split([*self.class_counts, self.continuous_size], dim=-1)
        samples = []  # (action, ln π, entropy) of each independent distribution
        if self.class_counts:
            for logits, uniform in zip(self.logits(x).split(self.class_counts, dim=-1), uniforms, strict=True):
                log_p = logits.log_softmax(dim=-1)
                action = sample_one_hot(log_p.exp(), uniform)
                samples.append((action, action * log_p, -log_p.exp() * log_p))
        if self.continuous_size:
            mean = self.mean(x).tanh()
            std = MIN_ACTION_STD + (1 - MIN_ACTION_STD) * (self.std(x) + ACTION_STD_BIAS).sigmoid()
            action = (mean + std * normal).detach()
            policy = torch.distributions.Normal(mean, std, validate_args=False)  # validation synchronizes the GPU
            samples.append((action, policy.log_prob(action), policy.entropy()))
        action, log_prob, entropy = (torch.cat(parts, dim=-1) for parts in zip(*samples, strict=True))
        return action, log_prob.sum(dim=-1), entropy.sum(dim=-1)


class Agent(nn.Module):
    """The networks that acting needs: the encoder, the RSSM and the actor.

    An episode state is [h, z, action] of the previous step, (E, F + A). Zeros start an episode.
    """

    def __init__(self, size: Size, spaces: "SpaceAdapter") -> None:
        super().__init__()
        self.size = size
        self.spaces = spaces
        self.encoder = Encoder(size, spaces.vector_size, spaces.channels)
        self.rssm = RSSM(size, self.encoder.embed_size, spaces.action_size)
        self.actor = Actor(size, spaces.class_counts, spaces.continuous_size)
        self.reset()

    def get_initial_state(self, count: int) -> Tensor:
        return next(self.parameters()).new_zeros(count, self.size.state + self.spaces.action_size)

    def step(self, obs: dict[str, Tensor], episode_state: Tensor, deterministic: bool = False) -> Tensor:
        """Update the state with one observation per episode, then sample an action. Returns the next episode state."""
        state, action = episode_state.split([self.size.state, self.spaces.action_size], dim=-1)
        embeds = self.encoder(obs.get("vector"), obs.get("image"))[None]
        is_first = ~episode_state.any(dim=-1)
        (state,), _ = self.rssm.observe(state, action[None], embeds, is_first[None], deterministic=deterministic)
        action, _, _ = self.actor(state, self.actor.sample_noise(state.shape[0], state.device, deterministic))
        return torch.cat([state, action], dim=-1)

    @torch.no_grad()
    def select_action(
        self, obs: dict[str, np.ndarray], episode_state: Tensor, compile: bool = False
    ) -> tuple[np.ndarray, Tensor, Tensor]:
        """Return the actions (E, A) and the states (E, F) on the host, and the next episode state on the device."""
        device = episode_state.device
        if obs["is_first"].any():
            episode_state = episode_state * torch.as_tensor(~obs["is_first"][:, None], device=device)
        tensors = {key: torch.as_tensor(obs[key], device=device) for key in ("vector", "image") if key in obs}
        episode_state = maybe_capture(self.step, compile)(tensors, episode_state)
        states, actions = episode_state.cpu().split([self.size.state, self.spaces.action_size], dim=-1)
        return actions.numpy(), states, episode_state

    def forward(self, obs: Any, reward: Any, episode_state: Tensor, deterministic: bool = False) -> tuple[Any, Tensor]:
        """The complete policy, in the environment's units, for torch.export. DreamerV3 does not use `reward`."""
        inputs = {key: x.to(episode_state.device) for key, x in self.spaces.preprocess_batch(obs).items()}
        episode_state = self.step(inputs, episode_state, deterministic)
        return self.spaces.to_env_units(episode_state[:, self.size.state :]), episode_state

    def reset(self) -> None:
        """Start an episode for `act`."""
        self.episode_state = self.get_initial_state(1)

    @torch.no_grad()
    def act(self, obs: Any, reward: float = 0.0, deterministic: bool = False) -> Any:
        """Return the environment's action for `obs`."""
        episode_state = self.episode_state.to(next(self.parameters()).device)
        action, self.episode_state = self(self.spaces.to_batch(obs), reward, episode_state, deterministic)
        return tree_map(unbatch_action, action)


# ---- The update ----


class Rollout(NamedTuple):
    states: Tensor  # (H + 1, N, F)
    actions: Tensor  # (H, N, A)
    log_prob: Tensor  # (H, N)
    entropy: Tensor  # (H, N)


class Predictions(NamedTuple):
    reward: Tensor  # (H + 1, N)
    cont: Tensor  # (H + 1, N), the probability that the episode continues, times γ
    value: Tensor  # (H + 1, N)
    slow_value: Tensor  # (H, N)
    critic_logits: Tensor  # (H + 1, N, 255)


class UpdateResult(NamedTuple):
    losses: dict[str, Tensor]  # the optimizer minimizes the weighted sum of their means
    metrics: dict[str, Tensor]  # by TensorBoard tag
    states: Tensor  # (T, B, F), the posterior states
    errors: Tensor  # (T, B, 2), the critic error δ and the reconstruction error ε that XP's priorities use


class Learner(nn.Module):
    """The agent and all that trains it. One optimizer updates every parameter in it that requires a gradient."""

    percentiles: Tensor
    return_range: Tensor

    def __init__(self, args: Args, agent: Agent, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.args = args
        self.agent = agent
        self.dtype = dtype
        spaces = agent.spaces
        self.world_model = WorldModel(agent.encoder, agent.rssm, spaces.vector_size, spaces.channels, args.gamma)
        self.critic = make_mlp(agent.size.state, agent.size.units, MLP_LAYERS, TwoHot.BIN_COUNT, scale=0.0)
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.twohot = TwoHot()
        self.ensemble = None
        if args.intrinsic != "none":
            with torch.random.fork_rng([]):  # so that a seed starts the same run with and without the ensemble
                self.ensemble = Ensemble(agent.size, args.ensemble_size, args.intrinsic_window)
        self.optimizer = LaProp(args.learning_rate, args.warmup_updates)
        self.register_buffer("percentiles", torch.tensor(RETURN_PERCENTILES), persistent=False)
        self.register_buffer("return_range", torch.zeros(2))

    def update(self, batch: dict[str, Tensor], beta: Tensor) -> UpdateResult:
        """One gradient step on the weighted sum of all losses. `beta` is the weight of XP's intrinsic reward."""
        result: UpdateResult = call_in_precision(self, self.dtype, batch, beta)  # runs `forward`
        losses = {name: loss.mean() for name, loss in result.losses.items()}
        total_loss = torch.stack([LOSS_WEIGHTS.get(name, 1.0) * loss for name, loss in losses.items()]).sum()
        grad_norm = self.optimizer.minimize(total_loss, dict(self.named_parameters()))
        for slow_param, param in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
            slow_param.lerp_(param.detach(), SLOW_CRITIC_RATE)
        metrics = result.metrics | {f"losses/{name}": loss for name, loss in losses.items()}
        metrics["train/grad_norm"] = grad_norm
        return tree_map(torch.detach, result._replace(losses=losses, metrics=metrics))

    def forward(self, batch: dict[str, Tensor], beta: Tensor) -> UpdateResult:
        """Compute all losses of a batch."""
        compile = self.args.compile
        states, posterior_logits = self.world_model.observe(batch, compile)
        losses = maybe_compile(self.world_model.compute_losses, compile)(batch, states, posterior_logits)

        rollout = self.imagine(states.detach().flatten(0, 1))
        predictions = maybe_compile(self.predict_heads, compile)(rollout.states)
        metrics = {"train/entropy": rollout.entropy.mean(), "train/value": predictions.value.mean()}
        if self.ensemble:
            self.ensemble.max_abs_reward.clamp_(min=batch["reward"].abs().max())  # a running maximum
            reward, xp_metrics = self.mix_intrinsic_reward(rollout, predictions, beta)
            metrics |= xp_metrics
            predictions = predictions._replace(reward=reward)
        actor_critic_losses, returns = self.compute_actor_critic_losses(rollout, predictions)
        losses |= actor_critic_losses
        losses["repval"], critic_error = self.compute_replay_value_loss(batch, states, returns, predictions)
        if self.ensemble:
            losses["ensemble"] = maybe_compile(self.ensemble.loss, compile)(states)
        return UpdateResult(losses, metrics, states, torch.stack([critic_error, losses["rec"]], dim=-1))

    def imagine(self, start_states: Tensor) -> Rollout:
        """Run the actor in the world model for H steps from each of N states."""
        count = len(start_states)
        imagine_step = maybe_compile(self.imagine_step, self.args.compile)
        states = [start_states]
        samples = []
        for _ in range(self.args.horizon):
            action_noise = self.agent.actor.sample_noise(count, start_states.device)
            z_noise = sample_noise((count, *self.agent.rssm.z_shape), start_states.device)
            state, *sample = imagine_step(states[-1], action_noise, z_noise)
            states.append(state)
            samples.append(sample)
        return Rollout(torch.stack(states), *map(torch.stack, zip(*samples, strict=True)))

    def imagine_step(self, state: Tensor, action_noise: Tensor, z_noise: Tensor) -> tuple[Tensor, ...]:
        action, log_prob, entropy = self.agent.actor(state, action_noise)
        with torch.no_grad():  # the actor learns through ln π and the entropy, not through the model
            return self.agent.rssm.img_step(state, action, z_noise), action, log_prob, entropy

    def predict_heads(self, states: Tensor) -> Predictions:
        critic_logits = self.critic(states)
        with torch.no_grad():
            reward = self.world_model.predict_reward(states)
            cont = self.world_model.cont(states)[..., 0].sigmoid()
            value = self.twohot.mean(critic_logits)
            slow_value = self.twohot.mean(self.slow_critic(states[:-1]))
        return Predictions(reward, cont, value, slow_value, critic_logits)

    def compute_actor_critic_losses(
        self, rollout: Rollout, predictions: Predictions
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return both losses on imagined rollouts, and the λ-returns R, each (H, N)."""
        reward, cont, value, slow_value, critic_logits = predictions
        weight = cont[:-1].cumprod(dim=0)  # the discounted probability that the episode has not terminated
        returns = compute_lambda_return(reward, cont, value, torch.full_like(cont, self.args.return_lambda))
        actor_loss = self.compute_actor_loss(rollout, returns, value[:-1])
        critic_loss = maybe_compile(self.compute_critic_loss, self.args.compile)(critic_logits, returns, slow_value)
        return {"policy": weight * actor_loss, "value": weight * critic_loss}, returns

    def compute_actor_loss(self, rollout: Rollout, returns: Tensor, value: Tensor) -> Tensor:
        """−(ln π(a) · (R − v) / max(1, range) + η · entropy). Also updates `range`, a running spread of R."""
        low, high = self.return_range.lerp_(returns.quantile(self.percentiles), RETURN_RANGE_RATE)
        advantage = (returns - value) / (high - low).clamp(min=1)
        return -(rollout.log_prob * advantage + self.args.entropy_weight * rollout.entropy)

    def compute_critic_loss(self, logits: Tensor, returns: Tensor, slow_value: Tensor) -> Tensor:
        """The two-hot cross-entropy with R, plus that with the slow critic's value. The last step has no target."""
        return self.twohot.loss(logits[:-1], returns, slow_value)

    def compute_replay_value_loss(
        self, batch: dict[str, Tensor], states: Tensor, imagined_returns: Tensor, predictions: Predictions
    ) -> tuple[Tensor, Tensor]:
        """Return the critic's loss on replayed rewards (T − 1, B), and its error δ = |return − value| (T, B)."""
        bootstrap, value, slow_value = (  # of the first state of the rollout that started at each replayed step
            x[0].view_as(batch["reward"]) for x in (imagined_returns, predictions.value, predictions.slow_value)
        )
        discount = self.args.gamma * ~batch["is_terminal"]
        lambdas = self.args.return_lambda * ~batch["is_last"]
        returns = compute_lambda_return(batch["reward"], discount, bootstrap, lambdas)
        loss = maybe_compile(self.compute_critic_loss, self.args.compile)(self.critic(states), returns, slow_value[:-1])
        error = (torch.cat([returns, bootstrap[-1:]]) - value).abs()
        return ~batch["is_last"][:-1] * loss, ~batch["is_last"] * error

    def mix_intrinsic_reward(
        self, rollout: Rollout, predictions: Predictions, beta: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """XP: reward = (1 − β) · extrinsic + β · intrinsic. Returns that reward and its metrics."""
        assert self.ensemble is not None
        model = self.world_model
        compute_disagreement = maybe_compile(self.ensemble.compute_disagreement, self.args.compile)
        states = rollout.states[1:]  # the reward of step 0 precedes the rollout
        extrinsic = predictions.reward[1:]
        with torch.no_grad():
            disagreement = torch.stack([compute_disagreement(x, model.reward, model.twohot.mean) for x in states])
        intrinsic = self.ensemble.compute_intrinsic_reward(extrinsic, disagreement, predictions.cont[1:])
        shift = beta * (intrinsic - extrinsic)
        metrics = {"xp/intrinsic_weight": beta, "xp/disagreement": disagreement.mean(), "xp/reward_shift": shift.mean()}
        return predictions.reward + F.pad(shift, (0, 0, 1, 0)), metrics


# ---- The replay buffer ----

Sequences = list[tuple[int, int]]  # the (start index, environment index) of each


class Replay:
    """The replay buffer (ReplayBuffer in CleanRL): a ring of `length` rows for each of E environments.

    A row holds an observation, its reward and flags, the state after it, and the action sampled in that state. Any
    `window` = T + 1 consecutive rows are a sequence, also across episodes. Indices count rows since the run started.
    """

    def __init__(self, example: dict[str, np.ndarray], length: int, window: int) -> None:
        # The operating system allocates the memory of np.empty only when it is written.
        self.rows = {key: np.empty((length, *value.shape), value.dtype) for key, value in example.items()}
        self.capacity = length
        self.sequence_length = window
        self.num_envs = len(example["reward"])
        self.insert_count = 0
        self.online_queue: collections.deque[tuple[int, int]] = collections.deque()

    def get_oldest_index(self) -> int:
        return max(0, self.insert_count - self.capacity)

    def add(self, row: dict[str, np.ndarray]) -> None:
        """Append one row for each environment."""
        for key, value in row.items():
            self.rows[key][self.insert_count % self.capacity] = value
        self.insert_count += 1
        start = self.insert_count - self.sequence_length
        if start > 0 and start % self.sequence_length == 1:  # rows 1, T + 2, …: so each new row is trained on soon
            self.online_queue.extend((start, env_index) for env_index in range(self.num_envs))
        while self.online_queue and self.online_queue[0][0] < self.get_oldest_index():
            self.online_queue.popleft()

    def sample(self, count: int) -> Sequences:
        """Return `count` sequences: those in the online queue first, then random ones."""
        queued = [self.online_queue.popleft() for _ in range(min(count, len(self.online_queue)))]
        return queued + self.sample_offline(count - len(queued))

    def sample_offline(self, count: int) -> Sequences:
        return self.sample_uniform(count)

    def sample_uniform(self, count: int) -> Sequences:
        low = self.get_oldest_index() * self.num_envs
        high = (self.insert_count - self.sequence_length + 1) * self.num_envs
        return [divmod(index, self.num_envs) for index in torch.randint(low, high, (count,)).tolist()]

    def locate(self, sequences: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices (T + 1, B) and the environment indices (B,) of `sequences` in `rows`."""
        starts, envs = np.array(sequences).T
        return (starts + np.arange(self.sequence_length)[:, None]) % self.capacity, envs

    def get_batch(self, sequences: Sequences, device: torch.device) -> dict[str, Tensor]:
        """Row 0 of a sequence supplies the initial state and action, and rows 1 to T are the training steps."""
        rows, envs = self.locate(sequences)
        batch = {key: array[rows[1:], envs] for key, array in self.rows.items() if key not in ("h", "z", "action")}
        batch |= {key: self.rows[key][rows[0], envs] for key in ("h", "z")}
        batch["previous_action"] = self.rows["action"][rows[:-1], envs]
        batch["is_last"][:-1] |= batch["is_first"][1:]  # an episode that could not be restored counts as truncated
        return {key: torch.from_numpy(value).to(device, non_blocking=True) for key, value in batch.items()}

    def update_fields(self, sequences: Sequences, fields: dict[str, np.ndarray]) -> None:
        """Overwrite `fields`, each (T, B, ·), in the training steps of `sequences`."""
        rows, envs = self.locate(sequences)
        for key, value in fields.items():
            self.rows[key][rows[1:], envs] = value


def compress_state(state: Tensor, size: Size) -> dict[str, np.ndarray]:
    """A state as the replay buffer stores it: h, which lies in [−1, 1], as float16, and z as class indices."""
    h = state[..., : size.deter].half()
    z = state[..., size.deter :].unflatten(-1, (size.stoch, size.classes)).argmax(dim=-1).byte()
    return {"h": h.cpu().numpy(), "z": z.cpu().numpy()}


def decompress_state(h: Tensor, z: Tensor, size: Size) -> Tensor:
    return torch.cat([h.float(), F.one_hot(z.long(), size.classes).flatten(-2)], dim=-1)


# ---- XP: what it adds to DreamerV3 ----


class PrioritizedReplay(Replay):
    """Prefers the sequences that are rewarding and still badly predicted. No cost grows with the capacity.

    Each row stores the critic error δ and the reconstruction error ε of its latest update, as multiples of their
    running means, and the priority of the sequence that starts at it.
    """

    PRIORITY_EXPONENT = 0.8
    MIN_SCORE = 0.01
    MAX_RELATIVE_ERROR = 10
    ERROR_MEAN_RATE = 0.01
    UNIFORM_FRACTION = 0.2
    CANDIDATE_COUNT = 256  # per round of rejection sampling

    def __init__(self, example: dict[str, np.ndarray], length: int, window: int, weights: tuple[float, ...]) -> None:
        num_envs = len(example["reward"])
        self.default_fields = {"errors": np.ones((num_envs, 2), np.float32), "priority": np.zeros(num_envs, np.float32)}
        super().__init__(example | self.default_fields, length, window)
        self.weights = weights  # λ_r, λ_δ, λ_ε
        self.priority_stats = {"lowest": math.inf, "highest": -math.inf, "delta": 0.0, "epsilon": 0.0}

    def compute_priority(self, returns: Any, delta: Any, epsilon: Any) -> Any:
        """(s + 0.01)^0.8, with the score s = (λ_r + λ_δ · δ) · R + λ_ε · ε and the return R scaled to [0, 1]."""
        return_weight, delta_weight, epsilon_weight = self.weights
        delta = np.fmin(delta, self.MAX_RELATIVE_ERROR)
        epsilon = np.fmin(epsilon, self.MAX_RELATIVE_ERROR)
        score = (return_weight + delta_weight * delta) * returns + epsilon_weight * epsilon
        return (score + self.MIN_SCORE) ** self.PRIORITY_EXPONENT

    def sample_offline(self, count: int) -> Sequences:
        """Each sequence is uniform with probability 0.2, and otherwise proportional to its priority, by rejection."""
        sequences = self.sample_uniform(int((torch.rand(count) < self.UNIFORM_FRACTION).sum()))
        max_priority = float(self.compute_priority(1, math.inf, math.inf))
        while len(sequences) < count:
            candidates = self.sample_uniform(self.CANDIDATE_COUNT)
            thresholds = max_priority * torch.rand(self.CANDIDATE_COUNT).numpy()
            sequences += itertools.compress(candidates, self.get_priorities(candidates) > thresholds)
        return sequences[:count]

    def get_priorities(self, sequences: Sequences) -> np.ndarray:
        starts, envs = np.array(sequences).T
        return self.rows["priority"][starts % self.capacity, envs]

    def add(self, row: dict[str, np.ndarray]) -> None:
        super().add(row | self.default_fields)
        if (start := self.insert_count - self.sequence_length) >= 0:
            self.recompute_priorities([(start, env_index) for env_index in range(self.num_envs)], radius=0)

    def refresh(self, sequences: Sequences, errors: np.ndarray) -> None:
        """Store an update's (T, B, 2) errors. They are scaled because ε is in the hundreds on images."""
        stats = self.priority_stats
        for name, mean in zip(("delta", "epsilon"), errors.mean(axis=(0, 1)).tolist(), strict=True):
            stats[name] = (1 - self.ERROR_MEAN_RATE) * (stats[name] or mean) + self.ERROR_MEAN_RATE * mean
        means = np.array([stats["delta"], stats["epsilon"]])
        self.update_fields(sequences, {"errors": (errors + 1e-8) / (means + 1e-8)})
        self.recompute_priorities(sequences, radius=self.sequence_length - 2)  # all that share a training step

    def recompute_priorities(self, sequences: Sequences, radius: int) -> None:
        """Recompute the priorities of `sequences`, and of those that start up to `radius` rows away."""
        starts, envs = np.array(sequences).T
        step_count = self.sequence_length - 1
        span = min(2 * radius + self.sequence_length, self.insert_count - self.get_oldest_index())
        span_starts = (starts - radius).clip(self.get_oldest_index(), self.insert_count - span)
        rows = (span_starts + np.arange(span)[:, None]) % self.capacity
        terms = np.dstack([self.rows["reward"][rows, envs], self.rows["errors"][rows, envs]])  # (span, B, 3)
        means = np.lib.stride_tricks.sliding_window_view(terms[1:], step_count, axis=0).mean(axis=-1, dtype=np.float64)
        returns, delta, epsilon = np.moveaxis(means, -1, 0)
        stats = self.priority_stats
        stats["lowest"] = min(stats["lowest"], float(returns.min()))
        stats["highest"] = max(stats["highest"], float(returns.max()))
        returns = (returns - stats["lowest"]) / (stats["highest"] - stats["lowest"] or 1)  # in [0, 1]
        self.rows["priority"][rows[:-step_count], envs] = self.compute_priority(returns, delta, epsilon)


def window_mean(x: Tensor, cont: Tensor, length: int) -> Tensor:
    """Σ w_t' · x_t' / Σ w_t' over the existing steps t' = t..t+L−1, with w_t' the probability of reaching t' from t."""
    terms = sums = torch.stack([x, torch.ones_like(x)])
    for _ in range(min(length, len(x)) - 1):
        sums = terms + F.pad(cont[:-1] * sums[:, 1:], (0, 0, 0, 1))
    return sums[0] / sums[1]


class Ensemble(nn.Module):
    """K members, in place of the paper's K world models. Each predicts h as the RSSM's h plus a correction.

    A correction comes from the difference between a trained network and a fixed random one, its prior. Training drives
    that difference to 0 on replayed states, and the priors keep the members apart on all others.
    """

    WIDTH = 16
    CORRECTION_SCALE = 4.0

    max_abs_reward: Tensor

    def __init__(self, size: Size, members: int = 5, window: int = 1) -> None:
        super().__init__()
        self.window = window
        self.deter = size.deter
        self.hidden = StackedLinear(members, size.deter, self.WIDTH)
        self.output = StackedLinear(members, self.WIDTH, self.WIDTH)
        self.prior_hidden = StackedLinear(members, size.deter, self.WIDTH).requires_grad_(False)
        self.prior_output = StackedLinear(members, self.WIDTH, self.WIDTH).requires_grad_(False)
        self.projection = StackedLinear(members, self.WIDTH, size.deter).requires_grad_(False)
        self.register_buffer("max_abs_reward", torch.zeros(()))

    def forward(self, states: Tensor) -> Tensor:
        """f_k(h) − prior_k(h), from (N, F) to (K, N, WIDTH). z is left out, as its sampling noise hides novelty."""
        h = states[:, : self.deter]
        return self.output(norm_act(self.hidden(h))) - self.prior_output(norm_act(self.prior_hidden(h)))

    def loss(self, states: Tensor) -> Tensor:
        """mean (f_k(h) − prior_k(h))² on replayed states, (T, B). No gradient reaches the world model."""
        return self(states.detach().flatten(0, 1)).square().mean(dim=(0, 2)).view(states.shape[:2])

    def compute_disagreement(self, states: Tensor, reward_head: Any, decode: Any) -> Tensor:
        """v: the variance of the rewards that the one reward head predicts from each member's h and the shared z."""
        first, last = reward_head
        # A member's h is h + P·e, with e from `forward`. As W·(h + P·e) = W·h + (W·P)·e, all members share one W·h.
        projection = self.CORRECTION_SCALE * first.weight[:, : self.deter] @ self.projection.weight
        y = first.apply_weight(states) + self(states) @ projection.mT
        variance = decode(last(first.apply_bias_norm_activation(y))).var(dim=0, correction=0)
        # Not in the paper: v has the unit of a squared reward, so v ← min(v / max |r|, max |r|).
        return torch.minimum(variance / self.max_abs_reward.clamp(min=1e-30), self.max_abs_reward)  # (N,)

    def compute_intrinsic_reward(self, reward: Tensor, disagreement: Tensor, cont: Tensor) -> Tensor:
        """The mean over L steps of m + v. The members are centered on the world model, so m is its own reward."""
        return window_mean(reward + disagreement, cont, self.window)  # (H, N)


@dataclasses.dataclass
class Schedule:
    """The intrinsic reward's weight β, which is 1 − λ in the paper."""

    CONSTANT_WEIGHT = 0.5
    MIN_WEIGHT = 0.1
    DECAY_RATE = 2.5
    SLOPE_GAIN = 3
    AVERAGE_RATE = 0.1
    SLOPE_EPISODES = 10  # over which the average return's change is measured
    STD_EPISODES = 20  # whose returns' standard deviation is the unit of that change

    kind: str
    decay_steps: int
    returns: list[float] = dataclasses.field(default_factory=list)
    averages: list[float] = dataclasses.field(default_factory=list)  # exponential moving averages of the returns

    def record_return(self, episode_return: float) -> None:
        average = episode_return
        if self.averages:
            average = (1 - self.AVERAGE_RATE) * self.averages[-1] + self.AVERAGE_RATE * episode_return
        self.returns = [*self.returns, episode_return][-self.STD_EPISODES :]
        self.averages = [*self.averages[-self.SLOPE_EPISODES :], average]

    def get_weight(self, global_step: int) -> float:
        """1/2, or exp(−2.5 · progress), or σ(−3 · clipped slope of the returns). It is at least MIN_WEIGHT."""
        if self.kind == "decay":
            return max(self.MIN_WEIGHT, math.exp(-self.DECAY_RATE * global_step / self.decay_steps))
        if self.kind == "slope" and len(self.averages) > self.SLOPE_EPISODES and np.ptp(self.returns) > 0:
            slope = np.clip((self.averages[-1] - self.averages[0]) / np.std(self.returns), -1, 1)
            return max(self.MIN_WEIGHT, 1 / (1 + math.exp(self.SLOPE_GAIN * slope)))
        return self.CONSTANT_WEIGHT


# ---- The training loop ----


def get_first_update_step(args: Args) -> int:
    """The step at which the replay buffer first holds B·T sequences."""
    return args.num_envs * (math.ceil(args.batch_size * args.batch_length / args.num_envs) + args.batch_length)


def get_update_count(args: Args, global_step: int) -> int:
    """The number of updates after `global_step` steps: one at the start, then train_ratio / (B·T) per step."""
    elapsed = global_step - get_first_update_step(args)
    return 0 if elapsed < 0 else 1 + int(elapsed * args.train_ratio / (args.batch_size * args.batch_length))


def get_rows(envs: list["ResumableEnv"]) -> dict[str, np.ndarray]:
    """The latest observation of each environment, with its reward and flags."""
    flags = ("is_first", "is_last", "is_terminal")
    return stack_dicts(
        [env.obs | {"reward": np.float32(env.reward)} | {flag: getattr(env, flag) for flag in flags} for env in envs]
    )


def select_and_store_actions(
    agent: Agent, envs: list["ResumableEnv"], replay: Replay, episode_state: Tensor, compile: bool = False
) -> tuple[np.ndarray, Tensor]:
    """Sample an action for each environment, and store its row. Return the actions and the next episode state."""
    rows = get_rows(envs)
    actions, states, episode_state = agent.select_action(rows, episode_state, compile)
    rows |= compress_state(states, agent.size)
    replay.add(rows | {"action": actions * ~rows["is_last"][:, None]})
    return actions, episode_state


def step_envs(envs: list["ResumableEnv"], actions: np.ndarray) -> list[tuple[float, int]]:
    """Step or reset each environment. Return the return and the length of each episode that had ended."""
    episodes = [(env.episode_return, len(env.actions)) for env in envs if env.is_last]
    for env, action in zip(envs, actions, strict=True):
        if env.is_last:  # the final observation has its own row, whose action is not executed
            env.reset()
        else:
            env.step(action)
    return episodes


def start_update(learner: Learner, replay: Replay, beta: float) -> tuple[Sequences, UpdateResult]:
    """Sample a batch and update the learner. On a GPU this returns while the update is still running."""
    device = learner.return_range.device
    sequences = replay.sample(learner.args.batch_size)
    update = maybe_capture(learner.update, learner.args.compile)
    return sequences, update(replay.get_batch(sequences, device), torch.full((), beta, device=device))


def finish_update(learner: Learner, replay: Replay, sequences: Sequences, result: UpdateResult) -> dict[str, Tensor]:
    """Store the update's states, as initial states of later sequences, and its errors. Return its metrics."""
    replay.update_fields(sequences, compress_state(result.states, learner.agent.size))
    if isinstance(replay, PrioritizedReplay):
        replay.refresh(sequences, result.errors.cpu().numpy())
    return result.metrics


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
        envs = make_train_envs(stack, args, env, env_fn)
        agent = Agent(SIZES[args.size], env.spaces)
        learner = Learner(args, agent, dtype).to(device)
        replay = make_replay(args, env.spaces, agent.size)
        schedule = Schedule(args.intrinsic, args.decay_steps)
        logger = Logger(stack, args, checkpointer, checkpoint)
        logger.print_header(args, env.spaces, device, dtype)
        episode_state, metrics = load_training_state(checkpoint, learner, replay, schedule, envs)
        stop_handler = StopHandler(stack, checkpointer.run_dir, env_fn)

        def save_checkpoint() -> None:
            state = get_training_state(learner, replay, schedule, envs, episode_state, metrics)
            state["pending_eval_step"] = evaluator.pending_step
            checkpointer.save(get_agent_state(learner, env, state["step"]), state, logger)

        global_step = replay.insert_count * args.num_envs
        if global_step == 0:
            save_checkpoint()
        while global_step < args.total_timesteps:
            global_step += args.num_envs
            actions, episode_state = select_and_store_actions(agent, envs, replay, episode_state, args.compile)
            beta = schedule.get_weight(global_step)
            update_count = get_update_count(args, global_step) - get_update_count(args, global_step - args.num_envs)
            group_count = max(1, update_count)
            for i in range(group_count):  # while a GPU runs each update, one group of the environments steps
                update = start_update(learner, replay, beta) if update_count else None
                for episode_return, length in step_envs(envs[i::group_count], actions[i::group_count]):
                    logger.log_episode(global_step, episode_return, length)
                    schedule.record_return(episode_return)
                if update:
                    metrics = finish_update(learner, replay, *update)

            evaluator.evaluate_if_due(learner, global_step, logger, on_error=save_checkpoint)
            if is_interval_step(args, global_step, args.eval_every) and metrics and env.spaces.channels:
                log_video(logger, global_step, predict_open_loop_video(learner.world_model, replay))
            if is_interval_step(args, global_step, args.log_every):
                diagnostics = compute_diagnostics(learner, replay) if metrics else {}
                logger.log_progress(global_step, metrics | diagnostics)
            should_stop = stop_handler.received_signal != 0
            if is_interval_step(args, global_step, args.checkpoint_every) or should_stop:
                save_checkpoint()
            if should_stop:
                stop_handler.exit()
            logger.progress_bar.update(args.num_envs)
    return evaluator.print_summary()


# ======================================================================================================================
# Only infrastructure follows: layers, the optimizer, compilation, environments, evaluation, checkpoints, logging and
# the command line. The algorithm is complete above this line.
# ======================================================================================================================

# ---- Layers ----


def norm_act(x: Tensor, gain: Tensor | None = None, epsilon: float = 1e-4) -> Tensor:
    """SiLU(gain · x / √(mean(x²) + epsilon)), over the last axis."""
    return F.silu(F.rms_norm(x, x.shape[-1:], gain, eps=epsilon))


class Layer(nn.Module):
    """A linear map in the weight's dtype. Then, in float32, a bias and an optional `norm_act`."""

    TRUNCATION_CORRECTION = 1.1368  # restores the unit variance of a normal distribution truncated at ±2

    def __init__(self, shape: tuple[int, ...], fan_in: int, outputs: int, activate: bool, scale: float = 1.0) -> None:
        super().__init__()
        unit = self.TRUNCATION_CORRECTION * nn.init.trunc_normal_(torch.empty(shape))
        self.weight = nn.Parameter(scale * unit / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.gain = nn.Parameter(torch.ones(outputs)) if activate else None

    def apply_weight(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def apply_bias_norm_activation(self, y: Tensor) -> Tensor:
        y = y + self.bias
        return y if self.gain is None else norm_act(y, self.gain).to(self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_bias_norm_activation(self.apply_weight(x.to(self.weight.dtype)))


class Linear(Layer):
    def __init__(self, inputs: int, outputs: int, activate: bool = True, scale: float = 1.0) -> None:
        super().__init__((outputs, inputs), inputs, outputs, activate, scale)


class BlockLinear(Layer):
    """Splits its input into G blocks, and maps each with its own matrix."""

    def __init__(self, inputs: int, outputs: int, blocks: int, activate: bool = True) -> None:
        super().__init__((blocks, outputs // blocks, inputs // blocks), inputs, outputs, activate)

    def apply_weight(self, x: Tensor) -> Tensor:
        block_inputs = x.reshape(x.shape[0], len(self.weight), -1).transpose(0, 1)  # (G, N, inputs / G)
        return (block_inputs @ self.weight.mT).transpose(0, 1).flatten(1)


class StackedLinear(Layer):
    """K independent layers as one matrix multiplication, from (K, N, inputs) or (N, inputs) to (K, N, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__((members, outputs, inputs), inputs, outputs, activate=False)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def apply_weight(self, x: Tensor) -> Tensor:
        return torch.einsum("kni,koi->kno" if x.ndim == 3 else "ni,koi->kno", x, self.weight)


def lerp_maximum(a: Tensor, b: Tensor) -> Tensor:
    """max(a, b). Its gradient needs no mask or index, so pooling compiles to code that is three times faster."""
    return a.lerp(b, (1 + (b - a).detach().sign()) / 2)


class DownConv(Layer):
    """A 5×5 convolution, then 2×2 max pooling. Feature maps are (N, rows, columns, channels)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__((outputs, inputs, 5, 5), 25 * inputs, outputs, activate=True)

    def apply_weight(self, x: Tensor) -> Tensor:
        y = F.conv2d(x.permute(0, 3, 1, 2), self.weight, padding=2).permute(0, 2, 3, 1)
        for axis in 1, 2:
            y = lerp_maximum(*y.unflatten(axis, (-1, 2)).unbind(axis + 1))
        return y


class UpConv(Layer):
    """Nearest-neighbor upsampling by 2, then a 5×5 convolution, in 36% of the operations.

    After upsampling, the 5 taps of a row cover only 3 distinct pixels. So each of the 2×2 outputs of a pixel is a
    3×3 convolution of the input, whose weights are sums of the original ones.
    """

    taps: Tensor

    def __init__(self, inputs: int, outputs: int, activate: bool = True) -> None:
        super().__init__((outputs, inputs, 5, 5), 25 * inputs, outputs, activate)
        pixel_indices = torch.tensor([[0, 0, 1, 1, 2], [0, 1, 1, 2, 2]])  # of each tap, for even and odd outputs
        self.register_buffer("taps", F.one_hot(pixel_indices, 3).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """With activate=False this is the decoder's output layer, which ends in a sigmoid."""
        kernel = torch.einsum("pky,oikl,qlx->pqoiyx", self.taps, self.weight.float(), self.taps).flatten(0, 2)
        y = F.conv2d(x.permute(0, 3, 1, 2), kernel.to(x.dtype), padding=1).permute(0, 2, 3, 1)
        if self.gain is None:
            y = (y + self.bias.repeat(4)).sigmoid()
        else:
            y = self.apply_bias_norm_activation(y.unflatten(3, (4, -1)))
        n, rows, columns, _ = x.shape
        return y.reshape(n, rows, columns, 2, -1).transpose(2, 3).reshape(n, 2 * rows, 2 * columns, -1)


def make_mlp(inputs: int, units: int, layers: int, outputs: int = 0, scale: float = 1.0) -> nn.Sequential:
    """`layers` hidden layers, then a linear output layer if `outputs` > 0."""
    hidden = [Linear(units if i else inputs, units) for i in range(layers)]
    return nn.Sequential(*hidden, *([Linear(units, outputs, activate=False, scale=scale)] if outputs else []))


def call_in_precision(module: nn.Module, dtype: torch.dtype, *inputs: Any) -> Any:
    """Call `module` under autocast. Each Layer's weight is cast once, rather than in each step of a recurrent loop."""
    weights = {f"{name}.weight": x.weight.to(dtype) for name, x in module.named_modules() if isinstance(x, Layer)}
    device_type = next(module.parameters()).device.type
    with torch.autocast(device_type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False):
        return torch.func.functional_call(module, weights, inputs, tie_weights=False)


def scan(module: nn.Module, step: Any, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Loop `state, output = step(state, *inputs[t])` over time, and return the stacked states and outputs.

    A plain loop would compute and accumulate a gradient for each of `module`'s parameters in each step. Here the loop
    backpropagates only from state to state. All other gradients come from one more call of `step`, on all T steps as
    one batch, so `step` must treat rows independently and take its noise as an input. `state` gets no gradient.
    """
    needs_grad = torch.is_grad_enabled()
    states = [state.detach().requires_grad_(needs_grad)]  # like the later ones, so that one compiled graph serves all
    outputs = []
    with detach_parameters(module) if needs_grad else contextlib.nullcontext():
        for inputs_t in zip(*(x.detach() for x in inputs), strict=True):
            state, output = step(states[-1], *inputs_t)
            states.append(state)
            outputs.append(output)
    looped = torch.stack(states[1:]), torch.stack(outputs)
    if not needs_grad:
        return looped
    batched = step(torch.cat(states[:-1]).detach(), *(x.flatten(0, 1) for x in inputs))
    return ThroughTime.apply(looped, states[1:], *batched)


class ThroughTime(torch.autograd.Function):
    """Returns `scan`'s looped results. The batched ones get their gradients, including those through later steps."""

    @staticmethod
    def forward(ctx: Any, looped: tuple[Tensor, ...], states: list[Tensor], *batched: Tensor) -> tuple[Tensor, ...]:
        ctx.looped = looped
        ctx.states = states
        return tuple(x.detach() for x in looped)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        keep_graph = torch._C._autograd._get_current_graph_task_keep_graph()  # as the outer backward pass does
        state_grads = torch.autograd.grad(ctx.looped, ctx.states, grads, retain_graph=keep_graph)
        return None, None, torch.cat(state_grads), grads[1].flatten(0, 1)


def detach_parameters(module: nn.Module) -> Any:
    """The context that `torch.func.functional_call` uses, with parameters that get no gradient."""
    params = {name: param.detach() for name, param in module.named_parameters()}
    return torch.nn.utils.stateless._reparametrize_module(module, params)


# ---- The optimizer and compilation ----


class LaProp(nn.Module):
    """Adaptive gradient clipping, then RMSProp's scaling, then momentum. Adam applies the last two in reverse order."""

    BETAS = (0.9, 0.999)
    EPSILON = 1e-20
    CLIP_RATIO = 0.3  # the largest norm of a gradient, relative to its parameter's
    MIN_PARAM_NORM = 1e-3

    lr: Tensor
    step_count: Tensor

    def __init__(self, learning_rate: float, warmup_steps: int) -> None:
        super().__init__()
        self.warmup_steps = warmup_steps
        self.moments: dict[str, Tensor] = {}  # exp_avg and exp_avg_sq, stacked, by parameter name
        self.register_buffer("lr", torch.tensor(learning_rate, dtype=torch.float64), persistent=False)
        self.register_buffer("step_count", torch.zeros((), dtype=torch.float64))

    @property
    def learning_rate(self) -> float:
        """Stored in a tensor, so that a new value also reaches a captured CUDA graph."""
        return self.lr.item()

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.lr.fill_(value)

    def get_extra_state(self) -> dict[str, Tensor]:
        return self.moments

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.moments = {name: moments.to(self.lr.device, copy=True) for name, moments in state.items()}

    def minimize(self, loss: Tensor, named_params: dict[str, nn.Parameter]) -> Tensor:
        """Update each of `named_params` that requires a gradient. Return the gradient's norm before clipping."""
        named_params = {name: param for name, param in named_params.items() if param.requires_grad}
        params: list[Tensor] = list(named_params.values())
        grads = list(torch.autograd.grad(loss, params, materialize_grads=True))
        beta1, beta2 = self.BETAS
        with torch.no_grad():
            for name, param in named_params.items():
                if name not in self.moments:
                    self.moments[name] = param.new_zeros(2, *param.shape)
            exp_avg, exp_avg_sq = ([self.moments[name][i] for name in named_params] for i in (0, 1))
            lr = self.lr * (self.step_count / self.warmup_steps).clamp(max=1) if self.warmup_steps else self.lr
            self.step_count += 1

            max_norms = self.CLIP_RATIO * torch.stack(torch._foreach_norm(params)).clamp(min=self.MIN_PARAM_NORM)
            grad_norms = torch.stack(torch._foreach_norm(grads))  # a `_foreach` operation acts on a list of tensors
            divisors = (grad_norms / max_norms).clamp(min=1)
            grads = [(grad / divisor).contiguous() for grad, divisor in zip(grads, divisors, strict=True)]
            torch._foreach_lerp_(exp_avg_sq, torch._foreach_mul(grads, grads), 1 - beta2)
            scales = torch._foreach_mul(exp_avg_sq, (1 / (1 - beta2**self.step_count)).float())
            torch._foreach_sqrt_(scales)
            torch._foreach_add_(scales, self.EPSILON)
            torch._foreach_div_(grads, scales)
            torch._foreach_lerp_(exp_avg, grads, 1 - beta1)
            torch._foreach_sub_(params, torch._foreach_mul(exp_avg, (lr / (1 - beta1**self.step_count)).float()))
        return grad_norms.norm()


def maybe_compile(method: Any, enabled: bool) -> Callable[..., Any]:
    """Return a module's bound `method`, compiled if `enabled`. The module is an argument of the compiled function."""
    if not enabled:
        return method
    module = method.__self__
    return functools.partial(compile_function(method.__func__, next(module.parameters()).device), module)


@functools.cache
def compile_function(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Only single steps of the recurrent loops are compiled. Compiling an unrolled loop would take too long."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # a new forward hook causes a recompilation
    options: Any = {"size_asserts": False, "cpp.use_decompose_tanh": True}  # tanh(x) = 2·σ(2x) − 1 needs only an exp
    return torch.compile(function, dynamic=False, options=options) if can_compile(device) else function


@functools.cache
def can_compile(device: torch.device) -> bool:
    print_line("Compiling. This takes a minute or two if the result is not cached yet; --no-compile skips it.")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns of a missing CUDA on a CPU
    try:
        torch.compile(torch.neg)(torch.ones(1, device=device))
    except RuntimeError:
        print_line("Training uncompiled, which is slower: torch.compile needs a C++ compiler and Python's headers.")
        return False
    return True


CUDA_GRAPHS: weakref.WeakKeyDictionary[nn.Module, dict[Any, "CudaGraph"]] = weakref.WeakKeyDictionary()


def maybe_capture(method: Any, enabled: bool) -> Callable[..., Any]:
    """Return a module's bound `method`. If `enabled` and on a GPU, it runs as one CUDA graph per input shape."""
    if not enabled or not uses_gpu(method.__self__):
        return method
    graphs = CUDA_GRAPHS.setdefault(method.__self__, collections.defaultdict(CudaGraph))
    return lambda *inputs: graphs[method.__name__, *(x.shape for x in tree_leaves(inputs))].run(method, inputs)


def uses_gpu(module: nn.Module) -> bool:
    return next(module.parameters()).is_cuda


class CudaGraph:
    """Launches the thousands of small kernels of a function with one call.

    The first calls run normally, to compile and warm up. Later ones replay the captured kernels on the captured
    memory and run no Python code, so any other state that changes between calls must change in place.
    """

    WARMUP_CALLS = 2

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.call_count = 0

    def run(self, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        self.call_count += 1
        if self.call_count <= self.WARMUP_CALLS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = function(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if self.call_count == self.WARMUP_CALLS + 1:
            self.graph = torch.cuda.CUDAGraph()
            self.static_inputs = tree_map(torch.clone, inputs)
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.static_outputs = function(*self.static_inputs)
        tree_map(Tensor.copy_, self.static_inputs, inputs)
        self.graph.replay()
        return tree_map(torch.clone, self.static_outputs)  # the next replay overwrites the originals


def configure_torch(args: Args) -> tuple[torch.device, torch.dtype]:
    """Seed torch, and return the device and the dtype of an update."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads or torch.get_num_threads())
    torch.backends.cudnn.deterministic = args.torch_deterministic
    if args.compile:
        torch.compiler.reset()  # earlier runs in this process would count towards the recompilation limit
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        is_faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_faster = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    use_bfloat16 = args.precision == "bfloat16" or (args.precision == "auto" and is_faster)
    torch.backends.cudnn.allow_tf32 = use_bfloat16  # by default, cuDNN rounds float32 inputs to a 10-bit mantissa
    return device, torch.bfloat16 if use_bfloat16 else torch.float32


def disable_malloc_trim() -> None:
    """glibc returns large blocks to the system at once. Reallocating them takes a third of a CPU update on images."""
    if sys.platform == "linux":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, -1)


# ---- Memory ----


def get_replay_layout(args: Args, spaces: "SpaceAdapter", size: Size) -> tuple[dict[str, Any], int]:
    """Return one environment's example row, and the rows per environment for --buffer-size or for the whole run."""
    row = spaces.example_observation | dict.fromkeys(("is_first", "is_last", "is_terminal"), np.False_)
    row |= {"reward": np.float32(0), "action": spaces.zero_action} | compress_state(torch.zeros(size.state), size)
    row_count = min(args.buffer_size + args.num_envs * args.batch_length, args.total_timesteps)
    return row, math.ceil(row_count / args.num_envs)


def make_replay(args: Args, spaces: "SpaceAdapter", size: Size) -> Replay:
    row, length = get_replay_layout(args, spaces, size)
    example = stack_dicts([row] * args.num_envs)
    if args.replay == "uniform":
        return Replay(example, length, args.batch_length + 1)
    weights = (args.return_priority, args.value_priority, args.reconstruction_priority)
    return PrioritizedReplay(example, length, args.batch_length + 1, weights)


def estimate_memory(args: Args, spaces: "SpaceAdapter") -> tuple[dict[str, int], dict[str, int]]:
    """Return the approximate bytes that a run needs on the host and on its device, keyed by the flags that set them."""
    size = SIZES[args.size]
    row, length = get_replay_layout(args, spaces, size)
    host = {f"--buffer-size {args.buffer_size}": length * args.num_envs * sum(value.nbytes for value in row.values())}
    step_count = args.batch_size * args.batch_length
    image_floats = 4 * IMAGE_SIDE**2 * size.depth if spaces.channels else 0
    floats_per_step = 2 * (args.horizon + 1) * size.state + image_floats + spaces.vector_size
    param_count = 10**6 * int(args.size[:-1]) + 2 * spaces.vector_size * size.units
    members = 0 if args.intrinsic == "none" else args.ensemble_size
    batch_flags = f"--batch-size {args.batch_size}, --batch-length {args.batch_length} and --horizon {args.horizon}"
    return host, {
        batch_flags: 4 * step_count * floats_per_step,
        f"--size {args.size}": 4 * 5 * param_count,  # with the gradient, the moments and a temporary
        f"--ensemble-size {members}": 4 * members * size.state * (3 * step_count + size.hidden),
    }


def check_memory(args: Args, spaces: "SpaceAdapter", device: torch.device) -> None:
    on_host, on_device = estimate_memory(args, spaces)
    require_memory(on_host if device.type == "cuda" else on_host | on_device, torch.device("cpu"))
    require_memory(on_device, device)


def estimate_run_memory(args: Args) -> int:
    """Return the approximate bytes of host memory that a run on a CPU needs, for a scheduler."""
    args = apply_suite_defaults(args)
    with make_env(args) as env:
        on_host, on_device = estimate_memory(args, make_space_adapter(args, env, {}))
    return PROCESS_BYTES + sum((on_host | on_device).values())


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


def apply_suite_defaults(args: Args) -> Args:
    """Return `args` with the canonical form of an Atari id, and with each unset field filled in from its suite."""
    atari_spec = find_atari_spec(args.env_id)
    suite = "Atari" if atari_spec else "other"
    if args.env_id.startswith("dm_control/"):
        suite = "dm_control from state" if args.obs == "state" else "dm_control"
    values: dict[str, Any] = dict(zip(SUITE_FIELDS, SUITE_DEFAULTS[suite], strict=True))
    values |= {name: value for name in SUITE_FIELDS if (value := getattr(args, name)) not in (None, "auto")}
    values["decay_steps"] = args.decay_steps or math.ceil(values["total_timesteps"] / 4)
    if atari_spec:
        values["env_id"] = f"ALE/{atari_spec.name.removesuffix('NoFrameskip')}-v5"
    return dataclasses.replace(args, **values)


def find_atari_spec(env_id: str) -> Any:
    """Return the spec of any of ale-py's ids, such as ALE/Boxing-v5 or ale_py:BoxingNoFrameskip-v4, or else None."""
    with contextlib.suppress(ImportError):  # `make_env` reports it if the id needs ale-py
        importlib.import_module("ale_py")
    candidates = (gym.registry.get(env_id.removeprefix("ale_py:") + version) for version in ("", "-v5", "-v4"))
    spec = next(filter(None, candidates), None)
    is_game = (
        spec and spec.namespace in (None, "ALE") and f"ALE/{spec.name.removesuffix('NoFrameskip')}-v5" in gym.registry
    )
    return spec if spec and is_game and str(spec.entry_point).startswith("ale_py") else None


def make_env(args: Args, render: bool = False, env_fn: EnvFn = None) -> gym.Env[Any, Any]:
    """Return the environment under its suite's protocol. By default, an ordinary id gives what `gym.make` does."""
    args = apply_suite_defaults(args)
    kwargs = parse_env_kwargs(args.env_kwargs)
    if args.env_id.startswith("ALE/"):
        try:
            return Atari(args.env_id, args.action_repeat, args.sticky_actions, kwargs)
        except (gym.error.Error, ImportError, TypeError) as error:
            hint = "Atari needs ale-py, ids like ALE/Krull-v5, and the --env-kwargs of ale_py.AtariVectorEnv."
            raise UsageError(f"cannot make {args.env_id}: {error}\n{hint}") from error
    env = make_base_env(args.env_id, kwargs, render, env_fn)
    observes_renders = args.obs == "pixels" and not find_image_bounds(env.observation_space, args.image_keys)
    frame_size = {"width": IMAGE_SIDE, "height": IMAGE_SIDE} if is_gymnasium_mujoco(args.env_id) else {}
    if observes_renders and (frame_size or env.render_mode != "rgb_array") and not env_fn:
        env.close()
        env = make_base_env(args.env_id, frame_size | kwargs, render=True)
    if args.action_repeat > 1:
        env = gym.wrappers.TransformReward(env, lambda reward: np.asarray(reward).item())
        env = gym.wrappers.RepeatAction(env, args.action_repeat)
    return RenderObservation(env) if observes_renders else env  # outermost, so that skipped frames are not rendered


def make_space_adapter(args: Args, env: gym.Env[Any, Any], saved: dict[str, Any]) -> "SpaceAdapter":
    return SpaceAdapter(env, args.obs, args.image_keys, saved.get("preprocessing"))


def open_env(
    stack: contextlib.ExitStack, args: Args, checkpoint: dict[str, Any], env_fn: EnvFn = None
) -> "ResumableEnv":
    """Create and check the first training environment, which also renders the video unless evaluation has its own."""
    env = stack.enter_context(make_env(args, args.capture_video and not has_own_eval_envs(args), env_fn))
    return prepare_env(ResumableEnv(env, make_space_adapter(args, env, checkpoint)), checkpoint)


def make_train_envs(
    stack: contextlib.ExitStack, args: Args, first: "ResumableEnv", env_fn: EnvFn
) -> list["ResumableEnv"]:
    copies = [stack.enter_context(make_env(args, env_fn=env_fn)) for _ in range(args.num_envs - 1)]
    if any(env.unwrapped is first.env.unwrapped for env in copies):
        raise UsageError(f"--num-envs is {args.num_envs}, so env_fn must return a new environment from each call")
    for env in copies:
        load_statistics(env, get_statistics(first.env))  # those of --init-from
    return [first, *(ResumableEnv(env, first.spaces) for env in copies)]


ImageBounds = dict[str, tuple[list[float], list[float]]]  # the low and the high of each channel, by observation key


def find_image_bounds(observation_space: gym.Space[Any], image_keys: tuple[str, ...] | None) -> ImageBounds:
    """Select `image_keys`, or by default the byte images and any other bounded Box of at least 32×32×1 values."""
    bounds = {}
    for key, space, _ in iterate_leaves(observation_space):
        if isinstance(space, Box) and len(space.shape) >= 2 and (np.abs(get_bounds(space)) < 1e5).all():
            low, high = (
                to_channels_last(to_tensor(bound)).numpy()[0].astype(float) for bound in (space.low, space.high)
            )
            fits_in_byte = np.issubdtype(space.dtype, np.floating) or (high - low).max() <= 255
            is_image = is_byte_image(space) or (len(space.shape) > 2 and min(low.shape[:2]) >= 32 and fits_in_byte)
            if is_image if image_keys is None else key in image_keys:
                bounds[key] = (low.min(axis=(0, 1)).tolist(), high.max(axis=(0, 1)).tolist())
    if invalid_keys := set(image_keys or ()) - set(bounds):
        entries = {key: space for key, space, _ in iterate_leaves(observation_space)}
        raise UsageError(f"--image-keys must name bounded Boxes of 2 or more axes in {entries}, got {invalid_keys}")
    return bounds


def to_tensor(value: Any) -> Tensor:
    """Return a batch of one. The copy is needed for read-only arrays and negative strides."""
    return torch.from_numpy(np.array(value, order="C"))[None]


def to_channels_last(images: Tensor) -> Tensor:
    """After the batch, the two largest adjacent axes are rows and columns. The others become the channels."""
    row_axis = max(range(1, images.ndim - 1), key=lambda axis: min(images.shape[axis : axis + 2]))
    images = images.movedim((row_axis, row_axis + 1), (1, 2))
    return images.reshape(*images.shape[:3], -1)


def quantize_images(images: Tensor, low: list[float], high: list[float]) -> Tensor:
    """Map each channel's bounds to 0 and 255."""
    if images.dtype == torch.uint8 and {*low} == {0} and {*high} == {255}:
        return images
    offset, upper = torch.tensor([low, high], dtype=torch.float64, device=images.device)
    return ((images.double() - offset) * (255 / (upper - offset).where(upper > offset, 1))).round().clip(0, 255).byte()


def resize_images(images: Tensor) -> Tensor:
    if images.shape[1:3] == (IMAGE_SIDE, IMAGE_SIDE):
        return images
    pixels = images.contiguous().permute(0, 3, 1, 2)
    return F.interpolate(pixels, (IMAGE_SIDE, IMAGE_SIDE), mode="bilinear", antialias=True).permute(0, 2, 3, 1)


def flatten_batch(space: Any, values: Tensor) -> Tensor:
    """As gym.spaces.flatten, for a batch of tensors."""
    values = values.reshape(values.shape[0], -1)
    if isinstance(space, Discrete | MultiDiscrete):
        starts = np.ravel(space.start).tolist()
        columns = zip(values.long().unbind(1), starts, get_class_counts(space), strict=True)
        values = torch.cat([F.one_hot(column - start, count) for column, start, count in columns], dim=1)
    return values.float()


def get_class_counts(space: Any) -> list[int]:
    if isinstance(space, MultiBinary):
        return [2] * math.prod(space.shape)
    return np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()


def stack_dicts(dicts: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    return {key: np.stack([entries[key] for entries in dicts]) for key in dicts[0]}


class SpaceAdapter:
    """Converts observations to one image and one vector, and the actor's flat actions to the environment's."""

    MIN_IMAGE_LEVELS = 32  # a channel must keep this many distinct values, if it has them

    def __init__(
        self,
        env: gym.Env[Any, Any],
        obs_mode: str = "auto",
        image_keys: tuple[str, ...] | None = None,
        saved_image_bounds: ImageBounds | None = None,
    ) -> None:
        check_spaces(env)
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.image_bounds = saved_image_bounds or find_image_bounds(env.observation_space, image_keys)
        self.entry_kinds = {}
        for key, space, _ in iterate_leaves(env.observation_space):
            kind = "image" if key in self.image_bounds else "vector"
            is_ignored = is_text(space) or obs_mode == ("state" if kind == "image" else "pixels")
            self.entry_kinds[key] = "ignored" if is_ignored else kind
        if set(self.entry_kinds.values()) == {"ignored"}:
            raise UsageError(f"--obs {obs_mode} ignores all of {env.observation_space}. Use --obs auto.")
        self.example_observation = self.preprocess_observation(None)
        self.vector_size, self.channels = (
            self.example_observation[kind].shape[-1] if kind in self.example_observation else 0
            for kind in ("vector", "image")
        )

        self.class_counts: list[int] = []
        self.continuous_size = 0
        for _, space, _ in iterate_leaves(env.action_space):
            if isinstance(space, Box):
                self.continuous_size += space.low.size
            else:
                self.class_counts += get_class_counts(space)
        self.action_size = sum(self.class_counts) + self.continuous_size
        self.zero_action = np.zeros(self.action_size, np.float32)

    def get_preprocessing(self) -> ImageBounds:
        return self.image_bounds

    def to_batch(self, obs: Any) -> dict[str, Tensor]:
        """Return the entries of one observation as batches of one, by key. None gives an example."""
        batch = {}
        for key, space, value in iterate_leaves(self.observation_space, obs):
            if self.entry_kinds[key] == "ignored":
                continue
            if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
                value = np.zeros(gym.spaces.flatdim(space)) if obs is None else gym.spaces.flatten(space, value)
            elif obs is None:
                value = np.zeros(space.shape or (), space.dtype) + getattr(space, "start", 0)
            else:
                value = np.reshape(value, space.shape)
            batch[key] = to_tensor(check_finite("observation", value))
        return batch

    def preprocess_batch(self, obs: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
        """Concatenate the images along their channels, and the flattened other entries."""
        entries = obs if isinstance(obs, dict) else {"obs": obs}
        parts = collections.defaultdict(list)
        for key, space, _ in iterate_leaves(self.observation_space):
            if (kind := self.entry_kinds[key]) == "vector":
                parts[kind].append(flatten_batch(space, entries[key]))
            elif kind == "image":
                images = quantize_images(to_channels_last(entries[key]), *self.image_bounds[key])
                parts[kind].append(resize_images(images))
        return {kind: torch.cat(values, dim=-1) for kind, values in parts.items()}

    def preprocess_observation(self, obs: Any) -> dict[str, Any]:
        inputs = {kind: batch.numpy()[0] for kind, batch in self.preprocess_batch(self.to_batch(obs)).items()}
        check_finite("observation", inputs.get("vector", 0))  # a finite float64 can overflow in float32
        return inputs

    def calibrate(self, observations: list[Any]) -> None:
        """Raise UsageError if storing an image as bytes would destroy the variation in `observations`."""
        for key, value in itertools.chain(*(self.to_batch(obs).items() for obs in observations)):
            if self.entry_kinds[key] == "image":
                image = to_channels_last(value)
                quantized = quantize_images(image, *self.image_bounds[key])
                for before, after in zip(image.numpy().T, quantized.numpy().T, strict=True):
                    if (levels := len(np.unique(after))) < min(len(np.unique(before)) / 2, self.MIN_IMAGE_LEVELS):
                        raise UsageError(
                            f"the image {key} has values from {before.min():g} to {before.max():g}, and keeps only "
                            f"{levels} levels when its bounds are mapped to 0 and 255. Declare tighter bounds, convert "
                            "it to uint8 with TransformObservation, or pass --image-keys without it to read a vector."
                        )

    def to_env_units(self, actions: Tensor) -> Any:
        """Return a batch of the actor's actions in the structure and the units of the action space."""
        *one_hots, continuous = actions.split([*self.class_counts, self.continuous_size], dim=1)
        return build_actions(self.action_space, (x.argmax(dim=1) for x in one_hots), iter(continuous.unbind(1)))

    def to_env_action(self, action: np.ndarray) -> Any:
        return tree_map(unbatch_action, self.to_env_units(to_tensor(action)))


def build_actions(space: Any, classes: Iterator[Tensor], continuous: Iterator[Tensor]) -> Any:
    """Consume batches of class indices and of values in [−1, 1], in the order of `iterate_leaves`."""
    if isinstance(space, gym.spaces.Dict):
        return {key: build_actions(space[key], classes, continuous) for key in sorted(space.spaces)}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(build_actions(subspace, classes, continuous) for subspace in space)
    columns = itertools.islice(continuous if isinstance(space, Box) else classes, math.prod(space.shape))
    values = torch.stack(list(columns), dim=1).reshape(-1, *space.shape)
    if isinstance(space, Box):
        low, high = (to_tensor(bound).to(values.device) for bound in (space.low, space.high))
        return (low + (values + 1) / 2 * (high - low)).clamp(low, high).to(low.dtype)
    start = to_tensor(np.asarray(getattr(space, "start", 0), space.dtype)).to(values.device)
    return (values + start.long()).to(start.dtype)


def unbatch_action(actions: Tensor) -> Any:
    action = actions.cpu().numpy()[0, ...]
    return action if action.ndim or actions.is_floating_point() else int(action)


class Atari(gym.Env[Any, Any]):
    """The Atari100k protocol: minimal actions, up to 30 no-ops, 64×64 RGB, unclipped rewards, no end on a lost life."""

    spec = gym.envs.registration.EnvSpec("Atari100k", max_episode_steps=108_000)

    def __init__(self, env_id: str, repeat: int, sticky: bool, kwargs: dict[str, Any]) -> None:
        import ale_py

        game = gym.spec(env_id).kwargs["game"]
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.AtariVectorEnv(
            game,
            num_envs=1,
            frameskip=repeat,
            maxpool=repeat > 1,
            repeat_action_probability=0.25 if sticky else 0.0,
            img_height=IMAGE_SIDE,
            img_width=IMAGE_SIDE,
            grayscale=False,
            stack_num=1,
            reward_clipping=False,
            use_fire_reset=False,
            **kwargs,
        )
        self.observation_space = Box(0, 255, (IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
        self.action_space = self.ale.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.frame = self.ale.reset(seed=seed)[0][0, 0]
        return self.frame, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if action not in self.action_space:  # ALE would hang
            raise ValueError(f"{action!r} is not in {self.action_space}")
        frames, reward, terminated, truncated, _ = self.ale.step(np.array([action]))
        self.frame = frames[0, 0]
        return self.frame, float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        return self.frame


class ControlSuite(gym.Env[Any, Any]):
    """A dm_control task with state observations, which renders 64×64 frames."""

    def __init__(self, domain: str, task: str, task_kwargs: dict[str, Any]) -> None:
        try:
            from dm_control import suite
        except ModuleNotFoundError as error:  # a plain `pip install dm-control` fails on labmaze, which needs Bazel
            raise ValueError(f"{error}. Run `pip install --no-deps dm-control dm-env lxml scipy`.") from error
        if (domain, task) not in suite.ALL_TASKS:
            nearest = difflib.get_close_matches(f"{domain}-{task}", map("-".join, suite.ALL_TASKS), 1, cutoff=0)
            raise ValueError(f"there is no such task. Did you mean dm_control/{nearest[0]}-v0?")
        self.env = suite.load(domain, task, {"random": 0} | task_kwargs)
        quality = self.env.physics.model.vis.quality  # nearly the same pixels, and much faster without a GPU
        quality.shadowsize, quality.numslices, quality.numstacks = 256, 16, 8
        self.camera_id = 2 if domain == "quadruped" else 0
        self.render_mode = "rgb_array"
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
        return {key: np.asarray(x, np.float32) for key, x in self.env.reset().observation.items()}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        obs = {key: np.asarray(x, np.float32) for key, x in step.observation.items()}
        return obs, step.reward, step.discount == 0, step.last() and step.discount != 0, {}

    @functools.cached_property
    def camera(self) -> Any:
        """Created on first use, since it needs OpenGL. `physics.render` would allocate a new one for every frame."""
        from dm_control.mujoco import Camera

        return Camera(self.env.physics, IMAGE_SIDE, IMAGE_SIDE, self.camera_id)

    def render(self) -> Any:
        return self.camera.render().copy()  # the camera reuses its buffer

    def close(self) -> None:
        self.env.physics.free()


class RenderObservation(gym.ObservationWrapper[Any, Any, Any]):
    """Replaces the observation with the rendered frame."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        check_rendering(env)
        self.observation_space = Box(0, 255, self.observation(None).shape, np.uint8)

    def observation(self, observation: Any) -> Any:
        if renderer := getattr(self.unwrapped, "mujoco_renderer", None):
            renderer.viewer.make_context_current()  # or it renders into another environment's OpenGL context
        return self.env.render()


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
    """Up to 10 copies of a built-in environment. Any other is instantiated once, as it may wrap a single simulator."""
    if not has_own_eval_envs(args):
        return [train_env.env]
    args = apply_suite_defaults(dataclasses.replace(args, env_id=args.eval_env_id or args.env_id))
    count = min(args.eval_episodes, 10 if is_builtin(args.env_id) else 1)
    envs = [stack.enter_context(make_env(args, render=args.capture_video and i == 0)) for i in range(count)]
    check_equal_spaces(encode_spaces(envs[0]), encode_spaces(train_env.env), "--eval-env-id needs --env-id's {}")
    return envs


def run_eval_episodes(args: Args, agent: Agent, envs: list[ResumableEnv], first_index: int) -> Iterator[None]:
    """Run one episode in each of `envs`, as one batch. Yields before each step."""
    for env in envs:
        env.reset()
    episode_state = agent.get_initial_state(len(envs))
    while not all(env.is_last for env in envs):
        yield
        actions, _, episode_state = agent.select_action(get_rows(envs), episode_state, args.compile)
        for env, action in zip(envs, actions, strict=True):
            if not env.is_last:
                env.step(action)


@torch.no_grad()
def compute_diagnostics(learner: Learner, replay: Replay) -> dict[str, Any]:
    """The world model's losses on a uniform batch. Prioritized batches are harder, so only these compare runs."""
    device = learner.return_range.device
    with fork_rng(replay.insert_count, device):
        batch = replay.get_batch(replay.sample_uniform(learner.args.batch_size), device)
        losses = learner.world_model.compute_losses(batch, *learner.world_model.observe(batch))
        metrics: dict[str, Any] = {f"uniform/{name}": loss.mean() for name, loss in losses.items()}
        if isinstance(replay, PrioritizedReplay):
            priorities = replay.get_priorities(replay.sample_uniform(1024))
            metrics["xp/priority_spread"] = priorities.std() / priorities.mean()
    return metrics


@torch.no_grad()
def predict_open_loop_video(model: WorldModel, replay: Replay, count: int = 6) -> np.ndarray:
    """Real frames above predicted ones. After the first quarter (red bar), the model gets only the actions."""
    assert model.image_decoder is not None
    device = model.twohot.bins.device
    context_length = math.ceil((replay.sequence_length - 1) / 4)
    with fork_rng(replay.insert_count, device):
        sequences = replay.sample_uniform(10 * count)
        reset_counts = replay.rows["is_first"][replay.locate(sequences)][1:].sum(axis=0)  # a reset is unpredictable
        batch = replay.get_batch([sequences[i] for i in reset_counts.argsort(stable=True)[:count]], device)
        states = list(model.observe(batch)[0][:context_length])
        for action in batch["previous_action"][context_length:]:
            states.append(model.rssm.img_step(states[-1], action, sample_noise((count, *model.rssm.z_shape), device)))
    predicted_frames = (255 * model.image_decoder(torch.stack(states))).round().byte()
    frames = torch.cat([batch["image"], predicted_frames], dim=2).transpose(1, 2).flatten(2, 3)  # (T, 2·64, 6·64, ·)
    frames = frames[..., [0, 1, 2] if frames.shape[-1] % 3 == 0 else [0, 0, 0]].cpu()
    frames[context_length:, IMAGE_SIDE - 1 : IMAGE_SIDE + 1] = torch.tensor([255, 0, 0])
    return frames.numpy()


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

FORMAT = ("dreamerv3_xp", 2)
RESUME_OVERRIDABLE_ARGS = {"total_timesteps", "cuda", "torch_deterministic", "threads", "precision", "compile"}
RESUME_OVERRIDABLE_ARGS |= {"log_every", "checkpoint_every", "eval_every", "eval_episodes", "capture_video"}
RESUME_OVERRIDABLE_ARGS |= {"track", "wandb_project_name", "wandb_entity"}
AGENT_FILE_KEYS = ("format", "args", "step", "learner", "spaces", "preprocessing", "statistics", "longest_episode")


def resolve_args(args: Args, checkpoint: dict[str, Any]) -> Args:
    """Return the arguments to run with. `checkpoint` is {} for a new run."""
    if checkpoint:
        resolved = apply_suite_defaults(merge_args(args, checkpoint["args"]))
        check_conflicts(resolved, Args(**checkpoint["args"]), checkpoint["step"])
        return resolved
    args = apply_suite_defaults(args)
    if args.buffer_size < (minimum := args.batch_size * args.batch_length):
        raise UsageError(f"--buffer-size ({args.buffer_size}) must be >= --batch-size * --batch-length ({minimum})")
    if args.total_timesteps < (minimum := get_first_update_step(args)):
        raise UsageError(
            f"--total-timesteps ({args.total_timesteps}) must be >= {minimum}, the step of the first update with this "
            "--batch-size, --batch-length and --num-envs"
        )
    return args


def describe_variant(args: Args) -> str:
    return f"--size {args.size} --replay {args.replay} --intrinsic {args.intrinsic}"


def describe_networks(args: Args) -> str:
    """The flags that determine the shapes of the weights."""
    image_keys = "the default --image-keys" if args.image_keys is None else f"--image-keys {' '.join(args.image_keys)}"
    return f"--size {args.size}, --obs {apply_suite_defaults(args).obs} and {image_keys}"


def is_weight(key: str) -> bool:
    """True for the keys of the learner's state that an agent file stores. A new run starts with a new ensemble."""
    return not key.startswith(("optimizer.", "ensemble."))


def get_training_state(
    learner: Learner, replay: Replay, schedule: Schedule, envs: list[ResumableEnv], episode_state: Any, metrics: Any
) -> dict[str, Any]:
    """Return what a run needs, beyond an agent file, to resume exactly."""
    return {
        "step": replay.insert_count * replay.num_envs,
        "learner": learner.state_dict(),
        "metrics": metrics,
        "replay": {key: torch.from_numpy(array[: replay.insert_count]) for key, array in replay.rows.items()},
        "online": list(replay.online_queue),
        "scales": replay.priority_stats if isinstance(replay, PrioritizedReplay) else {},
        "schedule": (schedule.returns, schedule.averages),
        "envs": [env.state_dict() for env in envs],
        "rollout": episode_state,
    }


def load_training_state(
    checkpoint: dict[str, Any], learner: Learner, replay: Replay, schedule: Schedule, envs: list[ResumableEnv]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Restore a run, or start a new one with any weights in `checkpoint`. Return the episode state and the metrics."""
    if "replay" not in checkpoint:
        learner.load_state_dict(learner.state_dict() | checkpoint.get("learner", {}))
        for env in envs:
            env.reset()
        return learner.agent.get_initial_state(len(envs)), {}
    device = learner.return_range.device
    learner.load_state_dict(checkpoint["learner"])
    for key, rows in checkpoint["replay"].items():
        replay.rows[key][: len(rows)] = rows.numpy()
    replay.insert_count = checkpoint["step"] // replay.num_envs
    replay.online_queue.extend(checkpoint["online"])
    if isinstance(replay, PrioritizedReplay):
        replay.priority_stats = checkpoint["scales"]
    schedule.returns, schedule.averages = checkpoint["schedule"]
    for env, env_state in zip(envs, checkpoint["envs"], strict=True):
        env.load_state_dict(env_state)
    restore_rng(checkpoint, device)
    episode_state = checkpoint["rollout"].to(device, copy=True)
    metrics = tree_map(torch.clone, checkpoint["metrics"])
    checkpoint.clear()  # or the file would stay mapped into memory
    return episode_state, metrics


def migrate_format_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had other parameter names, optimizer state by position, and its own rule for images, which it keeps."""

    def find_format_1_images(env: gym.Env[Any, Any]) -> ImageBounds:
        bounds = {}
        for key, space, _ in iterate_leaves(env.observation_space):
            if isinstance(space, Box) and len(space.shape) >= 2:
                low, high = (float(bound) for bound in (space.low.min(), space.high.max()))
                is_bytes = (space.dtype, low, high) == (np.uint8, 0, 255)
                if is_bytes or (sorted(space.shape)[-2] >= 16 and -1e5 < low < high < 1e5):
                    bounds[key] = ([low], [high])
        return bounds

    config = checkpoint["args"]
    if (spec := find_atari_spec(config["env_id"])) and not config["env_id"].startswith("ALE/"):
        frameskip = spec.kwargs["frameskip"]  # such an id ran with ale-py's own settings
        config["action_repeat"] *= frameskip if isinstance(frameskip, int) else 3  # else random from 2 to 4
        config["sticky_actions"] = spec.kwargs["repeat_action_probability"] > 0
    elif config["obs"] == "pixels" and is_gymnasium_mujoco(config["env_id"]):
        config["env_kwargs"] = {"width": 480, "height": 480, "camera_id": -1}  # how such frames were rendered
    elif not is_builtin(config["env_id"]):
        with make_base_env(config["env_id"], {}) as env:
            if (keys := tuple(find_format_1_images(env))) != tuple(find_image_bounds(env.observation_space, None)):
                config["image_keys"] = keys
    args = apply_suite_defaults(Args(**config))
    with make_env(args) as env:
        checkpoint |= {"spaces": encode_spaces(env), "preprocessing": find_format_1_images(env)}

    old_state = checkpoint["learner"]
    metric_tags = {"beta": "intrinsic_weight", "reward_shift": "reward_shift", "ensemble.disagreement": "disagreement"}
    metrics = {key.replace("latest.", "losses/"): x for key, x in old_state.items() if key.startswith("latest.")}
    metrics |= {f"xp/{tag}": old_state[key] for key, tag in metric_tags.items() if args.intrinsic != "none"}
    renames = {r"^(?=vector_decoder|image_decoder|reward|cont)": "world_model.", r"logits\.3": "logits"}
    renames |= {r"logits(?=\.\d)": "trunk", "largest_reward": "max_abs_reward", r"\.steps": ".step_count"}
    learner: dict[str, Any] = {
        functools.reduce(lambda name, old: re.sub(old, renames[old], name), renames, str(key)): value
        for key, value in old_state.items()
        if key not in metric_tags and not key.startswith(("latest.", "optimizer.means", "optimizer.squares"))
    }
    trained = [key for key in learner if re.fullmatch(r"(?!slow_critic).*\.(weight|bias|gain)", key)]
    learner["optimizer._extra_state"] = {
        key: torch.stack([old_state[f"optimizer.{moment}.{i}"] for moment in ("means", "squares")])
        for i, key in enumerate(trained)
    }
    if args.intrinsic != "none":  # format 1 had other members, so only the ensemble's reward scale carries over
        for entries in learner, learner["optimizer._extra_state"]:
            for key in [key for key in trained if key.startswith("ensemble.")]:
                del entries[key]
        learner = Ensemble(SIZES[args.size], args.ensemble_size).state_dict(prefix="ensemble.") | learner
    shared = [key for key in trained if key.startswith(("agent.encoder", "agent.rssm"))]
    learner |= {key.replace("agent", "world_model", 1): learner[key] for key in shared}
    defaults = {"statistics": [], "longest_episode": 50_000}
    envs = [{"seed": seed, "actions": actions} | defaults for seed, actions in checkpoint.pop("episodes")]
    checkpoint |= defaults | {"rollout": torch.cat(checkpoint["rollout"], dim=-1)}
    metrics = metrics if learner["optimizer.step_count"] else {}
    return checkpoint | {"args": get_config(args), "learner": learner, "metrics": metrics, "envs": envs}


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
    agent = Agent(SIZES[args.size], spaces)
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
    """True at the first step that reaches each multiple of `interval`, and at the last step."""
    return global_step >= args.total_timesteps or (interval > 0 and global_step % interval < args.num_envs)


def log_video(logger: "Logger", global_step: int, frames: np.ndarray) -> None:
    """Write dream.gif, and log the same bytes as an image, which TensorBoard animates."""
    gif = io.BytesIO()
    first, *rest = map(Image.fromarray, frames)
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=70, loop=0)
    (logger.run_dir / "dream.gif").write_bytes(gif.getvalue())
    image = Summary.Image(height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue())
    logger.writer._get_file_writer().add_summary(Summary(value=[Summary.Value(tag="dream", image=image)]), global_step)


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

HELP = """Train DreamerV3-XP. Steps are agent steps, and 0 disables an interval. Integers may be written as 1e6.

Train: python dreamerv3_xp.py --env-id dm_control/ball_in_cup-catch-v0

Train plain DreamerV3: python dreamerv3_xp.py --env-id ALE/Boxing-v5 --replay uniform --intrinsic none

Resume and extend a run: python dreamerv3_xp.py --run-dir runs/NAME --total-timesteps 2e5"""
DEFAULT_HINTS = {
    name: "; ".join(f"{suite} {values[i]}" for suite, values in SUITE_DEFAULTS.items())
    for i, name in enumerate(SUITE_FIELDS)
}
DEFAULT_HINTS |= {"decay_steps": "a quarter of --total-timesteps", "image_keys": "by shape and dtype"}
DEFAULT_HINTS |= {"run_dir": "a new one under runs/", "eval_env_id": "--env-id", "wandb_entity": "your own"}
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
    disable_malloc_trim()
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
