"""What each rank of the distributed test runs, under torchrun, and what eager runs alone."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import torch_glow

STEPS, BATCH = 10, 16


class Model(nn.Module):
    """Its gradients fill several of DistributedDataParallel's buckets."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 600), nn.LayerNorm(600))
        self.layers = nn.ModuleList(nn.Linear(600, 600) for _ in range(2))
        self.head = nn.Linear(600, 5)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = x + F.gelu(layer(x))
        return self.head(x)


def train(model, compile_function, rows):
    """The losses on these rows of each batch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    scores_of, step = compile_function(model), compile_function(optimizer.step)
    losses = []
    for ids in torch.randint(20, (STEPS, BATCH), generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(scores_of(ids[rows]), ids[rows] % 5))
        losses[-1].backward()
        step()
    return torch.stack(losses).detach()


def main():
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), Model()
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    rows = slice(rank, None, dist.get_world_size())
    losses = train(parallel, partial(torch.compile, backend="glow"), rows)
    results = {"losses": losses, "weights": model.state_dict(), "counters": torch_glow.stats()}
    torch.save(results, Path(sys.argv[1], f"{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
