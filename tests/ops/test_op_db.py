"""A seeded slice of PyTorch's operator tests. `make opcheck` runs them all."""

import random
from itertools import islice

import pytest
import torch

from tools.opcheck.calls import check
from tools.opcheck.samples import (
    DTYPES,
    entries,
    error_calls,
    gradient_calls,
    sample_calls,
    variants,
)


@pytest.fixture(scope="module")
def chosen():
    """From each entry: a float32 sample, its gradient, a variant of one, and every error input."""
    torch.manual_seed(0)
    rng = random.Random(0)
    single, others, errors, gradients = [], [], [], []

    def one(samples):
        early = list(islice(samples, 30))
        return rng.sample(early, min(len(early), 1))

    for entry in entries():
        single += sample_calls(entry, torch.float32, choose=one)
        if calls := sample_calls(entry, rng.choice([*DTYPES.values()]), choose=one):
            others.append(rng.choice(variants(rng.choice(calls), rng)))
        errors += error_calls(entry)
        gradients += gradient_calls(entry, torch.float32, choose=one)
    return single, others, errors, gradients


def verdicts_of(calls):
    outcomes = [(call, check(call)) for call in calls]
    wrong = [f"{call}: {o.reason}" for call, o in outcomes if o.verdict == "wrong"]
    assert not wrong, "\n".join(wrong)
    return [outcome.verdict for _, outcome in outcomes]


def test_samples_are_compiled_and_agree_with_eager(chosen, backend):
    for calls in chosen[:2]:
        verdicts = verdicts_of(calls)
        assert (
            verdicts.count("compiled") >= 0.95 * (len(verdicts) - verdicts.count("rejected")) > 200
        )


def test_gradients_are_compiled_and_agree_with_eager(chosen, backend):
    verdicts = verdicts_of(chosen[3])
    assert verdicts.count("compiled") >= 0.9 * len(verdicts) > 30


def test_error_inputs_raise(chosen, backend):
    assert verdicts_of(chosen[2]).count("rejected") > 200
