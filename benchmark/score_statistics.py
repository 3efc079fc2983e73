"""Learning curves, and their statistics over seeds and tasks."""

import collections
import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats

MIN_SEEDS_FOR_INTERVAL = 5  # with fewer, the confidence interval would fill the plot


class Curve(NamedTuple):
    """The seeds of one agent on one task, at the steps where all of them were evaluated."""

    steps: np.ndarray
    returns: np.ndarray  # (seeds, steps)
    action_repeat: int = 1  # frames per step

    def truncate(self, last_step: int, seed_count: int) -> Self:
        mask = self.steps <= last_step
        return self._replace(steps=self.steps[mask], returns=self.returns[:seed_count, mask])

    def compute_final_scores(self) -> np.ndarray:
        """Return each seed's mean over the last tenth of the steps."""
        return self.returns[:, self.steps > 0.9 * self.steps[-1]].mean(axis=1)


type Results = dict[str, dict[str, Curve]]  # by task, then by agent


def compute_margin_of_error(std: Any, seed_count: Any) -> Any:
    """Return the half-width of the mean's 95% confidence interval, by Student's t."""
    return stats.t.ppf(0.975, seed_count - 1) * std / np.sqrt(seed_count)


def compute_confidence_band(returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean's 95% confidence interval, or the range of fewer than MIN_SEEDS_FOR_INTERVAL seeds."""
    if len(returns) < MIN_SEEDS_FOR_INTERVAL:
        return returns.min(axis=0), returns.max(axis=0)
    mean = returns.mean(axis=0)
    margin = compute_margin_of_error(returns.std(axis=0, ddof=1), len(returns))
    return mean - margin, mean + margin


def normalize_scores(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `low` to 0 and `high` to 100. If they are equal, both map to 0."""
    return 100 * (values - low) / (high - low or 1)


def compute_min_max_average(results: Results) -> dict[str, float]:
    """The ALH paper's score: per task, each agent's best mean, normalized between the worst and the best agent."""
    scores = collections.defaultdict(list)
    for curves in results.values():
        best_means = np.array([curve.returns.mean(axis=0).max() for curve in curves.values()])
        for agent, score in zip(curves, normalize_scores(best_means, best_means.min(), best_means.max()), strict=True):
            scores[agent].append(score)
    return {agent: float(np.mean(values)) for agent, values in scores.items()}


def compute_interquartile_mean(task_scores: list[np.ndarray]) -> tuple[float, float, float]:
    """Return the mean of the middle half of all runs, and its 95% interval from a bootstrap stratified by task."""

    def compute_statistic(*samples: np.ndarray, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis=axis), 0.25, axis=axis)

    if len(task_scores[0]) < 2:
        return compute_statistic(*task_scores), math.nan, math.nan
    bootstrap = stats.bootstrap(task_scores, compute_statistic, method="percentile", rng=0)
    return compute_statistic(*task_scores), *bootstrap.confidence_interval


def align_results(results: Results, agents: list[str]) -> Results:
    """Return the tasks that all `agents` have run, truncated to the steps and the seed count that all have."""
    shared: Results = {}
    last_steps = {}
    for task, curves in results.items():
        if set(agents) <= set(curves):
            last_steps[task] = min(curves[agent].steps[-1] for agent in agents)
            if all(curves[agent].steps[0] <= last_steps[task] for agent in agents):
                shared[task] = {agent: curves[agent] for agent in agents}
    seed_count = min((len(curve.returns) for curves in shared.values() for curve in curves.values()), default=0)
    return {
        task: {agent: curve.truncate(last_steps[task], seed_count) for agent, curve in curves.items()}
        for task, curves in shared.items()
    }
