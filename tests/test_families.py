"""A few of the model families that `make families` checks."""

import pytest

from tools.families import LEAST_FUSED, TOLERANCE, check_family


@pytest.mark.parametrize(
    "name",
    ["mobilenet_v3_small", "swin", "vision_transformer", "bert", "llama", "t5", "lstm", "dlrm"],
)
def test_family_fuses_whole(name, backend):
    outcome = check_family(name)
    assert outcome.report.fused_fraction >= LEAST_FUSED, str(outcome.report)
    assert outcome.distance <= TOLERANCE
