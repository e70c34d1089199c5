"""Runs a function in a new process, so that a crash or a hang is one more finding."""

import faulthandler
import multiprocessing
import signal
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

# Each child is a fork of a process that has imported these, and has compiled nothing.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch_glow", "torch_glow._fx.backend"])


class Failed(Exception):
    pass


def _report(pipe: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def in_child(function: Callable[..., Any], *arguments: Any, seconds: float = 300) -> Any:
    """What the function returns there, with gradients off."""
    ours, theirs = _context.Pipe(duplex=False)
    child = _context.Process(target=_report, args=(theirs, function, arguments))
    child.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            raise Failed(f"no end after {seconds} s")
        result, error = ours.recv()
    except EOFError:
        child.join()
        code = child.exitcode
        raise Failed(signal.Signals(-code).name if code < 0 else f"exit code {code}") from None
    finally:
        child.kill()
        child.join()
        ours.close()
    if error:
        raise Failed(error)
    return result
