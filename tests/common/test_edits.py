"""The edits that users make work, compiled and not. Each test imports its own copy of the script.

Whether an edit takes effect depends on tracing and guards, not on the generated kernels, which other tests cover. So
the graphs here run without Inductor's slow code generation, unless GENERATE_KERNELS=1 is set.
"""

import copy
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import alh_td3
import dreamerv3_xp
from alh_support import make_random_replay
from common_support import each_script, make_args
from dreamer_support import BETA, make_random_batch
from support import assert_identical, load_checkpoint, read_scalars

each_mode = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


@pytest.fixture
def import_copy(monkeypatch):
    if not os.getenv("GENERATE_KERNELS"):
        backend = torch._dynamo.lookup_backend("aot_eager")
        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: backend(graph, inputs))

    def import_edited(script, *replacements):
        source = Path(script.__file__).read_text()
        for old, new in replacements:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        Path("edited.py").write_text(source)
        spec = importlib.util.spec_from_file_location("edited", Path("edited.py").resolve())
        monkeypatch.setitem(sys.modules, "edited", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        module.base = script
        torch.compiler.reset()
        return module

    return import_edited


def make_copy_args(script, **overrides):
    return script.Args(**script.base.get_config(make_args(script.base, **{"env_id": "Pendulum-v1"} | overrides)))


def make_learner(script, **overrides):
    """The weights depend on no override, and the sizes are the same in all tests, which share compiled code."""
    torch.manual_seed(0)
    args = make_copy_args(script, **overrides)
    spaces = script.SpaceAdapter(script.make_env(args))
    return script.Learner(args, script.Agent(args if script.base is alh_td3 else script.SIZES["1m"], spaces))


def run_update(learner):
    """Return the metrics of one update on fixed data."""
    torch.manual_seed(1)
    if hasattr(learner, "world_model"):
        return learner.update(make_random_batch(learner), BETA).metrics
    replay = make_random_replay()
    return learner.train_step(replay, 0) | learner.train_step(replay, 1)


def get_critic(learner):
    return learner.critic if hasattr(learner, "critic") else learner.critics[0]


def flatten_params(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


@each_script
@each_mode
def test_the_learning_rate_changes_after_compilation(script, compile, import_copy):
    learner = make_learner(import_copy(script), compile=compile)
    run_update(learner)
    before = flatten_params(get_critic(learner))
    changes = []
    for learning_rate in 0.0, 0.01, 0.02:
        variant = copy.deepcopy(learner)
        (getattr(variant, "optimizer", None) or variant.critic_optimizer).learning_rate = learning_rate
        run_update(variant)
        changes.append((flatten_params(get_critic(variant)) - before).norm().item())
    assert changes[0] == 0 < changes[1]
    assert changes[2] == pytest.approx(2 * changes[1], rel=0.05)


@each_script
@each_mode
def test_two_learners_keep_their_own_hyperparameters(script, compile, import_copy):
    script = import_copy(script)
    tag = "losses/qf_loss" if script.base is alh_td3 else "losses/con"
    losses = [run_update(make_learner(script, compile=compile, gamma=gamma))[tag].item() for gamma in (0.99, 0.0)]
    expected = run_update(make_learner(script, compile=False, gamma=0.0))[tag].item()
    assert losses[1] == pytest.approx(expected, rel=1e-5)
    assert losses[0] != pytest.approx(expected, rel=1e-3)


@each_script
@each_mode
def test_a_deep_copy_of_the_agent_keeps_its_own_weights(script, compile, import_copy):
    script = import_copy(script)
    learner = make_learner(script, compile=compile, learning_rate=0.1)

    def select_action(agent):
        torch.manual_seed(2)
        if script.base is alh_td3:
            return agent.select_action(np.float32([[1, 1, 1, 0, 0]]), agent.get_initial_state(1), compile)[0]
        obs = {"vector": np.ones((1, 3), np.float32), "is_first": np.array([True])}
        return agent.select_action(obs, agent.get_initial_state(1), compile)[0]

    run_update(learner)
    expected = select_action(learner.agent)
    snapshot = copy.deepcopy(learner.agent)
    run_update(learner)
    assert (select_action(learner.agent) != expected).all()
    assert_identical(select_action(snapshot), expected)


@each_script
@each_mode
def test_a_forward_hook_on_a_critic_is_called(script, compile, import_copy):
    learner, call_count = make_learner(import_copy(script), compile=compile), torch.zeros(())
    run_update(learner)

    def count_call(module, inputs, output):
        call_count.add_(1)

    get_critic(learner).register_forward_hook(count_call)
    run_update(learner)
    assert call_count == (3 if script is alh_td3 else 2)  # 2 batches and the actor's loss; imagined and replayed states


@each_script
@each_mode
@pytest.mark.parametrize("future_import", ["from __future__ import annotations\n", ""], ids=["future", "plain"])
def test_a_new_argument_becomes_a_flag_and_is_saved(script, compile, future_import, import_copy):
    field = ("    # Hardware\n", "    # Hardware\n    target_entropy: float = -1.0\n")
    script = import_copy(script, field, ('"""\n\nimport ast', f'"""\n\n{future_import}import ast'))
    assert script.parse_args(["--target-entropy", "-2.5", "--learning-rate", "3e-4"]).target_entropy == -2.5
    if future_import or not compile:
        run = script.train(make_copy_args(script, compile=compile, total_timesteps=20, eval_episodes=0))
        assert load_checkpoint(run)["args"]["target_entropy"] == -1


CUSTOM_ACTOR = """class CustomActor(nn.Module):
    def __init__(self, inputs, hidden_size, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.Linear(8, outputs), nn.Tanh())

    def forward(self, state, h):
        return self.layers(torch.cat([state, h], dim=-1))


class QNetwork("""


@each_mode
def test_alh_trains_another_actor_and_logs_another_metric(compile, import_copy):
    script = import_copy(
        alh_td3,
        ("class QNetwork(", CUSTOM_ACTOR),
        ("self.actor = Actor(", "self.actor = CustomActor("),
        ('{"losses/actor_loss": actor_loss}', '{"losses/actor_loss": actor_loss, "my/metric": 2 * actor_loss}'),
    )
    run = script.train(make_copy_args(script, compile=compile, precision="bfloat16", total_timesteps=20))
    state = load_checkpoint(run)["learner"]
    assert (state["agent.actor.layers.1.weight"] != 1).all()
    assert read_scalars(run, "my/metric")[-1][1] == 2 * read_scalars(run, "losses/actor_loss")[-1][1] != 0


@each_mode
def test_dreamer_trains_another_head_and_logs_its_loss_and_another_metric(compile, import_copy):
    optimizer = "        self.optimizer = LaProp(args.learning_rate, args.warmup_updates)\n"
    loss = "        losses |= actor_critic_losses\n"
    script = import_copy(
        dreamerv3_xp,
        (optimizer, optimizer + "        self.head = nn.Linear(agent.size.state, 1)\n"),
        (
            loss,
            loss
            + '        losses["head"] = (self.head(states) - 3).square()\n        metrics["my/metric"] = 2 * beta\n',
        ),
    )
    overrides = {"precision": "bfloat16", "learning_rate": 3e-3, "intrinsic": "none", "eval_episodes": 0}
    run = script.train(make_copy_args(script, **overrides, compile=compile, total_timesteps=60))
    losses = [value for _, value in read_scalars(run, "losses/head")]
    assert losses[-1] < losses[0] / 2
    assert "head.weight" in load_checkpoint(run)["learner"]["optimizer._extra_state"]
    assert read_scalars(run, "my/metric")[-1][1] == 1
