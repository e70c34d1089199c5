"""The error that the parts of a capture share."""


class CaptureError(RuntimeError):
    """No graph can stand for the model, so `lower` refuses it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"torch_glow.lower cannot capture this model: {cause}")
