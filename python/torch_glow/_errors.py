"""The error that the parts of a capture share."""

import contextlib
import re
from collections.abc import Iterator


class CaptureError(RuntimeError):
    """No graph can stand for the model, so `lower` refuses it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"torch_glow.lower cannot capture this model: {cause}")


@contextlib.contextmanager
def naming_what_is_untraceable() -> Iterator[None]:
    """The tracer fails an assertion on some calls, such as `x.view(dtype)`, and some constants."""
    try:
        yield
    except IndexError as error:
        if str(error) not in ("unordered_map::at", "_Map_base::at"):
            raise
        raise CaptureError(
            "an autograd.Function uses a tensor that is not among its arguments. Pass it to `apply`"
        ) from error
    except RuntimeError as error:
        if "Unsupported value kind: Tensor" in str(error):
            raise CaptureError(
                "it reads a sparse tensor that is neither its own nor an argument. Register that "
                "tensor as a buffer"
            ) from error
        if "Cast error details: Unable to cast" in str(error):
            raise CaptureError(
                "an autograd.Function returns something other than tensors. Return a number as a "
                "tensor with no axes"
            ) from error
        if not (found := re.search(r"We don't have an op for (\S+)", str(error))):
            raise
        raise CaptureError(
            f"TorchScript cannot trace this form of {found[1]}. Use torch.compile, or lower the "
            "result of torch.export.export"
        ) from error
