"""Chooses the codes of a weight: with error feedback, and small enough for the fastest kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Without VNNI, x86 adds up eight products in 16 bits where that cannot overflow. Of each run of 16
# channels, the even pairs are one such set and the odd pairs the other. A set's positive codes may
# add up to this much, and so may its negative ones.
_RUN, _SET_BUDGET = 16, 128
_LARGEST_CODE = 127
# Errors are fed back within blocks of about so many columns, which bounds time and memory.
_BLOCK_COLUMNS = 768
_DAMPING = 0.03
_LAZY_COLUMNS = 32  # The errors of so many columns reach the rest of the block in one product.


def _block_channels(channels: int, taps: int) -> int:
    most = max(_BLOCK_COLUMNS // taps // _RUN, 1) * _RUN
    if channels <= most:
        return channels
    blocks = -(-channels // most)
    return -(-channels // (blocks * _RUN)) * _RUN


def _padded(x: Tensor, multiple: int) -> Tensor:
    missing = -x.shape[2] % multiple
    return F.pad(x, (0, 0, 0, missing)) if missing else x


def in_blocks(x: Tensor) -> Tensor:
    """[groups, rows, channels, taps] as [blocks, rows, columns]."""
    width = _block_channels(*x.shape[2:])
    return (
        torch.unflatten(_padded(x, width), 2, (-1, width)).flatten(3).transpose(1, 2).flatten(0, 1)
    )


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    groups, rows, channels, taps = shape
    whole = torch.unflatten(blocks, 0, (groups, -1)).transpose(1, 2).reshape(groups, rows, -1, taps)
    return whole[:, :, :channels]


def _set_sums(filters: Tensor) -> Tensor:
    """For each filter, the most that the weights of one sign add up to in one set."""
    sets = torch.unflatten(_padded(filters, _RUN), 2, (-1, _RUN // 4, 2, 2))
    magnitude, total = sets.abs().sum((3, 5)), sets.sum((3, 5))
    return (magnitude + total.abs()).flatten(2).amax(2) / 2


def _largest_code(filters: Tensor, fast: bool) -> int:
    """ONNX Runtime adds neighbours in 16 bits too, and after an odd channel pairs any two."""
    channels, taps = filters.shape[2:]
    return _SET_BUDGET // 2 if fast and channels % 2 and taps > 1 else _LARGEST_CODE


def scales_of(filters: Tensor, fast: bool, least: Tensor | float = 0) -> Tensor:
    """[groups, outputs]"""
    scales = (filters.abs().flatten(2).amax(2) / _largest_code(filters, fast)).clamp(min=least)
    if fast:
        scales = scales.maximum(_set_sums(filters) / _LARGEST_CODE)
    return scales.where(scales >= torch.finfo(torch.float32).tiny, 1)


def _feedback(covariance: Tensor, rows: int) -> Tensor:
    """[blocks, k, j] is the share of column j's error that a later column k makes up for."""
    columns = covariance.shape[1]
    damped = covariance.flip(1, 2)
    variances = damped.diagonal(dim1=1, dim2=2)
    # The fewer the rows, the less their correlations are believed.
    variances *= 1 + 0.25 * columns / rows
    # A channel that was quiet may not stay so, and must not be handed large errors.
    variances += _DAMPING * variances.mean(1, keepdim=True)
    factor, failed = torch.linalg.cholesky_ex(damped)
    shares: Tensor = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT
    return shares.where((failed == 0)[:, None, None], 0).nan_to_num(0, 0, 0).contiguous()


def round_filters(steps: Tensor, covariance: Tensor, rows: int, fast: bool) -> Tensor:
    """The codes for filters that are given in steps of their scales. Zeros stay zeros.

    Each column is rounded in turn, and the later ones make up for its error as far as their inputs
    go with its own. `covariance` is that of the inputs, `in_blocks`, as seen in so many `rows`.
    """
    taps, largest = steps.shape[3], _largest_code(steps, fast)
    wanted = in_blocks(steps).mT.contiguous()
    shares = _feedback(covariance, rows)
    blocks, columns, outputs = wanted.shape
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    kept = (wanted != 0).float() if (steps == 0).any() else None
    # What each set has left, below and above.
    left = torch.empty(taps, 2, 2, blocks, 1, outputs)
    for start in range(0, columns, _LAZY_COLUMNS):
        end = min(start + _LAZY_COLUMNS, columns)
        aims = wanted[:, start:end].baddbmm(shares[:, start:end, :start], errors[:, :start])
        for column in range(start, end):
            here = slice(column, column + 1)
            aim = aims[:, column - start, None].baddbmm(
                shares[:, here, start:column], errors[:, start:column]
            )
            code = aim.round_().clamp_(-largest, largest)
            if kept is not None:
                code *= kept[:, here]
            if fast:
                if column % (_RUN * taps) == 0:
                    left[:, :, 0], left[:, :, 1] = -_SET_BUDGET, _SET_BUDGET
                below, above = left[column % taps, column // taps // 2 % 2]
                code.clamp_(below, above)
                below -= code.clamp(max=0)
                above -= code.clamp(min=0)
            codes[:, here] = code
            torch.sub(wanted[:, here], code, out=errors[:, here])
    return _from_blocks(codes.mT, steps.shape)
