import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map

from dreamer_support import BETA, IMAGE, make_box, make_learner, make_random_batch
from dreamerv3_xp import (
    SIZES,
    DownConv,
    Layer,
    TwoHot,
    UpConv,
    compress_state,
    decompress_state,
    lerp_maximum,
    sample_noise,
    sample_one_hot,
    scan,
)
from support import assert_identical, needs_cuda

BOTH = Dict(camera=IMAGE, joints=make_box(5))


@pytest.mark.parametrize(
    ("size", "with_images", "with_vectors"),
    [
        ("1m", 688_004, 640_867),
        ("12m", 10_498_772, 9_738_019),
        ("25m", 23_496_244, 21_782_947),
        ("50m", 41_659_284, 38_612_003),
        ("100m", 93_482_068, 86_622_499),
        ("200m", 165_967_124, 153_769_507),
        ("400m", 372_924_052, 345_473_059),
    ],
)
def test_parameter_counts_equal_the_references(size, with_images, with_vectors):
    for spaces, expected in ((IMAGE, Discrete(18)), with_images), ((make_box(24), make_box(6)), with_vectors):
        with torch.device("meta"):
            weights = make_learner(*spaces, SIZES[size], intrinsic="none").parameters()
            assert sum(weight.numel() for weight in weights if weight.requires_grad) == expected


@pytest.mark.parametrize("actions", [Discrete(18), make_box(6)])
def test_initialization(actions):
    learner = make_learner(BOTH, actions, SIZES["12m"])
    scales = {"world_model.reward.1": 0, "critic.3": 0, "slow_critic.3": 0}
    scales |= {f"agent.actor.{name}": 0.01 for name in ("logits", "mean", "std")}
    layers = {name: layer for name, layer in learner.named_modules() if isinstance(layer, Layer)}
    assert len(layers) > 40
    for name, layer in layers.items():
        weight = layer.weight  # the fan-in of a block layer is its whole input
        fan_in = weight.shape[0] * weight.shape[2] if weight.ndim == 3 else weight[0].numel()
        fan_in = weight.shape[2] if name.startswith("ensemble") else fan_in
        std = scales.get(name, 1) / fan_in**0.5
        assert weight.std().item() == pytest.approx(std, rel=3 / weight.numel() ** 0.5), name
        assert weight.abs().max() <= 2.2737 * std, name
        assert not layer.bias.any()
        assert layer.gain is None or (layer.gain == 1).all()
    assert_identical(learner.slow_critic.state_dict(), learner.critic.state_dict())


def test_uniform_and_symmetric_logits_predict_exactly_zero():
    half = torch.randn(127)
    logits = torch.stack([torch.zeros(255), torch.cat([half, torch.ones(1), half.flip(0)])])
    assert TwoHot().mean(logits).tolist() == [0, 0]


@given(st.floats(-1e8, 1e8, width=32))
def test_a_two_hot_target_has_its_scalar_as_its_mean(y):
    logits = torch.zeros(255, requires_grad=True)
    TwoHot().loss(logits, torch.tensor(y)).backward()
    weights = (1 / 255 - logits.grad).where(logits.grad != logits.grad.mode().values, 0)
    assert TwoHot().mean(weights.clamp(min=0).log()).item() == pytest.approx(y, rel=1e-5, abs=1e-6)


def assert_same_function(layer, x, plain):
    """In values and in gradients."""
    inputs, actual = [x, *layer.parameters()], layer(x)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(actual, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (actual, plain)), rtol=1e-3, atol=1e-3
    )


def norm_act(y, gain):
    return F.silu(gain * y / (y.square().mean(dim=-1, keepdim=True) + 1e-4).sqrt())


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_upconv_equals_doubling_then_convolving(rows, columns, inputs, outputs, activate):
    layer, x = UpConv(inputs, outputs, activate), torch.randn(2, rows, columns, inputs, requires_grad=True)
    layer.bias.data.uniform_(3, 5)  # away from 0, where the norm of few channels magnifies rounding
    doubled = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2)
    y = F.conv2d(doubled, layer.weight, layer.bias, padding=2).permute(0, 2, 3, 1)
    assert_same_function(layer, x, norm_act(y, layer.gain) if activate else y.sigmoid())


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), st.integers(1, 4))
def test_downconv_equals_convolving_then_max_pooling(rows, columns, inputs, outputs):
    layer, x = DownConv(inputs, outputs), torch.randn(2, 2 * rows, 2 * columns, inputs, requires_grad=True)
    layer.bias.data.uniform_(3, 5)
    y = F.max_pool2d(F.conv2d(x.permute(0, 3, 1, 2), layer.weight, layer.bias, padding=2), 2).permute(0, 2, 3, 1)
    assert_same_function(layer, x, norm_act(y, layer.gain))


@given(st.floats(-1e4, 1e4, width=32), st.floats(-1e4, 1e4, width=32), st.sampled_from([torch.float32, torch.bfloat16]))
def test_lerp_maximum_is_exactly_the_maximum_and_shares_the_gradient_of_a_tie(a, b, dtype):
    for values in [a, b], [a, a]:
        x = torch.tensor(values, dtype=dtype, requires_grad=True)
        assert_identical(lerp_maximum(*x), x.amax())
        assert_identical(torch.autograd.grad(lerp_maximum(*x), x), torch.autograd.grad(x.amax(), x))


def test_samples_follow_their_distribution():
    p, cpu = torch.tensor([0.1, 0.2, 0.7]), torch.device("cpu")
    assert sample_one_hot(p, sample_noise((50_000, 3), cpu)).mean(dim=0).tolist() == pytest.approx(p.tolist(), abs=0.01)
    normal = sample_noise((50_000,), cpu, discrete=False)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0, 1), abs=0.02)


def test_a_stored_state_keeps_z_exactly_and_h_to_float16():
    size = SIZES["400m"]
    state = torch.cat([torch.randn(3, size.deter).tanh(), F.one_hot(torch.randint(96, (3, 32)), 96).flatten(1)], dim=1)
    stored = {key: torch.from_numpy(value) for key, value in compress_state(state, size).items()}
    torch.testing.assert_close(decompress_state(stored["h"], stored["z"], size), state, rtol=0, atol=2.5e-4)


def test_with_an_image_and_a_vector_both_are_encoded_and_both_reconstructed():
    learner = make_learner(BOTH, make_box(2))
    batch, encoder = make_random_batch(learner), learner.agent.encoder
    embeds = encoder(batch["vector"], batch["image"])
    assert_identical(embeds, torch.cat([encoder(batch["vector"], None), encoder(None, batch["image"])], dim=-1))
    learner.world_model.vector_decoder.forward = lambda states: (1 + batch["vector"]).log() + 2
    learner.world_model.image_decoder.forward = lambda states: batch["image"] / 255 + 0.125
    torch.testing.assert_close(learner(batch, BETA).losses["rec"], torch.full((4, 2), 5 * 4 + 64 * 64 * 3 / 64))


@pytest.mark.parametrize("actions", [Discrete(3), make_box(2)])
def test_bfloat16_stays_close_to_float32_and_keeps_float32_weights(actions):
    results = []
    for dtype in torch.float32, torch.bfloat16:
        torch.manual_seed(0)
        learner = make_learner(BOTH, actions, SIZES["1m"], dtype)
        result = learner.update(make_random_batch(learner, 8, 8), BETA)
        assert result.states.dtype == dtype
        assert {weight.dtype for weight in learner.parameters()} == {torch.float32}
        results.append(result.losses)
    torch.testing.assert_close(results[1], results[0], rtol=0.03, atol=0)


@pytest.mark.parametrize("actions", [Discrete(3), make_box(2)])
def test_an_update_never_reads_a_value_on_the_host(actions):
    """Fake tensors have shapes but no values, so any branch on a value or copy to the host fails."""
    learner = make_learner(BOTH, actions)
    batch = make_random_batch(learner)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert learner.update(tree_map(mode.from_tensor, batch), BETA).states.shape == (4, 2, 48)


@needs_cuda
def test_an_update_never_synchronizes_with_the_gpu():
    learner = make_learner(BOTH, make_box(2), dtype=torch.bfloat16).cuda()
    batch = {key: value.cuda() for key, value in make_random_batch(learner).items()}
    beta = BETA.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = learner.update(batch, beta)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.losses["rec"].item() > 0


def test_a_hybrid_action_has_the_log_probability_and_entropy_of_its_independent_entries():
    actor = make_learner(make_box(1), Dict(a=MultiDiscrete([3, 2]), b=make_box(2))).agent.actor
    for layer, bias in (actor.logits, [0.0, 1, 2, 3, 0]), (actor.mean, [0.5, -1]), (actor.std, [-2.0, -2]):
        layer.weight.data.zero_()
        layer.bias.data = torch.tensor(bias)
    action, log_prob, entropy = actor(torch.randn(20_000, 48), actor.sample_noise(20_000, torch.device("cpu")))
    first, second = (torch.distributions.OneHotCategorical(logits=torch.tensor(x)) for x in ([0.0, 1, 2], [3.0, 0]))
    normal = torch.distributions.Normal(torch.tensor([0.5, -1]).tanh(), 0.55)
    expected = first.log_prob(action[:, :3]) + second.log_prob(action[:, 3:5]) + normal.log_prob(action[:, 5:]).sum(1)
    torch.testing.assert_close(log_prob, expected)
    torch.testing.assert_close(entropy[0], first.entropy() + second.entropy() + normal.entropy().sum())
    torch.testing.assert_close(action.mean(0), torch.cat([first.mean, second.mean, normal.mean]), rtol=0, atol=0.015)


def test_scan_gives_the_results_and_the_gradients_of_a_plain_loop():
    layer, weights = torch.nn.Linear(5, 6).double(), torch.randn(2, 7, 4, 3).double()
    initial, inputs = torch.randn(4, 3).double(), torch.randn(7, 4, 2).double().requires_grad_()

    def step(state, x):
        update, output = layer(torch.cat([state, x], dim=1)).chunk(2, dim=1)
        return (state + update * output).tanh(), output

    steps = [(initial, None)]
    for x in inputs:
        steps.append(step(steps[-1][0], x))
    expected = torch.stack([torch.stack(values) for values in zip(*steps[1:], strict=True)])
    actual = torch.stack(scan(layer, step, initial, inputs))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [inputs, *layer.parameters()], weights) for y in (actual, expected))
    )
