import torch
from torch.utils.tensorboard import SummaryWriter

from benchmark import mean_losses
from support import get_exit_status


def write_run(run_dir, losses_by_tag, script="dreamerv3_xp", **config):
    with SummaryWriter(run_dir) as writer:
        for tag, losses in losses_by_tag.items():
            for index, loss in enumerate(losses, 1):
                writer.add_scalar(tag, loss, 10 * index)
    torch.save({"format": (script, 1), "args": {"env_id": "A", "seed": 1} | config}, run_dir / "checkpoint.pt")


def test_each_run_has_a_row_with_its_second_half_means(tmp_path, capsys):
    write_run(tmp_path / "a", {"losses/dyn": [90, 90, 1, 2], "uniform/rew": [90, 90, 3, 5]})
    write_run(tmp_path / "b", {"losses/dyn": [90, 2, 4]}, replay="uniform", intrinsic="none", seed=2)
    write_run(tmp_path / "c", {}, env_id="B")
    mean_losses.main(tmp_path)
    assert capsys.readouterr().out.splitlines() == [
        "task,agent,seed,step,losses/dyn,losses/rec,losses/rew,losses/value,uniform/dyn,uniform/rec,uniform/rew",
        "A,XP,1,40,1.5,,,,,,4",
        "A,DreamerV3,2,30,3,,,,,,",
        "B,XP,1,0,,,,,,,",
    ]


def test_a_directory_without_dreamer_runs_is_an_error(tmp_path, capsys):
    write_run(tmp_path / "a", {}, "alh_td3")
    assert get_exit_status(mean_losses.main, tmp_path) == 2
    assert f"{tmp_path} contains no run directory of dreamerv3_xp.py" in capsys.readouterr().err
