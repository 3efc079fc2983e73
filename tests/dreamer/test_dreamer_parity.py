"""The code that trains, against numbers recorded from the reference implementation (see data/README.md).

The files are batch first and number rollouts b·T + t. The script is time first and numbers them t·B + b.
"""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dreamerv3_xp
from dreamer_support import BETA, IMAGE, make_box, make_learner
from dreamerv3_xp import LaProp, Replay, Size, TwoHot
from support import needs_cuda

DATA = Path(__file__).parent / "data"
B, T, H, D = 3, 7, 5, 32
LOSS_WEIGHTS = {"rec": 1, "rew": 1, "con": 1, "dyn": 1, "rep": 0.1, "policy": 1, "value": 1, "repval": 0.3}

NAMES = {  # our layers, and their names in the files
    r"agent.encoder.vector.(\d)": r"enc.fc\1",
    r"agent.encoder.image.(\d)": r"enc.conv\1",
    r"agent.rssm.prior.2": "rssm.prior_out",
    r"agent.rssm.prior.(\d)": r"rssm.prior\1",
    r"agent.rssm.posterior": "rssm.post0",
    r"agent.rssm.posterior_out": "rssm.post_out",
    r"agent.rssm.(\w+)": r"rssm.\1",
    r"agent.actor.logits": "actor.out",
    r"agent.actor.trunk.(\d)": r"actor.fc\1",
    r"agent.actor.(mean|std)": r"actor.\1",
    r"(vector_decoder|image_decoder.convs).3": "dec.out",
    r"vector_decoder.(\d)": r"dec.fc\1",
    r"image_decoder": "dec.merge",
    r"image_decoder.from_deter": "dec.from_deter",
    r"image_decoder.from_stoch.(\d)": r"dec.from_stoch\1",
    r"image_decoder.convs.(\d)": r"dec.conv\1",
    r"(reward|cont).1": r"\1.out",
    r"(critic|slow_critic).3": r"\1.out",
    r"(reward|cont|critic|slow_critic).(\d)": r"\1.fc\2",
}


def get_reference_name(name):
    layer, kind = name.removeprefix("world_model.").rsplit(".", 1)
    return next(
        f"{m.expand(reference_name)}.{kind}"
        for pattern, reference_name in NAMES.items()
        if (m := re.fullmatch(pattern, layer))
    )


def load_reference(name):
    with np.load(DATA / f"dreamerv3_{name}.npz") as file:
        data = {key: torch.from_numpy(np.array(file[key])) for key in file if key != "config"}
        config = json.loads(str(file["config"]))
    for key in data:
        if key.endswith("dec.fc0.weight"):  # the reference's vector decoder reads [z, h], and ours [h, z]
            data[key] = data[key].roll(D, dims=1)
    return data, config


def to_time_major(rollouts):
    """(B·T, steps, …) → (steps, T·B, …)"""
    return rollouts.unflatten(0, (B, T)).transpose(0, 1).flatten(0, 1).transpose(0, 1)


def assert_near(actual, expected, tolerance=1e-4, name=""):
    assert actual.shape == expected.shape, name
    assert (actual.cpu() - expected).abs().max() <= tolerance * expected.abs().max(), name


class Case:
    """A learner with the file's weights, its batch as replay serves it, and its noise in place of fresh noise."""

    def __init__(self, name, device, monkeypatch, compile=False):
        self.data, config = data, _ = load_reference(name)
        self.image, self.device = name == "image_discrete", device
        size = Size(D, config["hidden"], config["units"], config["classes"], config.get("depth", 1), config["stoch"])
        spaces = (IMAGE, gym.spaces.Discrete(5)) if self.image else (make_box(9), make_box(2))
        overrides = {"horizon": H, "learning_rate": 1e-3, "warmup_updates": 2, "intrinsic": "none"}
        self.learner = make_learner(*spaces, size, **overrides, compile=compile).to(device)
        params = list(self.learner.named_parameters())
        self.weights = {get_reference_name(name): weight for name, weight in params}
        assert len(self.weights) == len(params)
        assert set(self.weights) == {key.removeprefix("param/") for key in data if key.startswith("param/")}
        for key, weight in self.weights.items():
            weight.data.copy_(data[f"param/{key}"])
        self.learner.return_range.copy_(torch.stack([data["state/ret_lo"], data["state/ret_hi"]]))

        rows = {key: data[f"batch/{key}"] for key in ("reward", "is_first", "is_last", "is_terminal", "action")}
        rows["image" if self.image else "vector"] = data["batch/obs"]
        if self.image:
            rows["action"] = F.one_hot(rows["action"].long(), 5).float()
        context = {"h": data["batch/context_deter"], "z": data["batch/context_stoch"].argmax(dim=-1)}
        rows = [
            {key: value[:, t].numpy() for key, value in rows.items()} | {k: v.numpy() for k, v in context.items()}
            for t in range(T + 1)
        ]
        replay = Replay(rows[0], length=T + 1, window=T + 1)
        for row in rows:
            replay.add(row)
        self.batch = replay.get_batch([(0, b) for b in range(B)], device)

        actions, priors = (to_time_major(data[f"noise/{key}"].transpose(0, 1)) for key in ("action", "prior"))
        noise = [data["noise/post"], *(x for pair in zip(actions[:H], priors, strict=True) for x in pair)]
        kinds, calls = [True, *[self.image, True] * H], iter(range(1000))

        def recorded_noise(shape, device, discrete=True, deterministic=False):
            if 0 in shape:
                return torch.zeros(shape, device=device)
            i = next(calls) % len(noise)
            assert (tuple(shape), discrete) == (noise[i].shape, kinds[i])
            drawn = (-(-noise[i]).exp()).exp() if discrete else noise[i]  # the uniform number behind a Gumbel one
            return drawn.contiguous().to(device)

        monkeypatch.setattr(dreamerv3_xp, "sample_noise", recorded_noise)

    def check_three_updates(self):
        totals = []
        for _ in range(3):
            losses = self.learner.update(self.batch, BETA).losses
            totals.append(sum(LOSS_WEIGHTS[name] * loss for name, loss in losses.items()))
        assert_near(torch.stack(totals), self.data["train3/loss"])
        for actual, key in zip(self.learner.return_range, ("ret_lo", "ret_hi"), strict=True):
            assert_near(actual, self.data[f"train3/{key}"])
        kept = [key for key in self.weights if not self.image or key.endswith("gain")]
        for key in kept:
            expected = self.data[f"train3/param/{key}"]
            torch.testing.assert_close(self.weights[key].cpu(), expected, rtol=0, atol=1e-4 if self.image else 1e-5)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device(request.param)


@pytest.fixture(params=["image_discrete", "vector_continuous"])
def case(request, device, monkeypatch):
    return Case(request.param, device, monkeypatch)


def record_results(monkeypatch, owner, name):
    """Lets a function run as it is, and keeps what it returns."""
    results, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: results.append(function(*args)) or results[-1])
    return results


def test_every_intermediate_value(case, monkeypatch):
    learner, agent, data = case.learner, case.learner.agent, case.data
    embeds, observed = (
        record_results(monkeypatch, agent.encoder, "forward"),
        record_results(monkeypatch, agent.rssm, "observe"),
    )
    priors = record_results(monkeypatch, agent.rssm.prior, "forward")
    recons = record_results(
        monkeypatch, learner.world_model.image_decoder or learner.world_model.vector_decoder, "forward"
    )
    rollouts, predictions = (
        record_results(monkeypatch, learner, "imagine"),
        record_results(monkeypatch, learner, "predict_heads"),
    )
    returns = record_results(monkeypatch, dreamerv3_xp, "compute_lambda_return")
    learner.update(case.batch, BETA)  # at a rate of 0

    (states, posterior), (imagined_states, actions, log_prob, entropy) = observed[0], rollouts[0]
    reward, cont, value, slow_value, _ = predictions[0]
    replayed = {"embed": embeds[0], "deter": states[..., :D], "post_logits": posterior.unflatten(-1, (4, 6))}
    replayed |= {"prior_logits": priors[0].unflatten(-1, (4, 6)), "reward": reward[0].view(T, B)}
    replayed |= {"cont_logit": learner.world_model.cont(states)[..., 0], "replay/return": returns[1]}
    replayed |= {"replay/value": value[0].view(T, B), "replay/slow_value": slow_value[0].view(T, B)}
    for key, actual in replayed.items():
        assert_near(actual.transpose(0, 1), data[f"out/{key}"], name=key)
    assert_near(recons[0][0, 0, :16, :24] if case.image else recons[0].transpose(0, 1), data["out/recon"])

    def classes(states):
        return states[..., D:].unflatten(-1, (4, 6)).argmax(dim=-1).tolist()

    assert classes(states.transpose(0, 1)) == data["out/stoch"].tolist()
    assert classes(imagined_states[1:]) == to_time_major(data["out/imag/stoch"]).tolist()
    imagined = {
        "deter": imagined_states[1:, :, :D],
        "reward": reward,
        "cont": cont,
        "value": value,
        "slow_value": slow_value,
    }
    imagined |= {"logp": log_prob, "entropy": entropy, "return": returns[0]}
    features = agent.actor.trunk(imagined_states)
    if case.image:
        imagined |= {"action": actions.argmax(dim=-1), "actor_logits": agent.actor.logits(features)}
    else:
        imagined |= {"action": actions, "actor_mean": agent.actor.mean(features).tanh()}
        imagined["actor_std"] = 0.1 + 0.9 * (agent.actor.std(features) + 2).sigmoid()
    for key, actual in imagined.items():
        assert len(actual) >= H
        assert_near(actual, to_time_major(data[f"out/imag/{key}"])[: len(actual)], name=key)
    assert_near(learner.return_range[0], data["out/ret_lo"])
    assert_near(learner.return_range[1], data["out/ret_hi"])


def test_losses(case):
    losses, *_ = case.learner(case.batch, BETA)
    assert set(losses) == set(LOSS_WEIGHTS)
    for name, loss in losses.items():
        loss = loss.mean(dim=0).view(T, B) if name in ("policy", "value") else loss
        assert_near(loss.T, case.data[f"loss/{name}"], name=name)


def test_the_errors_that_priorities_are_made_of(case):
    delta, epsilon = case.learner(case.batch, BETA).errors.unbind(-1)
    data = case.data
    returns = torch.cat([data["out/replay/return"], data["out/imag/return"][:, 0].view(B, T)[:, -1:]], dim=1)
    assert_near(delta.T, ~data["batch/is_last"][:, 1:] * (returns - data["out/replay/value"]).abs())
    assert_near(epsilon.T, data["loss/rec"])


def test_gradients_of_what_the_update_minimizes(case):
    totals = []
    case.learner.optimizer.minimize = lambda total, _: totals.append(total) or total.backward() or total
    case.learner.update(case.batch, BETA)
    assert_near(totals[0], case.data["loss/total"])
    for name, weight in case.weights.items():
        if name.startswith("slow_critic"):
            assert weight.grad is None
        else:  # exact ties in pooling let rounding decide which pixel gets the first layer's gradient
            assert_near(weight.grad, case.data[f"grad/{name}"], 5e-2 if name == "enc.conv0.weight" else 1e-4, name)


def test_which_loss_reaches_which_network(case):
    losses, *_ = case.learner(case.batch, BETA)
    norms = torch.zeros(8, 7)
    for row, name in enumerate(["rec", "rew", "con", "dyn", "rep", "policy", "value", "repval"]):
        for column, part in enumerate(["enc", "rssm", "dec", "reward", "cont", "actor", "critic"]):
            weights = [weight for key, weight in case.weights.items() if key.startswith(part + ".")]
            gradients = torch.autograd.grad(losses[name].mean(), weights, retain_graph=True, materialize_grads=True)
            norms[row, column] = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    torch.testing.assert_close(norms, case.data["gradnorm"].float(), rtol=1e-3, atol=0)


def test_three_whole_updates(case):
    case.check_three_updates()


def test_three_whole_updates_compiled(device, monkeypatch):
    case = Case("image_discrete", device, monkeypatch, compile=True)
    assert dreamerv3_xp.can_compile(case.learner.return_range.device)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    case.check_three_updates()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 8  # six parts, two of them in two shapes


@pytest.mark.parametrize("name", ["matrix", "tiny", "zeros"])
def test_the_optimizer_alone(name):
    data, _ = load_reference("vector_continuous")
    weight = torch.nn.Parameter(data[f"opt/{name}/params"][0].clone())
    optimizer = LaProp(learning_rate=0.01, warmup_steps=3)
    for gradient, expected in zip(data[f"opt/{name}/grads"], data[f"opt/{name}/params"][1:], strict=True):
        optimizer.minimize((weight * gradient).sum(), {"weight": weight})
        torch.testing.assert_close(weight.data, expected, rtol=0, atol=1e-5)


def test_the_two_hot_encoding():
    data, _ = load_reference("vector_continuous")
    torch.testing.assert_close(TwoHot().bins, data["out/bins"], rtol=1e-4, atol=0)
    logits = torch.zeros(8, 255, requires_grad=True)
    TwoHot().loss(logits, data["twohot/target"]).sum().backward()
    assert_near(1 / 255 - logits.grad, data["twohot/weights"])  # the gradient of a cross-entropy is p − weights
