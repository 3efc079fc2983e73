"""ALH with a smaller weight on h, to test whether h slows the critic as noise in its input.

python -m benchmark.scaled_hypothesis [the flags of alh_td3.py]
"""

from torch import Tensor

import alh_td3
from benchmark.run_records import run_modified_alh

HYPOTHESIS_WEIGHT = 0.25


class Actor(alh_td3.Actor):
    def forward(self, state: Tensor, h: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(state, HYPOTHESIS_WEIGHT * h)


class QNetwork(alh_td3.QNetwork):
    def forward(self, state: Tensor, action: Tensor, h: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(state, action, HYPOTHESIS_WEIGHT * h)


if __name__ == "__main__":
    run_modified_alh("benchmark.scaled_hypothesis", Actor, QNetwork)
