"""Convolutions of volumes: the memory format of the result, and padding that is stored."""

import pytest
import torch
import torch.nn.functional as F

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
CALLS = {
    "padded": lambda x, w: F.conv3d(x, w, padding=1),
    "same": lambda x, w: F.conv3d(x, w, padding="same"),
    "dilated": lambda x, w: F.conv3d(x, w, padding=2, dilation=2),
    "grouped": lambda x, w: F.conv3d(x, w[:, :2], padding=1, groups=2),
    "transposed": lambda x, w: F.conv_transpose3d(x, w, stride=2, output_padding=1),
    "overpadded": lambda x, w: F.conv_transpose3d(x, w, dilation=2, output_padding=1),
}


def whole_numbers(shape, dtype):
    x = torch.randint(-1, 2, shape).to(dtype)
    return x.contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_channels_last_volumes_have_eagers_strides(like_eager, name, dtype):
    # Eager judges the size of a single volume without its last axis.
    for shape in [(1, 4, 2, 3, 4), (2, 4, 2, 3, 4), (1, 4, 2, 3, 900), (1, 4, 72, 72, 2)]:
        like_eager(CALLS[name], whole_numbers(shape, dtype), whole_numbers((4, 4, 2, 2, 3), dtype))


@pytest.mark.parametrize("channels", [7, 8, 19, 31, 32])
def test_padding_of_bfloat16_with_few_channels(like_eager, channels):
    x = whole_numbers((2, channels, 3, 5, 13), torch.bfloat16)
    like_eager(CALLS["padded"], x, whole_numbers((17, channels, 2, 2, 3), torch.bfloat16))
