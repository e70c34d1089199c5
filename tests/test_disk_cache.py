"""Machine code passes from one process to the next."""

from tests.observing import run_python

PROGRAM = """
import os, pathlib, torch, torch_glow
torch.set_grad_enabled(False)
root = pathlib.Path({root!r})

def kernels_compiled_by_a_new_process(cache):
    if os.fork():
        return os.waitstatus_to_exitcode(os.wait()[1])
    count = 255
    try:
        os.environ["TORCH_GLOW_CACHE_DIR"] = str(cache)
        model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Softmax(-1))
        x = torch.randn(7, 24)
        assert torch_glow.lower(model, x, backend="CPU")(x).allclose(model(x), atol=1e-6)
        assert torch_glow.stats()["fallback_runs"] == 0
        count = torch_glow.stats()["kernels_compiled"]
    finally:
        os._exit(count)

cold = kernels_compiled_by_a_new_process(root)
entries = sorted(root.glob("*/*.code"))
assert 2 <= cold == len(entries)
assert kernels_compiled_by_a_new_process(root) == 0

entries[0].write_bytes(entries[0].read_bytes()[:-100])
entries[1].write_bytes(bytes(entries[1].stat().st_size))
assert kernels_compiled_by_a_new_process(root) == 2
assert kernels_compiled_by_a_new_process(root) == 0

entries[0].parent.chmod(0o777)
assert kernels_compiled_by_a_new_process(root) == cold
assert kernels_compiled_by_a_new_process(os.devnull) == cold
"""


def test_a_new_process_compiles_only_what_the_cache_cannot_vouch_for(cpu_backend, tmp_path):
    process = run_python(PROGRAM.format(root=str(tmp_path)))
    assert process.returncode == 0, process.stderr


FIRST_KERNEL = """
import os, torch, torch_glow
os.environ["TORCH_GLOW_DUMP"] = "llvm"
torch_glow.enableFusionPass()
x = torch.randn(4096)
for function in (lambda x: x.sin() * 2, lambda x: x.sin() * x):
    torch_glow.jit.trace(function, (x,), check_trace=False)(x)
"""


def test_the_first_kernel_of_a_process_calls_the_same_library_as_later_ones(cpu_backend):
    finished = run_python(FIRST_KERNEL)
    first, later = (line for line in finished.stderr.splitlines() if line.startswith("declare"))
    assert "sinf" in first
    assert first == later
