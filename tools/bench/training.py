"""Times a training step (forward, loss, backward, optimizer) beside eager PyTorch and Inductor.

The peers get what is fastest for them: images with their channels last, and PyTorch's fused
optimizers. `inductor_step` compiles the optimizer instead, as `compile` does with our backend.
The first losses are checked against eager's. The method is that of `python -m tools.bench`.
"""

import argparse
import itertools
import pickle
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tools.bench import engines, workloads
from tools.bench.case import CACHE, Case, Reference, as_arrays
from tools.bench.command import add_method_options, finish, measure
from tools.bench.peak import peak_flops
from tools.bench.report import Table
from tools.bench.worker import WARM_UP_CALLS, Worker

BATCHES = 8
CHECKED_STEPS = 1 + WARM_UP_CALLS
TOLERANCE = 1e-3
INDUCTOR_TOLERANCE = 5e-2  # It draws other dropout masks than eager.


class Classifier(nn.Module):
    """Gives the loss of a model's scores."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, labels: Tensor, *inputs: Tensor) -> Tensor:
        scores = self.model(*inputs)
        return F.cross_entropy(getattr(scores, "logits", scores), labels)


def resnet18() -> tuple[nn.Module, list[tuple[Tensor, ...]]]:
    import torchvision

    batches = [(torch.randint(1000, (16,)), torch.randn(16, 3, 224, 224)) for _ in range(BATCHES)]
    return torchvision.models.resnet18(), batches


def minilm() -> tuple[nn.Module, list[tuple[Tensor, ...]]]:
    import transformers

    def batch() -> tuple[Tensor, ...]:
        mask = torch.arange(64) < torch.randint(32, 65, (16, 1))
        return torch.randint(2, (16,)), torch.randint(1000, 20000, (16, 64)) * mask, mask.long()

    model = transformers.BertForSequenceClassification(transformers.BertConfig(**workloads.MINILM))
    return model, [batch() for _ in range(BATCHES)]


def mlp() -> tuple[nn.Module, list[tuple[Tensor, ...]]]:
    batches = [(torch.randint(10, (256,)), torch.randn(256, 784)) for _ in range(BATCHES)]
    return workloads.mlp(784, 512, 512, 10), batches


TASKS = {
    "resnet18": (resnet18, partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=1e-4)),
    "minilm": (minilm, partial(torch.optim.AdamW, lr=2e-5)),
    "mlp": (mlp, partial(torch.optim.Adam, lr=1e-4)),
}


class Training:
    """Each call takes a step on the next batch, and gives the losses of the first steps."""

    def __init__(
        self,
        case: Case,
        compile_model: Callable | None = None,
        compile_step: Callable | None = None,
        channels_last: bool = False,
    ) -> None:
        torch.set_num_threads(case.threads)
        torch.compiler.reset()
        torch.manual_seed(0)
        make, make_optimizer = TASKS[case.name]
        model, batches = make()
        if channels_last:
            last = {"memory_format": torch.channels_last}
            model.to(**last)
            batches = [[x.to(**last) if x.dim() == 4 else x for x in batch] for batch in batches]
        self.optimizer = make_optimizer(model.parameters(), fused=not compile_step)
        self.update = compile_step(self.optimizer.step) if compile_step else self.optimizer.step
        self.loss = Classifier(model).train()
        if compile_model:
            self.loss = compile_model(self.loss)
        self.batches = itertools.cycle(batches)
        self.losses: list[Tensor] = []

    def __call__(self) -> list[Tensor]:
        self.optimizer.zero_grad()
        loss = self.loss(*next(self.batches))
        loss.backward()
        self.update()
        if len(self.losses) < CHECKED_STEPS:
            self.losses.append(loss.detach())
        return self.losses


def inductor(case: Case, with_step: bool) -> engines.Call:
    engines.prepare_inductor().cpp_wrapper = True
    compiled = partial(torch.compile, dynamic=False)
    return Training(case, compiled, compiled if with_step else None, channels_last=True)


def glow(case: Case) -> engines.Call:
    compiled = partial(torch.compile, backend="glow", dynamic=False, options={"backend": "CPU"})
    return engines.compiled_only(Training(case, compiled, compiled))


ENGINES = {
    "eager_fused": (partial(Training, channels_last=True), TOLERANCE),
    "inductor": (partial(inductor, with_step=False), INDUCTOR_TOLERANCE),
    "inductor_step": (partial(inductor, with_step=True), INDUCTOR_TOLERANCE),
    "compile": (glow, TOLERANCE),
}


def prepare(name: str, threads: int) -> Case:
    case = Case(name, CACHE / "training" / name, threads, mapped_weights=False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        Training(case)()
    step = Training(case)
    for _ in range(CHECKED_STEPS):
        step()
    case.folder.mkdir(parents=True, exist_ok=True)
    reference = Reference([], as_arrays(step.losses), counter.get_total_flops())
    case.reference_file.write_bytes(pickle.dumps(reference))
    return case


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.training", description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("-e", "--engines", nargs="+", choices=ENGINES, default=[*ENGINES])
    add_method_options(parser)
    options = parser.parse_args()
    cases = [prepare(name, options.threads) for name in options.workloads]

    peak = peak_flops(options.threads)
    print(f"{options.threads} threads; fp32 peak {peak / 1e9:.0f} GFLOP/s\n")
    names = list(dict.fromkeys(options.engines))
    table = Table(options.workloads, names, peak)
    rows = []
    for case in cases:
        # A process's allocator is tuned by what it has run, so each workload gets new ones.
        workers = [Worker(name, *ENGINES[name]) for name in names]
        rows.append(measure(case, workers, options, "training"))
        for worker in workers:
            worker.close()
        table.add(rows[-1])
    table.add_geomean("training", rows)
    return int("compile" in finish(rows, options, peak_flops=peak))


if __name__ == "__main__":
    sys.exit(main())
