"""agent.pt, best_agent.pt, --init-from and --eval-only."""

import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import alh_td3
import dreamerv3_xp
from alh_support import CounterEnv
from common_support import each_script, make_args
from support import assert_identical, load_checkpoint, read_scalars

FAST = {"compile": False, "cuda": False, "threads": 1}


def evaluate(script, capsys, **flags):
    capsys.readouterr()
    script.train(script.Args(eval_only=True, **{"eval_episodes": 1} | FAST | flags))
    return float(re.search(r"Evaluation: (\S+)", capsys.readouterr().out)[1])


@each_script
def test_an_agent_file_has_the_weights_alone_and_loads_without_an_environment(script, monkeypatch):
    run = script.train(make_args(script))
    checkpoint, saved = load_checkpoint(run), torch.load(run / "agent.pt", weights_only=True)
    assert "replay" not in saved
    assert not [key for key in saved["learner"] if "optimizer" in key]
    monkeypatch.delattr(script, "make_base_env")
    for path in run, run / "agent.pt", run / "checkpoint.pt":
        for key, value in script.load_agent(path).state_dict().items():
            assert_identical(value, checkpoint["learner"][f"agent.{key}"])


class ScriptedEnv(CounterEnv):
    """One-step episodes, whose reward the test sets."""

    reward = 0.0

    def step(self, action):
        return super().step(action)[0], self.reward, True, False, {}


@each_script
def test_the_best_agent_is_that_of_the_best_evaluation_across_resumes(script, monkeypatch):
    for step, reward in (20, -5.0), (30, -1.0), (40, -3.0):
        monkeypatch.setattr(ScriptedEnv, "reward", reward)
        run = script.train(make_args(script, total_timesteps=step), env_fn=ScriptedEnv)
        shutil.copy(run / "agent.pt", f"{step}.pt")
    best = torch.load(run / "best_agent.pt")
    assert (best["step"], best["eval_return"]) == (30, -1)
    assert_identical(best["learner"], torch.load("30.pt")["learner"])


@each_script
def test_a_failed_write_leaves_the_previous_file(script):
    def write(file):
        file.write(b"partial")
        raise OSError("disk full")

    Path("agent.pt").write_bytes(b"previous")
    with pytest.raises(OSError, match="disk full"):
        script.write_atomically(Path("agent.pt"), write)
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("agent.pt", b"previous")]


@each_script
def test_a_new_run_does_not_overwrite_an_agent_whose_checkpoint_was_deleted(script):
    run = script.train(make_args(script, total_timesteps=20))
    (run / "checkpoint.pt").unlink()
    with pytest.raises(script.UsageError, match="--init-from"):
        script.train(make_args(script))
    assert script.read_agent_file(run)["step"] == 20


@each_script
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.array([-np.inf, 0]), np.array([1.5, np.inf]), dtype=np.float64),
        spaces.Box(0, 9, (), np.uint16),
        spaces.Dict([("z", spaces.Discrete(3, start=-1)), ("a", spaces.MultiBinary([2, 2]))]),
        spaces.Tuple([spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]), spaces.MultiBinary(3)]),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
    ],
)
def test_a_space_survives_an_agent_file(script, space):
    torch.save(script.encode_space(space), "space.pt")
    decoded, sample = script.decode_space(*torch.load("space.pt", weights_only=True)), space.sample()
    assert decoded == space
    assert_identical(spaces.flatten(decoded, sample), spaces.flatten(space, sample))


@each_script
def test_fine_tuning_starts_from_the_weights_with_the_agents_flags_and_any_others(script):
    source = script.train(make_args(script, gamma=0.9, run_dir="source"))
    shutil.copy(source / "agent.pt", "shared.pt")
    flags = {
        "init_from": Path("shared.pt"),
        "env_id": "MultiNormEnvBiased-v0",
        "learning_rate": 1e-20,
        "run_dir": "new",
    }
    script.train(script.Args(**flags, **FAST, total_timesteps=20, eval_episodes=0))
    Path("shared.pt").unlink()
    new = load_checkpoint(script.train(script.Args(**flags, total_timesteps=24)))  # the same flags resume
    assert (new["step"], new["args"]["gamma"], new["args"]["env_id"]) == (24, 0.9, "MultiNormEnvBiased-v0")
    weights = {
        key: x for key, x in load_checkpoint(source)["learner"].items() if re.match(r"agent.actor|critic[s.]", key)
    }
    torch.testing.assert_close({key: new["learner"][key] for key in weights}, weights)


def test_a_fine_tuned_alh_collects_with_its_policy_during_warm_up():
    source = alh_td3.train(make_args(alh_td3, run_dir="source"))
    run = alh_td3.train(make_args(alh_td3, init_from=source, exploration_noise=0, total_timesteps=13))
    state, action = load_checkpoint(run)["replay"][0, :2]
    expected = alh_td3.load_agent(source).act(np.float64([state]) + load_checkpoint(run)["preprocessing"])
    assert 6 * action.item() == pytest.approx(expected.item(), abs=1e-5)


@each_script
def test_init_from_names_what_does_not_fit(script, tmp_path):
    script.train(make_args(script, total_timesteps=20, run_dir="source"))
    other_size = {"hidden_size": 8} if script is alh_td3 else {"size": "12m"}
    cases = (other_size, "require .*size"), ({"env_id": "Pendulum-v1"}, "observation_space"), ({"init_from": "x"}, "x")
    for change, cause in cases:
        with pytest.raises(script.UsageError, match=cause):
            script.train(make_args(script, **{"init_from": "source"} | change))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@each_script
def test_eval_only_takes_an_agent_file_another_seed_and_another_environment(script, capsys, tmp_path):
    run = script.train(make_args(script, total_timesteps=20, eval_env_id="MultiNormEnvBiased-v0"))
    before = {path: path.read_bytes() for path in run.iterdir()}
    ((_, logged),) = read_scalars(run, "eval/episodic_return")
    for source in {"run_dir": run}, {"init_from": run / "best_agent.pt"}:
        assert evaluate(script, capsys, **source) == round(logged, 1)
        assert evaluate(script, capsys, **source, seed=5) != round(logged, 1)
        pit = {"env_id": "Pit-v0", "env_kwargs": {"max_episode_steps": 1}}
        assert evaluate(script, capsys, **source, **pit) == pytest.approx(-0.5, abs=0.06)
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]
    with pytest.raises(script.UsageError, match="--seed is 1"):
        script.train(script.Args(run_dir=run, seed=5))


gym.register("Pit-v0", "multinorm_env:MultiNormEnv", kwargs={"starts": (120, 120)})  # where r = −0.54


def test_eval_only_accepts_no_adapt(capsys):
    run = alh_td3.train(make_args(alh_td3, env_id="Pendulum-v1", total_timesteps=20))
    assert evaluate(alh_td3, capsys, run_dir=run, adapt=False) != evaluate(alh_td3, capsys, run_dir=run)


def test_dreamers_evaluation_environment_must_have_the_same_spaces():
    with pytest.raises(dreamerv3_xp.UsageError, match="--eval-env-id"):
        dreamerv3_xp.train(make_args(dreamerv3_xp, eval_env_id="Pendulum-v1"))
