"""What decides a GPU's time, counted without one: operator calls per update, and transfers per environment step.

python -m benchmark.call_counts

An operator call is a generated kernel, or an ATen operator that is neither a view nor an allocation. It stands for one
kernel launch, although the compiler fuses differently for a GPU. Transfers are counted with `meta` as the device.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode

import alh_td3 as alh
import dreamerv3_xp as xp
from benchmark import costs

NON_COMPUTING_OPERATORS = ("empty", "new_empty", "resize_", "resolve_", "_unsafe_view", "result_type")


def is_operator_call(name: str) -> bool:
    namespace, _, operator = name.partition("::")
    if namespace != "aten":
        return "cpp_fused" in name
    packet = getattr(torch.ops.aten, operator)
    is_view = any(getattr(packet, overload).is_view for overload in packet.overloads())
    return not is_view and not operator.startswith(NON_COMPUTING_OPERATORS)


def count_operator_calls(function: Callable[[], Any]) -> int:
    """An operator that is implemented by others counts once."""

    def count_calls(event: Any) -> int:
        return 1 if is_operator_call(event.name) else sum(map(count_calls, event.cpu_children))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function()
    return sum(count_calls(event) for event in profiler.events() or () if event.cpu_parent is None)


class TransferCounter(TorchDispatchMode):
    """Counts the copies between devices. A meta tensor has no data, so it arrives on the host as zeros."""

    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.copy_.default:
            self.count += args[0].device != args[1].device
        elif operator is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.count += 1
            if args[0].is_meta:
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        return operator(*args, **kwargs)


def count_transfers() -> dict[str, int]:
    """The transfers of one step of acting and storing, in the middle of an episode."""
    _, (learner, replay, env) = costs.make_filled_alh_run("Pendulum-v1", 1000, learning_starts=0, compile=False)
    replay.storage = replay.storage.to("meta")
    agent = learner.agent.to("meta")
    with TransferCounter() as alh_counter, mock.patch("torch.autocast"):  # autocast rejects the meta device
        alh.collect_transition(learner.args, agent, env, replay, agent.get_initial_state(1))
    _, (learner, replay, _, envs) = costs.make_filled_dreamer_run("MultiNormEnv-v0", 1000, size="1m")
    envs[0].reset()
    envs[0].step(envs[0].spaces.zero_action)
    agent = learner.agent.to("meta")
    with TransferCounter() as dreamer_counter:
        xp.select_and_store_actions(agent, envs, replay, agent.get_initial_state(1))
    return {"ALH": alh_counter.count, "Dreamer": dreamer_counter.count}


def main() -> None:
    for name, count in count_transfers().items():
        print(f"{name}: {count} transfers per step")
    torch._inductor.config.cpp.enable_kernel_profile = True
    for name, overrides in ("DreamerV3", {"replay": "uniform", "intrinsic": "none"}), ("XP", {}):
        update, _ = costs.make_filled_dreamer_run("Pendulum-v1", 1000, size="1m", **overrides)
        update()  # compiles
        print(f"{name}: {count_operator_calls(update)} operator calls per update")


if __name__ == "__main__":
    main()
