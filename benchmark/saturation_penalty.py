"""ALH or TD3 with a penalty on the actor's pre-activations, to test whether a saturated tanh delays learning.

python -m benchmark.saturation_penalty [the flags of alh_td3.py]
"""

from torch import Tensor

import alh_td3
from benchmark.run_records import run_modified_alh

PENALTY_WEIGHT = 0.01


class Learner(alh_td3.Learner):
    def update_actor(self, batch: alh_td3.Batch, h: Tensor) -> dict[str, Tensor]:
        """Maximize Q1(s, tanh(u), h) − 0.01 · u², where u is the output of the actor's last layer."""
        with self.autocast():
            preactivation = alh_td3.MLP.forward(self.agent.actor, batch.state, h)
            actor_loss = -self.critics[0](batch.state, preactivation.tanh(), h).mean()
        self.actor_optimizer.minimize(actor_loss + PENALTY_WEIGHT * preactivation.square().mean())
        return {"losses/actor_loss": actor_loss}


if __name__ == "__main__":
    run_modified_alh("benchmark.saturation_penalty", Learner)
