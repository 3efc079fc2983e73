from alh_td3 import Args, train
from support import read_scalars


def train_and_evaluate(**overrides):
    run = train(Args(hidden_size=64, batch_size=128, eval_every=0, cuda=False, **overrides))
    return read_scalars(run, "eval/episodic_return")[-1][1]


def test_the_toy_is_learned():
    """The optimum is 36. A policy that only climbs the nearest peak stays below 20."""
    assert (
        train_and_evaluate(env_id="MultiNormEnv-v0", learning_starts=5000, total_timesteps=20_000, eval_episodes=100)
        > 28
    )


def test_pendulum_is_learned():
    """Random actions earn about −1200."""
    assert (
        train_and_evaluate(env_id="Pendulum-v1", learning_starts=1000, total_timesteps=15_000, learning_rate=1e-3)
        > -300
    )


def test_episode_context_infers_a_hidden_direction():
    """The optimum is about 62. A policy that cannot infer the direction earns about 0."""
    env_id = "benchmark.hidden_tasks:PointDirection-v0"
    overrides = {"learning_starts": 3000, "total_timesteps": 12_000, "eval_episodes": 100, "compile": False}
    assert train_and_evaluate(env_id=env_id, context="episode", **overrides) > 15
