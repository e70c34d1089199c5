"""For the tests that download a pretrained model."""

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError


def need_model(name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")
