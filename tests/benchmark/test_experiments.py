import pytest

from benchmark.experiments import group_runs
from benchmark.run_records import format_command, parse_command
from benchmark.score_archive import parse_run


def make_run(flags, returns="1 2", steps="10 20", script="alh_td3"):
    return parse_run(f"python {script}.py --env-id A {flags}", steps, returns)


def get_returns(runs):
    return {agent: curve.returns.tolist() for agent, curve in group_runs(runs)["A"].items()}


def count_dreamer_seeds(*flags):
    runs = [make_run(f"--seed {seed} {run_flags}", script="dreamerv3_xp") for seed, run_flags in enumerate(flags)]
    return {agent: len(returns) for agent, returns in get_returns(runs).items()}


def test_only_runs_of_one_experiment_are_pooled():
    runs = [
        make_run("--seed 1 --tau 0.1", "1 2"),
        make_run("--seed 2 --tau 0.1 --threads 2 --total-timesteps 30", "3 4 5", steps="10 20 30"),
        make_run("--seed 3 --tau 0.1 --gamma 0.5", "9 9"),
        make_run("--seed 1 --tau 0.1 --no-adapt", "7 7"),
    ]
    assert get_returns(runs) == {"ALH-a": [[1, 2], [3, 4]], "ALH-a, gamma 0.5": [[9, 9]], "ALH-a, no-adapt": [[7, 7]]}


def test_spelling_of_a_flag_does_not_split_an_agent():
    runs = [make_run("--seed 1 --tau 0.1", "1 2"), make_run("--tau=1e-1 --gamma 0.99 --seed=2", "3 4")]
    assert get_returns(runs) == {"ALH-a": [[1, 2], [3, 4]]}


def test_argument_without_effect_does_not_split_an_agent():
    plain = "--replay uniform --intrinsic none"
    flags = [f"{plain} --decay-steps 5", f"{plain} --decay-steps 9 --value-priority 0.4", "--decay-steps 5"]
    assert count_dreamer_seeds(*flags) == {"DreamerV3": 2, "XP": 1}


@pytest.mark.parametrize(
    ("timesteps_and_decay_steps", "expected"),
    [
        ([(4000, 1000), (8000, 2000)], {"XP": 2}),
        ([(4000, 1000), (8000, 2000), (12000, 1000)], {"XP": 3}),
        ([(4000, 1000), (8000, 2000), (8000, 7)], {"XP, decay-steps 1000 or 2000": 2, "XP, decay-steps 7": 1}),
        ([(4000, 1000), (4000, 2000), (8000, 2000)], {"XP, decay-steps 1000": 1, "XP, decay-steps 2000": 2}),
    ],
    ids=["defaults", "extended run", "explicit value", "explicit value equal to another run's default"],
)
def test_only_an_explicit_decay_steps_splits_an_agent(timesteps_and_decay_steps, expected):
    flags = [f"--total-timesteps {total} --decay-steps {decay}" for total, decay in timesteps_and_decay_steps]
    assert count_dreamer_seeds(*flags) == expected


def test_repeated_seed_counts_once_with_its_longest_and_then_latest_run(capsys):
    runs = [make_run("--seed 1", "1 2"), make_run("--seed 1", "3 4"), make_run("--seed 1", "9", steps="10")]
    assert get_returns(runs) == {"ALH-a": [[3, 4]]}
    assert "3 runs of seed 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "flags", "name", "expected"),
    [
        ("alh_td3", "--exp-name 'a --variant td3'", "exp_name", "a --variant td3"),
        ("alh_td3", "--exp-name=--no-adapt", "exp_name", "--no-adapt"),
        ("dreamerv3_xp", "--image-keys 'left eye' depth", "image_keys", ("left eye", "depth")),
    ],
)
def test_command_round_trips(script, flags, name, expected):
    run = make_run(flags, script=script)
    assert run.config[name] == expected
    assert parse_command(format_command(run)) == (script, run.config)
