"""Compiles ResNet-18, and compares it with eager PyTorch. The weights are random: no download."""

import statistics
import time

import torch
import torchvision

import torch_glow


def milliseconds(model, x):
    times = []
    for _ in range(30):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval()
    fast = torch_glow.lower(model, (torch.randn(1, 3, 224, 224),))

    x = torch.randn(1, 3, 224, 224)
    print(torch_glow.explain(fast, x))
    expected = model(x)
    print(f"\ndistance from eager  {(fast(x) - expected).norm() / expected.norm():.1e}")
    before, after = milliseconds(model, x), milliseconds(fast, x)
    print(f"eager                {before:.1f} ms on {torch.get_num_threads()} threads")
    print(f"torch_glow           {after:.1f} ms, {before / after:.1f} times as fast")


if __name__ == "__main__":
    main()
