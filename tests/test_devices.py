"""The device count, the available devices and `saturate_host`. The emulator has two GPUs."""

import gc
import threading

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import torch_glow
from observing import compiled, counting, run_python, traced


def gpus():
    return [device for device in torch_glow.devices() if device.type == "cuda"]


@pytest.fixture
def two_gpus(cuda_backend):
    if len(gpus()) != 2:
        pytest.skip("needs two GPUs")
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 8)).eval()


def memory_taken(action):
    """By each GPU, while the action's result lives."""
    gc.collect()
    before = gpus()
    result = action()  # noqa: F841
    return [old.free_memory - new.free_memory for old, new in zip(before, gpus(), strict=True)]


def test_devices_are_listed_with_their_memory(cpu_backend):
    torch_glow.setGlowBackendNumDevices(3)
    first, *others = [device for device in torch_glow.devices() if device.type == "cpu"]
    assert [device.name for device in (first, *others)] == ["cpu:0", "cpu:1", "cpu:2"]
    assert 2**20 < first.free_memory <= first.total_memory
    assert str(first).startswith("cpu:0 (") and "GiB free" in str(first)


@pytest.mark.parametrize(
    ("typed", "indices"),
    [
        (1, [1]),
        (-1, [3]),
        ("-2", [2]),
        (np.int64(2), [2]),
        (" CPU:1\r\n", [1]),
        ("0, 2", [0, 2]),
        (torch.device("cpu", 1), [1]),
        (torch.device("cpu"), [0, 1, 2, 3]),
        ("all", [0, 1, 2, 3]),
        ([0, "all"], [0, 1, 2, 3]),
        ([3, "cpu:0", -1], [3, 0]),
        (range(2), [0, 1]),
        ([], []),
    ],
    ids=repr,
)
def test_devices_are_taken_as_people_type_them(typed, indices):
    torch_glow.setGlowBackend("Interpreter", 4)
    torch_glow.set_available_devices(typed)
    assert torch_glow.get_available_devices() == indices
    saved = torch_glow.get_settings()
    torch_glow.clear_available_devices()
    assert torch_glow.get_available_devices() == []
    torch_glow.set_settings(saved)
    assert torch_glow.get_available_devices() == indices


@pytest.mark.parametrize(
    ("typed", "error", "message"),
    [
        (4, ValueError, "there are 4 CPU devices"),
        (-5, ValueError, "there are 4 CPU devices"),
        ("cuda:99", ValueError, r"there (is|are) \d+ GPU"),
        *((bad, ValueError, "is no device") for bad in ("gpu", "", "0,,1", "cuda:", "1.0", "mps")),
        (10**30, ValueError, "is no device"),
        *((bad, TypeError, "A device is") for bad in (1.0, True, None, b"0", [[0]])),
    ],
    ids=repr,
)
def test_a_bad_device_changes_nothing(typed, error, message):
    torch_glow.setGlowBackend("Interpreter", 4)
    torch_glow.set_available_devices(1)
    with pytest.raises(error, match=message):
        torch_glow.set_available_devices(typed)
    assert torch_glow.get_available_devices() == [1]


@pytest.mark.parametrize(
    ("arguments", "threads"),
    [
        ("", 4),
        ("num_devices=2", 2),
        ("num_devices=2, replication_count=2", 1),
        ("num_devices=9", 1),
        ("num_devices=4; torch_glow.enable_saturate_host()", 4),
        ("num_devices=4; torch_glow.enable_saturate_host(); devices = [1, 3]", 2),
    ],
)
def test_a_call_takes_its_share_of_the_threads(arguments, threads, cpu_backend):
    """OpenMP starts workers for each calling thread, so a new caller shows how many it used."""
    arguments, _, setup = arguments.partition("; ")
    process = run_python(f"""
        import os, threading, torch, torch_glow
        torch.set_num_threads(4)
        devices = []
        {setup}
        model, x = torch.nn.Linear(512, 512).eval(), torch.randn(512, 512)
        with torch_glow.settings(backend="CPU", num_devices=4 if devices else 1,
                                 available_devices=devices):
            fast = torch_glow.lower(model, x, {arguments})
        fast(x)
        def call():
            torch.get_num_threads()
            before = len(os.listdir("/proc/self/task"))
            fast(x)
            print(1 + len(os.listdir("/proc/self/task")) - before)
        threading.Thread(target=call).start()
    """)
    assert process.stdout.split() == [str(threads)], process.stderr


def test_cpu_devices_share_one_copy_of_the_weights(cpu_backend):
    model, x = mlp(), torch.randn(5, 64)
    with counting() as alone:
        torch_glow.lower(model, x)(x)
    answers = []
    with compiled() as shared:
        fast = torch_glow.lower(model, x, num_devices=2, replication_count=2)
        clients = [threading.Thread(target=lambda: answers.append(fast(x))) for _ in range(4)]
        for step in threading.Thread.start, threading.Thread.join:
            for client in clients:
                step(client)
    assert shared["weights_prepared"] == alone["weights_prepared"] > 0
    torch.testing.assert_close(answers, [model(x)] * 4)


def test_more_gpus_than_exist_is_an_error(cuda_backend):
    count = len(gpus())
    with pytest.raises(ValueError, match=f"there (is|are) {count} GPU"):
        torch_glow.setGlowBackend("CUDA", count + 1)
    with pytest.raises(ValueError, match=f"there (is|are) {count} GPU"):
        torch_glow.lower(mlp(), torch.randn(1, 64), "CUDA", num_devices=count + 1)
    assert torch_glow.getGlowBackendNumDevices() == 1
    torch_glow.set_available_devices("cuda:0")
    with pytest.raises(ValueError, match="there is 1 GPU among the available devices"):
        torch_glow.setGlowBackendNumDevices(2)


@pytest.mark.parametrize(
    ("chosen", "count", "used"),
    [((), 1, [0]), (-1, 1, [1]), (torch.device("cuda", 1), 1, [1]), ("all", 2, [0, 1])],
)
def test_each_chosen_gpu_gets_the_weights(chosen, count, used, two_gpus):
    torch_glow.set_available_devices(chosen)
    model, x = mlp(), torch.randn(5, 64)

    def lowered():
        fast = torch_glow.lower(traced(model, x), x, "CUDA", num_devices=count, replication_count=3)
        with compiled():
            torch.testing.assert_close(fast(x), model(x))
        return fast

    assert [i for i, taken in enumerate(memory_taken(lowered)) if taken > 64 * 96 * 4] == used


def test_the_pass_reads_the_gpus_at_each_call(two_gpus):
    torch_glow.enableFusionPass()
    model, x = mlp(), torch.randn(5, 64)
    fused = traced(model, x)
    for gpu in 0, 1:
        with torch_glow.settings(available_devices=gpu), compiled():
            taken = memory_taken(lambda: torch.testing.assert_close(fused(x), model(x)))
        assert taken[gpu] > 0 == taken[1 - gpu]


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 8, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0].contiguous()


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 20}
        config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        self.bert = transformers.BertModel(config)

    def forward(self, ids):
        return self.bert(ids, ids > 2, return_dict=False)


class AfterLinear(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


SPREAD = {
    "convolutions": lambda: nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "pieces": lambda: AfterLinear(lambda x: torch.cat([x.cumsum(1), x.sort(2)[0]], 1)[:, ::2]),
    "scatter": lambda: AfterLinear(
        lambda x: x.scatter(2, x.argmax(2, True), x.gather(1, x.argsort(1)))
    ),
    "row_numbers": lambda: AfterLinear(lambda x: x + torch.arange(x.size(0)).view(-1, 1, 1)),
    "gru": Gru,
    "bert": Bert,
}
NOT_SPREAD = {
    "batch_mean": lambda: AfterLinear(lambda x: (x - x.mean(0)).exp()),
    "batch_softmax": lambda: AfterLinear(lambda x: x.softmax(0)),
    "pairs": lambda: AfterLinear(lambda x: x.flatten(1) @ x.flatten(1).T),
    "running_sum": lambda: AfterLinear(lambda x: x.cumsum(0)),
    "regrouped": lambda: AfterLinear(lambda x: x.reshape(3, -1).softmax(1).view_as(x)),
    "flipped": lambda: AfterLinear(lambda x: x.flip(0) + x),
}


@pytest.mark.parametrize("name", [*SPREAD, *NOT_SPREAD])
def test_saturate_host_spreads_only_independent_rows(name, two_gpus):
    model, x = (SPREAD | NOT_SPREAD)[name]().eval(), torch.randn(5, 6, 4)
    x = torch.randint(20, (5, 6)) if name == "bert" else x
    torch_glow.enable_saturate_host()

    def lowered():
        fast = torch_glow.lower(model, x, "CUDA", num_devices=2)
        for batch in x, x[:1], x[:2], x.transpose(0, 1).contiguous().transpose(0, 1):
            with compiled():
                torch.testing.assert_close(fast(batch), model(batch), atol=1e-4, rtol=1e-4)
        return fast

    assert (memory_taken(lowered)[1] > 0) == (name in SPREAD)


def test_a_bad_index_in_another_gpus_share_raises(two_gpus):
    torch_glow.enable_saturate_host()
    fast = torch_glow.lower(nn.Embedding(9, 4), torch.arange(6), "CUDA", num_devices=2)
    with pytest.raises(IndexError):
        fast(torch.tensor([0, 1, 2, 3, 4, 9]))
