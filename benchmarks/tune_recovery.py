"""How much of the hand-tuned portable kernels' speed `anyattn tune` finds when it starts from an untimed table.

    python benchmarks/tune_recovery.py [arguments of anyattn tune, such as --only tiles --minutes 3]

It needs a Hopper GPU. The profile goes to a temporary folder.
"""

import os
import statistics
import sys
import tempfile
from unittest import mock

import torch

from anyattn.cli import tune
from anyattn.cli.bench.timing import device_ms
from anyattn.cli.bench.workloads import HEADLINE
from anyattn.cli.tune.trial import Trial, using
from anyattn.core import profile
from anyattn.dispatch import policy
from anyattn.kernels.portable import tables


def timings(device: torch.device, measured: profile.Profile) -> list[float]:
    with using(device, measured, "triton"):
        return [Trial(workload, device).time(device_ms) for workload in HEADLINE]


def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    by_hand = timings(device, profile.Profile())
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ANYATTN_PROFILE=folder, ANYATTN_BACKENDS="-hopper"),
        mock.patch.dict(tables.TARGETS, sm90=("blackwell", tables.TARGETS["sm90"][1])),
        mock.patch.dict(policy.POLICIES, clear=True),
    ):
        policy.policy_for.cache_clear()
        tune.main(sys.argv[1:])
        tuned = timings(device, profile.find(device).profile or profile.Profile())
    print(f"\n{'Forward and backward, ms':<26}{'by hand':>9}{'tuned':>9}")
    for workload, hand, found in zip(HEADLINE, by_hand, tuned):
        print(f"{workload.name:<26}{hand:9.3f}{found:9.3f}{hand / found:7.0%}")
    print(f"Recovered: {statistics.geometric_mean(hand / found for hand, found in zip(by_hand, tuned)):.0%}")


if __name__ == "__main__":
    main()
