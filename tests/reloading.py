"""Takes a module through a TorchScript file in memory."""

import io
import zipfile

from torch.export import Dim, export

from tests.test_lower import FORMS as MODULE_FORMS
from tests.test_lower import X
from torch_glow import jit

REFUSAL = "No graph that was saved"
FORMS = MODULE_FORMS | {
    "exported": lambda model: export(model, (X,), dynamic_shapes=({0: Dim("rows")},))
}


def saved(module):
    file = io.BytesIO()
    jit.save(module, file)
    return file.getvalue()


def reloaded(module, **options):
    return jit.load(io.BytesIO(saved(module)), **options)


def records(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
