"""ALH with random unit vectors in place of M's outputs, to test whether a gain comes from the hypothesis or from noise.

python -m benchmark.random_control [the flags of alh_td3.py]
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import alh_td3
from benchmark.run_records import run_modified_alh


class Hypothesis(alh_td3.Hypothesis):
    def encode(self, x: Tensor) -> Tensor:
        embedding = super().encode(x)  # kept in the graph, as M's optimizer expects a gradient for each weight
        return 0 * embedding + F.normalize(torch.randn_like(embedding), dim=-1)


if __name__ == "__main__":
    run_modified_alh("benchmark.random_control", Hypothesis)
