from pathlib import Path

import alh_td3
from alh_support import make_small_args
from benchmark import two_peaks_figure


def test_the_figure_shows_three_agents_and_no_control(monkeypatch):
    monkeypatch.setattr(two_peaks_figure, "EPISODE_COUNT", 2)
    runs = {"td3": {"variant": "td3"}, "episode": {"context": "episode"}}
    runs["oracle"] = {"variant": "td3", "env_id": "benchmark.hidden_tasks:TwoPeaksOracle-v0"}
    runs["control"] = {"context": "episode", "adapt": False}
    for name, flags in runs.items():
        common = {"env_id": "benchmark.hidden_tasks:TwoPeaks-v0", "total_timesteps": 102, "eval_episodes": 0}
        alh_td3.train(make_small_args(**common | flags, run_dir=name))
    found = two_peaks_figure.find_runs(Path()).values()
    assert [[path.parent.name for path in paths] for paths in found] == [["td3"], ["episode"], ["oracle"]]
    two_peaks_figure.main(Path())
    assert Path("two_peaks.png").read_bytes().startswith(b"\x89PNG")
