"""The error that the parts of a capture share."""

import contextlib
import re
from collections.abc import Iterator


class CaptureError(RuntimeError):
    """No graph can stand for the model, so `lower` refuses it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"torch_glow.lower cannot capture this model: {cause}")


@contextlib.contextmanager
def naming_untraceable_operators() -> Iterator[None]:
    """The tracer records some calls, such as `x.view(dtype)`, and then fails an assertion."""
    try:
        yield
    except RuntimeError as error:
        if not (found := re.search(r"We don't have an op for (\S+)", str(error))):
            raise
        raise CaptureError(
            f"TorchScript cannot trace this form of {found[1]}. Use torch.compile, or lower the "
            "result of torch.export.export"
        ) from error
