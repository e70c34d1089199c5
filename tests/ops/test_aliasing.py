"""Writes through views, which every alias has to see."""

import pytest
import torch

import torch_glow

VIEWS = {
    "whole": lambda x: x,
    "row": lambda x: x[1],
    "box": lambda x: x[1:3, :, 2:5],
    "strided": lambda x: x[::2, 1:, 1::3],
    "permuted": lambda x: x.permute(2, 0, 1)[1:4],
    "flattened": lambda x: x.flatten(1)[:, 4:17].t(),
    "diagonal": lambda x: x.diagonal(1, 0, 2),
    "windows": lambda x: x.unfold(2, 2, 3),
    "one copy of an expansion": lambda x: x[:, :1].expand(4, 3, 6)[:, 2],
    "chunk": lambda x: x.chunk(2, 2)[1],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("of_input", [True, False])
def test_write_through_a_view(like_eager, name, of_input):
    def function(x):
        base = x if of_input else x * 2
        sibling, before = base.transpose(0, 2), base + 1
        view = VIEWS[name](base).mul_(3).sub_(1)
        return base, view, before, sibling + 1

    like_eager(function, torch.randn(4, 5, 6))


def test_interleaved_views_do_not_overlap(like_eager):
    def function(boxes):
        boxes[:, 2:] += boxes[:, :2]
        boxes[:, 0::2] = boxes[:, 1::2]
        return boxes

    like_eager(function, torch.randn(5, 4))


def test_a_copy_is_made_exactly_where_eager_makes_one(like_eager):
    def function(x):
        y = x + 1
        kept = y.reshape(-1), y.contiguous(), y.float(), torch.dropout(y, 0.5, False), y.t().t()
        copied = y.t().reshape(-1), y.t().contiguous(), y.double(), y.clone()
        y.zero_()
        return *kept, *copied

    results = like_eager(function, torch.rand(3, 4))
    assert [bool(result.any()) for result in results] == [False] * 5 + [True] * 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x[1:].add_(x[:-1])", "single memory location"),
        ("x[:1].expand(3, 4).add_(1)", "single memory location"),
        ("x[0].add_(x * 2)", "broadcast shape"),
        ("x.long().add_(x)", "can't be cast"),
        ("(x * 2).t().view(-1)", "not compatible"),
    ],
)
def test_what_eager_rejects_raises(backend, source, message):
    function = torch._C.CompilationUnit(f"def f(x):\n  return {source}\n").f
    with pytest.raises(RuntimeError, match=message):
        function(torch.randn(3, 4))


def test_an_overlap_that_eager_allows_is_left_to_it(backend):
    def function(x):
        return x[:, 1:].add_(x[:, :-1])

    fused = torch_glow.jit.script(function)
    assert torch.equal(fused(torch.ones(2, 4)), function(torch.ones(2, 4)))
    assert "reads memory that it also writes" in str(torch_glow.explain(fused, torch.ones(2, 4)))
