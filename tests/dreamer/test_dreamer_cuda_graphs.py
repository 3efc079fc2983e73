"""Training through CUDA graphs must equal training without them. Without a GPU, a fake graph records and replays."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dreamerv3_xp
from dreamer_support import make_small_args
from dreamerv3_xp import CudaGraph, train
from support import assert_identical, load_checkpoint, needs_cuda, read_scalars

RUN = {"total_timesteps": 60, "train_ratio": 4, "num_envs": 2, "eval_every": 20, "eval_episodes": 3, "log_every": 20}


class FakeCudaGraph(TorchDispatchMode):
    """Like a CUDA graph, it keeps operations with their memory, has no effect as it records, and replays no Python."""

    replays = 0

    def __enter__(self):
        self.operations, self.undo, self.random = [], [], torch.get_rng_state()
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op != torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        if op._schema.is_mutable:
            self.undo += [(tensor.data, tensor.clone()) for tensor in tree_leaves(args[0])]
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.operations.append((op, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, before in reversed(self.undo):
            tensor.copy_(before)
        torch.set_rng_state(self.random)

    def replay(self):
        FakeCudaGraph.replays += 1
        for op, args, kwargs, result in self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def fake_cuda(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    for name in "Stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: graph)
    monkeypatch.setattr(FakeCudaGraph, "replays", 0)
    monkeypatch.setattr(dreamerv3_xp, "uses_gpu", lambda module: True)


def assert_graphs_change_nothing(monkeypatch, compare, **overrides):
    monkeypatch.setattr(dreamerv3_xp, "maybe_compile", lambda method, enabled: method)
    plain, graphed = (train(make_small_args(**RUN, **overrides, compile=graphs)) for graphs in (False, True))
    for part in "learner", "replay", "metrics":
        compare(load_checkpoint(graphed)[part], load_checkpoint(plain)[part])
    compare(read_scalars(graphed, "eval/episodic_return"), read_scalars(plain, "eval/episodic_return"))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MultiNormEnv-v0"])
def test_a_run_through_fake_cuda_graphs_equals_an_uncaptured_one(fake_cuda, monkeypatch, env_id):
    assert_graphs_change_nothing(monkeypatch, assert_identical, env_id=env_id)
    assert FakeCudaGraph.replays > 50


def test_a_result_is_unchanged_by_the_next_replay(fake_cuda):
    graph = CudaGraph()
    results = [graph.run(lambda x: 2 * x, (torch.full((1,), x),)) for x in range(6)]
    assert [y.item() for y in results] == [0, 2, 4, 6, 8, 10]
    assert FakeCudaGraph.replays == 4


@needs_cuda
def test_a_run_through_cuda_graphs_equals_an_uncaptured_one(monkeypatch):
    def compare(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)

    assert_graphs_change_nothing(monkeypatch, compare, cuda=True)


@needs_cuda
def test_compiled_parts_run_inside_the_cuda_graph_of_an_update():
    run_dir = train(
        make_small_args(**RUN | {"eval_episodes": 0}, env_id="ALE/Krull-v5", cuda=True, compile=True, precision="auto")
    )
    losses = [loss for _, loss in read_scalars(run_dir, "uniform/rec")]
    assert losses[-1] < losses[0]
