import warnings

import pytest
import torch

import torch_glow

pytest.register_assert_rewrite("codes")


@pytest.fixture(autouse=True)
def fusion(fresh_state):
    if not hasattr(torch, "quint8"):
        pytest.skip("this PyTorch has no quantized tensors")
    torch_glow.enableFusionPass()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(deprecated|reduce_range)")
        yield


@pytest.fixture(params=["x86", "fbgemm", "onednn", "qnnpack"])
def engine(request):
    """Selects each of PyTorch's quantized engines in turn."""
    if request.param not in torch.backends.quantized.supported_engines:
        pytest.skip(f"this PyTorch has no {request.param} engine")
    earlier = torch.backends.quantized.engine
    torch.backends.quantized.engine = request.param
    yield request.param
    torch.backends.quantized.engine = earlier
