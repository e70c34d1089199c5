"""Times Hugging Face's `generate` on pretrained models, in tokens per second.

Each engine has a process of its own. After a few tokens from two prompts, which pay for compiling,
it makes its first long generation, whose tokens must be eager's. Then the engines take turns.
"""

import argparse
import gc
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tools.bench import engines
from tools.bench.command import add_method_options
from tools.bench.report import Markdown
from tools.bench.worker import Worker, wait_until_idle

PROMPTS = [
    "The history of the compiler begins with",
    "Summarize: A small town on the coast kept its lighthouse, although no ship had needed it",
    "In the morning",
    "One reason why matrix products are limited by memory is that",
]
WARM_UP_TOKENS = 6
GPT2 = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Task:
    model: str
    tokens: int
    prompts: int = 1
    options: dict[str, Any] = field(default_factory=dict)


TASKS = {
    "distilgpt2": Task(GPT2, 64),
    "distilgpt2_long": Task(GPT2, 320),
    "distilgpt2_batch": Task(GPT2, 64, prompts=4),
    "distilgpt2_beams": Task(GPT2, 64, options={"num_beams": 4}),
    "distilgpt2_static": Task(GPT2, 64, options={"cache_implementation": "static"}),
    "smollm2_135m": Task("HuggingFaceTB/SmolLM2-135M-Instruct", 64),
    "t5_small": Task("google-t5/t5-small", 64),
}


def compiled(model: Any, example: Any, backend: str) -> Any:
    import torch

    if backend == "inductor":
        # Unless it is frozen, Inductor leaves the products to the same library as eager.
        config = engines.prepare_inductor()
        config.freezing = config.cpp_wrapper = True
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def lower(model: Any, example: Any) -> Any:
    import torch_glow

    if model.config.is_encoder_decoder:
        example = {**example, "decoder_input_ids": example["input_ids"]}
    return torch_glow.lower(model, example, "CPU")


ENGINES: dict[str, Callable[[Any, Any], Any]] = {
    "eager": lambda model, example: model,
    "inductor": partial(compiled, backend="inductor"),
    "compile": partial(compiled, backend="glow"),
    "lower": lower,
}
OURS = {"compile", "lower"}

# The next two run in an engine's process.
_generate: Callable[[], Any]


def load(engine: str, task: Task, threads: int) -> None:
    global _generate
    import torch
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    is_pair = transformers.AutoConfig.from_pretrained(task.model).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(task.model, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(PROMPTS[: task.prompts], padding=True, return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": tokenizer.pad_token_id}
    generate = partial(ENGINES[engine](model, inputs).generate, **options, **task.options)
    # Dynamo compiles again for the first size that differs from an earlier one.
    for skipped in (1, 2):
        shorter = {name: rows[:, :-skipped].contiguous() for name, rows in inputs.items()}
        generate(**shorter, max_new_tokens=WARM_UP_TOKENS)
    if engine in OURS:
        engines.compiled_only(partial(generate, **shorter, max_new_tokens=WARM_UP_TOKENS))
    _generate = partial(generate, **inputs, max_new_tokens=task.tokens)
    gc.collect()
    wait_until_idle()


def generation() -> tuple[float, list[list[int]]]:
    """Its seconds and its tokens."""
    start = time.perf_counter()
    tokens = _generate()
    seconds = time.perf_counter() - start
    wait_until_idle()
    return seconds, tokens.tolist()


def measure(task: Task, names: list[str], threads: int, rounds: int) -> dict[str, list[float]]:
    """Each engine's tokens per second in each round, with none for an engine that failed."""
    workers = {name: Worker(name, engines.eager) for name in names}
    rates: dict[str, list[float]] = {name: [] for name in names}
    expected = None
    for step in range(1 + rounds):
        for name, worker in workers.items():
            try:
                if step == 0:
                    worker.ask(load, name, task, threads)
                elif not rates[name]:
                    continue
                seconds, tokens = worker.ask(generation)
                if tokens != (expected := expected or tokens):
                    raise RuntimeError(f"its tokens are not {names[0]}'s")
                rates[name].append(task.prompts * task.tokens / seconds)
            except Exception as error:  # One engine's failure leaves the rest of the table valid.
                print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
                rates[name] = []
    for worker in workers.values():
        worker.close()
    return rates


def cell(rates: list[float]) -> str:
    return f"{statistics.median(rates[1:]):.1f} ({rates[0]:.1f})" if rates else "failed"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.generate", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=TASKS, default=["distilgpt2", "distilgpt2_long"])
    add("-e", "--engines", nargs="+", choices=ENGINES, default=[*ENGINES])
    add_method_options(parser, rounds=3, seconds=None)
    options = parser.parse_args()
    names = list(dict.fromkeys(["eager", *options.engines]))

    print(f"{options.threads} threads; tokens per second, and in brackets on the first time\n")
    printed = Markdown(["workload", *names], 18, 15)
    table = {}
    for name in options.workloads:
        table[name] = measure(TASKS[name], names, options.threads, options.rounds)
        printed.add(name, *map(cell, table[name].values()))
    if options.json:
        options.json.write_text(json.dumps({"threads": options.threads, "rates": table}, indent=1))
    return int(any(not row[name] for row in table.values() for name in OURS & row.keys()))


if __name__ == "__main__":
    sys.exit(main())
