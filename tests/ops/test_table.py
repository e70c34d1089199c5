import re

import pytest

from tools.opcheck.calls import check, in_place_name
from tools.opcheck.listing import PAGE, current_page, names_by_family, names_with_rules
from tools.opcheck.samples import DTYPES
from tools.opcheck.table import CASES, call_of

# Eager also takes integers for these, and they are left to it.
FLOATS_ONLY = "conv|upsample_bi|rnn_|embedding_dense_backward"


@pytest.mark.parametrize("case", CASES, ids=[name for name, _, _ in CASES])
def test_operator(case, backend):
    """It is compiled in every dtype that eager takes, and so is its in-place form."""
    floats_only = re.search(FLOATS_ONLY, case[0])
    dtypes = [dtype for dtype in DTYPES.values() if dtype.is_floating_point or not floats_only]
    calls = [call_of(case, dtype) for dtype in dtypes]
    calls += filter(None, [call.in_place() for call in calls])
    outcomes = [(call, check(call)) for call in calls]
    faults = [f"{call}: {o}" for call, o in outcomes if o.verdict in ("declined", "wrong")]
    assert not faults, "\n".join(faults)
    assert any(outcome.verdict == "compiled" for _, outcome in outcomes)


def test_every_rule_has_a_row():
    tested = set().union(*names_by_family().values())
    assert names_with_rules() - tested - set(map(in_place_name, tested)) == set()


def test_the_documented_table_is_current():
    assert PAGE.read_text() == current_page(), "run python -m tools.opcheck.listing"
