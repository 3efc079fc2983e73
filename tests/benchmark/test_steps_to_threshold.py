import pytest

from benchmark import steps_to_threshold
from support import get_exit_status

RETURNS = ["0 9 0 0", "0 5 5 9", "0 0 4 6"]


@pytest.mark.parametrize(
    ("window", "expected"),
    [(1, "20 | 20; 20; 40"), (2, "40 | over 40; 30; 40"), (5, "over 40 | over 40; over 40; over 40")],
)
def test_the_first_step_whose_window_reaches_the_threshold_is_printed(window, expected, tmp_path, capsys):
    rows = [f"python alh_td3.py --env-id A --seed {seed},10 20 30 40,{returns}" for seed, returns in enumerate(RETURNS)]
    (tmp_path / "scores.csv").write_text("\n".join(["command,steps,returns", *rows]))
    steps_to_threshold.main(tmp_path, threshold=5, window=window)
    assert capsys.readouterr().out.endswith(f"| A | ALH-a | {expected} |\n")


def test_a_directory_without_scores_is_an_error(tmp_path, capsys):
    assert get_exit_status(steps_to_threshold.main, tmp_path, 5) == 2
    assert str(tmp_path) in capsys.readouterr().err
