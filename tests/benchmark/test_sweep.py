import os
import re
import shlex
import shutil
import subprocess
from unittest import mock

import pytest
import torch
import tyro

import alh_td3
import dreamerv3_xp
from benchmark import report, sweep, toy_figure
from support import ROOT, run_script

SMALL_RUN = "--learning-starts 20 --batch-size 8 --hidden-size 8 --eval-episodes 1 --eval-every 20 --no-compile"
GIB = 2**30


def parse_sweep_args(flags):
    return tyro.cli(sweep.Args, args=shlex.split(flags))


def get_exit_code(flags):
    with pytest.raises(SystemExit) as error:
        sweep.main(parse_sweep_args(flags))
    return error.value.code


@pytest.fixture
def fake_ray(monkeypatch):
    """A machine with 2 cores and 8 GiB, on which every task succeeds without running."""
    ray = mock.Mock()
    ray.cluster_resources.return_value = {"CPU": 2.0, "memory": 8.0 * GIB}
    ray.task_options = ray.remote.return_value.return_value.options
    ray.task_options.return_value.remote.side_effect = lambda job: job.run_dir
    ray.wait.side_effect = lambda tasks: (tasks[:1], tasks[1:])
    monkeypatch.setattr(sweep, "start_ray", lambda address: ray)
    return ray


@pytest.mark.parametrize(
    ("suite", "run_count"), {"smoke": 10, "toy": 60, "mujoco": 240, "ablations": 320, "xp": 60, "xp-cpu": 20}.items()
)
def test_suite_has_valid_and_distinct_experiments(suite, run_count):
    jobs = sweep.build_jobs(parse_sweep_args(f"--suite {suite} --out out"))
    assert len({job.run_dir for job in jobs}) == run_count
    first_seed_jobs = [job for job in jobs if job.run_dir.name == "1"]
    configs = {repr(script.get_config(args)) for script, args in map(sweep.parse_job_args, first_seed_jobs)}
    assert len(configs) == len(first_seed_jobs)


def test_dry_run_prints_the_selected_commands_and_creates_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(dreamerv3_xp, "estimate_run_memory")
    flags = "--suite xp --out 'a b/' --tasks Krull --variants xp --seeds 7 --steps 1e4 --size 1m --dry-run"
    sweep.main(parse_sweep_args(flags))
    (line,) = capsys.readouterr().out.splitlines()
    _, script, *argv = shlex.split(line)
    args = dreamerv3_xp.parse_args(argv)
    assert script == dreamerv3_xp.__file__
    assert (args.env_id, args.seed, args.total_timesteps, args.size) == ("ALE/Krull-v5", 7, 10_000, "1m")
    assert str(args.run_dir) == str(tmp_path / "a b/Krull/xp/7")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks Hoper", "among HalfCheetah"),
        ("--steps 100", "--total-timesteps (100)"),
        ("--cores 3", "--cores is 3, but this machine has 2"),
        ("--gpus 0.5", "--gpus is 0.5, but this machine has 0"),
    ],
)
def test_invalid_argument_is_an_error_before_any_run(flags, cause, fake_ray, tmp_path, capsys):
    assert get_exit_code(f"--suite mujoco --out out --tasks Hopper --variants td3 --seeds 1 {flags}") == 2
    assert cause in capsys.readouterr().err
    assert not fake_ray.task_options.called
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("flags", "large_request"), [("", 8 * GIB), ("--address cluster", 9 * GIB)])
def test_ray_gets_the_memory_of_each_run(flags, large_request, fake_ray, monkeypatch):
    def estimate_run_memory(args):
        estimated_variants.append(args.variant)
        os.environ["SET_BY_ENVIRONMENT"] = "1"
        return {"td3": GIB, "alh-a": 9 * GIB}[args.variant]

    estimated_variants = []
    monkeypatch.setattr(alh_td3, "estimate_run_memory", estimate_run_memory)
    sweep.main(parse_sweep_args(f"--suite mujoco --out out --tasks Ant --variants td3 alh-a --seeds 1 2 {flags}"))
    assert [call.kwargs["memory"] for call in fake_ray.task_options.call_args_list] == [GIB, large_request] * 2
    assert estimated_variants == ["td3", "alh-a"]
    assert "SET_BY_ENVIRONMENT" not in os.environ


def test_damaged_checkpoint_is_not_finished(capsys):
    (job,) = sweep.build_jobs(
        parse_sweep_args(
            f"--suite toy --out out --tasks uniform --variants td3 --seeds 1 --steps 40 --flags='{SMALL_RUN}'"
        )
    )
    sweep.run_job(job)
    assert sweep.is_finished(job)

    path = job.run_dir / "checkpoint.pt"
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["replay"].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert torch.load(path)["step"] == 40  # only the checksum shows the damage
    assert not sweep.is_finished(job)
    assert str(path) in capsys.readouterr().err


def test_saved_run_is_compared_with_defaults_for_missing_arguments(monkeypatch):
    def build_job(flags):
        selection = "--suite xp --out out --tasks Krull --variants xp --seeds 1 --steps 8000"
        return sweep.build_jobs(parse_sweep_args(f"{selection} --flags='{flags}'"))[0]

    job = build_job("")
    config = dreamerv3_xp.get_config(dreamerv3_xp.apply_suite_defaults(dreamerv3_xp.parse_args(job.argv)))
    config["decay_steps"] = 1000  # extended from 4,000 steps
    del config["horizon"]
    job.run_dir.mkdir(parents=True)
    (job.run_dir / "checkpoint.pt").touch()
    monkeypatch.setattr(dreamerv3_xp, "read_checkpoint", lambda run_dir: {"args": config, "step": 8000})
    assert sweep.is_finished(job)
    with pytest.raises(ValueError, match="has --horizon 15, but the sweep has 5"):
        sweep.is_finished(build_job("--horizon 5"))
    with pytest.raises(ValueError, match="has --decay-steps 1000, but the sweep has 7"):
        sweep.is_finished(build_job("--decay-steps 7"))


def test_sweep_isolates_a_failed_run_then_resumes_and_reports(tmp_path, capsys):
    flags = f"--suite toy --out out --variants td3 alh-a --seeds 1 --flags='{SMALL_RUN}'"
    output_directory = tmp_path / "out"
    sweep.run_job(sweep.build_jobs(parse_sweep_args(f"{flags} --steps 40"))[0])  # as after an interrupted sweep
    (event_file,) = (output_directory / "uniform/td3/1").glob("events.*")
    (output_directory / "biased").mkdir()
    (output_directory / "biased/td3").write_text("a file where a directory is expected")

    flags += " --steps 60"
    result = run_script("benchmark/sweep.py", flags, tmp_path)
    assert result.returncode == 1
    assert "3 of 4 runs are finished" in result.stdout
    assert result.stderr.strip().endswith(f"Failed: {output_directory}/biased/td3/1")
    assert alh_td3.read_checkpoint(output_directory / "uniform/td3/1")["step"] == 60
    assert event_file.exists()

    (output_directory / "biased/td3").unlink()
    (unfinished_job,) = (job for job in sweep.build_jobs(parse_sweep_args(flags)) if not sweep.is_finished(job))
    sweep.run_job(unfinished_job)
    sweep.main(parse_sweep_args(flags))
    assert "4 of 4 runs are finished, 4 of them earlier" in capsys.readouterr().out
    assert get_exit_code(flags.replace("batch-size 8", "batch-size 9")) == 2
    assert "has --batch-size 8" in capsys.readouterr().err

    toy_figure.main(output_directory)
    assert (output_directory / "toy.png").read_bytes().startswith(b"\x89PNG")
    report.main(output_directory)
    expected = (output_directory / "report.md").read_text()
    assert "| MultiNormEnvBiased-v0 | TD3 | 1 | 60 |" in expected
    shutil.rmtree(output_directory / "biased")
    report.main(output_directory)
    assert (output_directory / "report.md").read_text() == expected


def test_dry_run_lines_of_an_own_sweep_run_as_a_slurm_array(tmp_path, capsys):
    flag_sets = """alh= "td3=--variant td3 --env-kwargs 'g = 3'" """
    flags = f"--script alh_td3 --env-ids Pendulum-v1 --flag-sets {flag_sets} --seeds 4 --steps 40 --flags='{SMALL_RUN}'"
    sweep.main(parse_sweep_args(f"{flags} --out '$(touch x) y' --dry-run"))
    (tmp_path / "jobs.txt").write_text(capsys.readouterr().out)
    (wrap,) = re.findall(r"--wrap '(.*)'", (ROOT / "docs" / "reproducing.md").read_text())
    subprocess.run(["sh", "-c", wrap], check=True, env=os.environ | {"SLURM_ARRAY_TASK_ID": "2"})
    (path,) = tmp_path.rglob("checkpoint.pt")
    assert path == tmp_path / "$(touch x) y/Pendulum-v1/td3/4/checkpoint.pt"
    config = alh_td3.read_checkpoint(path)["args"]
    assert (config["variant"], config["env_kwargs"], config["seed"]) == ("td3", ("g=3",), 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-ids A", "either --suite"),
        ("--script alh_td3", "either --suite"),
        ("--script alh_td3 --env-ids a:B a/B", "share a directory"),
        ("--script alh_td3 --env-ids A --flag-sets ../a=", "NAME=FLAGS"),
        ("--script alh_td3 --env-ids A --flag-sets a= 'a=--tau 1'", "share a directory"),
    ],
)
def test_invalid_own_sweep_is_an_error(flags, cause, capsys):
    assert get_exit_code(f"--out out {flags}") == 2
    assert cause in capsys.readouterr().err
