"""Files for the programs that run without Python: the right ones, and the wrong ones."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import nn

import torch_glow
from torch_glow import jit


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 4))


def with_record_cut(source, target, record):
    with zipfile.ZipFile(source) as whole, zipfile.ZipFile(target, "w") as cut:
        for name in whole.namelist():
            data = whole.read(name)
            cut.writestr(name, data[: len(data) // 2] if name.endswith(record) else data)


@torch.no_grad()
def write_files(folder: Path) -> Path:
    torch.manual_seed(0)
    model, other, x = network(), network().eval(), torch.randn(8, 16)
    jit.save(jit.script(model), folder / "training.pt")
    model.eval()
    jit.save(jit.trace(model, x), folder / "traced.pt")
    jit.save(torch_glow.lower(model, x), folder / "lowered.pt")
    part = torch_glow.lower(model, x, "Interpreter", convert_to_fp16=True)
    jit.save(jit.script(nn.Sequential(part, nn.Identity())), folder / "around.pt")
    values = {
        "x": x,
        "expected": model(x),
        "tuple": (x, x.t()[1:]),
        "state": other.state_dict(),
        "expected_of_state": other(x),
        "checkpoint": {
            "model": model.state_dict(),
            "best": other.state_dict(),
            # The pickle has this key only once, inside the first state dict's metadata.
            "version": -(2**40),
            "tokens": 2**33,
            "parameter": nn.Parameter(x),
            "losses": [0.5],
        },
        "module": model,
    }
    for name, value in values.items():
        torch.save(value, folder / f"{name}.pt")

    torch.save(x, folder / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(x, folder / "protocol.pt", pickle_protocol=4)
    with_record_cut(folder / "x.pt", folder / "short_data.pt", "data/0")
    with_record_cut(folder / "x.pt", folder / "short_pickle.pt", "data.pkl")
    (folder / "truncated.pt").write_bytes((folder / "lowered.pt").read_bytes()[:-200])
    (folder / "pickled.pt").write_bytes(pickle.dumps([1, 2]))
    (folder / "text.pt").write_text("1, 2, 3\n")
    (folder / "empty.pt").touch()
    with zipfile.ZipFile(folder / "other.zip", "w") as archive:
        archive.writestr("x.npy", "")
    return folder
