"""Calls per second with one client for each core, beside the peers set up for throughput.

Each client is a Python thread that calls one shared model, over and over. The rest of the method is
that of `python -m tools.bench`.
"""

import argparse
import dataclasses
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tools.bench import engines
from tools.bench.case import Case
from tools.bench.command import add_method_options, chosen_workloads, finish, measure
from tools.bench.engines import Call
from tools.bench.report import Markdown, Row, ratio
from tools.bench.worker import Worker, loaded_call, wait_until_idle


class Clients:
    def __init__(self, calls: list[Call], start: Callable[[], Any] | None = None) -> None:
        self.calls = calls
        self.threads = ThreadPoolExecutor(len(calls), initializer=start)

    def __call__(self) -> Any:
        """Makes all calls at once, so that the answer is checked under load."""
        return list(self.threads.map(lambda call: call(), self.calls))[-1]

    def seconds_per_call(self, seconds: float) -> float:
        def rate(call: Call) -> float:
            call()
            start, count = time.perf_counter(), 0
            while (now := time.perf_counter()) < start + seconds:
                call()
                count += 1
            return count / (now - start)

        return 1 / sum(self.threads.map(rate, self.calls))


class AsyncQueue:
    """OpenVINO's own way to serve: one thread feeds as many requests as it finds best."""

    def __init__(self, case: Case) -> None:
        ov, model = engines.openvino_model(case, "THROUGHPUT")
        self.queue = ov.AsyncInferQueue(model)
        for request in self.queue:
            engines.feed_request(request, case)

    def __call__(self) -> Any:
        return self.queue[0].infer()

    def seconds_per_call(self, seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while time.perf_counter() < start + seconds:
            self.queue.start_async()
            count += 1
        self.queue.wait_all()
        return (time.perf_counter() - start) / count


def without_gradients() -> None:
    import torch

    torch.set_grad_enabled(False)


def shared_by_clients(make: Callable[[Case], Call], case: Case) -> Clients:
    """Each call has one thread."""
    return Clients([make(dataclasses.replace(case, threads=1))] * case.threads)


def eager(case: Case) -> Clients:
    return Clients(shared_by_clients(engines.eager, case).calls, without_gradients)


def openvino(case: Case) -> Clients:
    model = engines.openvino_model(case, "THROUGHPUT")[1]
    requests = [model.create_infer_request() for _ in range(case.threads)]
    return Clients([engines.feed_request(request, case) for request in requests])


def one_client(threads: int | None, case: Case) -> Clients:
    return Clients([engines.lower(dataclasses.replace(case, threads=threads or case.threads))])


def on_devices(make: Callable[[Case], Call], case: Case) -> Clients:
    import torch_glow

    torch_glow.setGlowBackendNumDevices(case.threads)
    return Clients([make(case)] * case.threads, without_gradients)


PEERS = {
    "eager": eager,
    "onnxruntime": partial(shared_by_clients, engines.onnxruntime),
    "openvino": openvino,
    "openvino_async": AsyncQueue,
}
ENGINES = PEERS | {
    "one_thread": partial(one_client, 1),
    "one_client": partial(one_client, None),
    "lower": partial(on_devices, engines.lower),
    "pass": partial(on_devices, engines.fusion_pass),
}


def _time(seconds: float) -> float:
    result = loaded_call().seconds_per_call(seconds)
    wait_until_idle()
    return result


class Server(Worker):
    def time(self, seconds: float) -> float:
        return self.ask(_time, seconds)


def print_row(table: Markdown, row: Row) -> None:
    rates = [f"{1 / seconds:.4g}" if seconds else "failed" for seconds in map(row.seconds, ENGINES)]
    ours = row.seconds("lower")
    others = row.seconds("one_thread"), row.best(PEERS)
    table.add(row.workload, *rates, *(ratio(ours and other and other / ours) for other in others))


def main() -> int:
    from tools.bench import catalog

    parser = argparse.ArgumentParser(prog="python -m tools.bench.throughput", description=__doc__)
    choices = "suites, workloads, or patterns"
    parser.add_argument("-w", "--workloads", nargs="+", default=["minilm"], help=choices)
    add_method_options(parser, seconds=0.5)
    options = parser.parse_args()
    workloads = chosen_workloads(parser, options.workloads)

    table = Markdown(["calls a second", *ENGINES, "over 1 thread", "over the peers"], 16, 14)
    servers: list[Worker] = [Server(engine, make) for engine, make in ENGINES.items()]
    rows = []
    for workload in workloads:
        case = catalog.prepare(workload, options.threads, onnx=True, mapped=False)
        rows.append(measure(case, servers, options, workload.suite))
        print_row(table, rows[-1])
    for server in servers:
        server.close()
    return int(not finish(rows, options) <= PEERS.keys())


if __name__ == "__main__":
    sys.exit(main())
