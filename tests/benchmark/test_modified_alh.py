"""The programs that replace a class of alh_td3.py make the change that they describe."""

import runpy
import sys

import pytest
import torch

import alh_td3
from alh_support import make_learner, make_random_replay
from benchmark import random_control, saturation_penalty, scaled_hypothesis
from benchmark.run_records import MODIFIED_ALH_PROGRAMS, read_run
from support import assert_identical, load_checkpoint

FLAGS = "--env-id Pendulum-v1 --learning-starts 20 --total-timesteps 30 --hidden-size 8 --eval-episodes 1 --no-compile"


def test_random_vectors_do_not_depend_on_the_observation():
    model = random_control.Hypothesis(x_size=3)
    embeddings = []
    for x in torch.randn(2, 5, 3):
        torch.manual_seed(1)
        embeddings.append(model.encode(x))
    assert_identical(*embeddings)
    assert embeddings[0].norm(dim=-1).tolist() == pytest.approx([1] * 5)


def test_both_networks_read_a_quarter_of_h():
    x, h = torch.randn(2, 5, 2)
    actor, critic = scaled_hypothesis.Actor(4, 8, 2), scaled_hypothesis.QNetwork(6, 8)
    assert_identical(actor(x, h), alh_td3.Actor.forward(actor, x, h / 4))
    assert_identical(critic(x, x, h), alh_td3.QNetwork.forward(critic, x, x, h / 4))


@pytest.mark.parametrize(("learner_class", "expected"), [(alh_td3.Learner, 20), (saturation_penalty.Learner, 19.9)])
def test_only_the_penalty_moves_a_saturated_actor(learner_class, expected):
    plain = make_learner(variant="td3", learning_rate=0.1)
    learner = learner_class(plain.args, plain.agent)
    bias = learner.agent.actor.fc3.bias
    bias.data.fill_(20)
    batch = learner.make_batch(make_random_replay().sample(16))
    learner.update_actor(batch, learner.compute_hypotheses(batch))
    assert bias.item() == pytest.approx(expected)  # Adam's first step equals its learning rate


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("program", MODIFIED_ALH_PROGRAMS)
def test_a_program_trains_with_its_classes(program, monkeypatch, tmp_path):
    alh_td3.train(alh_td3.parse_args([*FLAGS.split(), "--no-cuda", "--run-dir", "plain"]))
    for name in "Hypothesis", "Actor", "QNetwork", "Learner":
        monkeypatch.setattr(alh_td3, name, getattr(alh_td3, name))  # restored after the test
    monkeypatch.setattr(sys, "argv", [program, *FLAGS.split(), "--no-cuda", "--run-dir", "modified"])
    runpy.run_module(program, run_name="__main__")
    assert read_run(tmp_path / "modified").program == program
    weights = [load_checkpoint(name)["learner"]["agent.actor.fc3.weight"] for name in ("plain", "modified")]
    assert not torch.equal(*weights)
