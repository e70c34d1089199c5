"""Options and fixtures that all the Python tests share."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

import torch_glow
from tests.ways_in import WAYS

BACKENDS = ("Interpreter", "CPU", "CUDA")
EMULATOR = Path(__file__).resolve().parents[1] / "build" / "libglow_emulator.so"


def is_present(backend):
    try:
        with torch_glow.settings(backend=backend):
            return True
    except (ValueError, RuntimeError):
        return False


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="run the tests that take a backend on this one; may be repeated "
        "(default: all that are built, but CUDA only with a GPU)",
    )


def pytest_configure(config):
    """Gives the tests, and the programs that they start, an empty disk cache of their own."""
    cache = tempfile.TemporaryDirectory(prefix="glow_cache_")
    os.environ["TORCH_GLOW_CACHE_DIR"] = cache.name
    os.environ["TORCH_GLOW_DEBUG_DIR"] = os.path.join(cache.name, "debug")
    config.add_cleanup(cache.cleanup)
    if not torch.cuda.is_available() and EMULATOR.exists():
        os.environ.setdefault("TORCH_GLOW_CUDA_STAND_IN", str(EMULATOR))


def chosen_backends(config):
    quick = [name for name in BACKENDS if name != "CUDA" or torch.cuda.is_available()]
    return config.getoption("backend") or [name for name in quick if is_present(name)]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", chosen_backends(metafunc.config), indirect=True)


@pytest.fixture(autouse=True)
def fresh_state():
    """Seeds PyTorch, and undoes whatever the test does to the settings."""
    saved = torch_glow.get_settings()
    torch.manual_seed(0)
    yield
    torch_glow.set_settings(saved)


@pytest.fixture
def backend(request, fresh_state):
    """The name of each backend in turn, which is also the current one during the test."""
    torch_glow.setGlowBackend(request.param)
    return request.param


@pytest.fixture
def int8_products(backend):
    """For a test of the backend's own quantized products."""
    if backend == "CUDA":
        pytest.skip("the backend has no int8 products")


@pytest.fixture
def backends(request):
    """The names of all the backends under test, for a test that compares them."""
    return chosen_backends(request.config)


@pytest.fixture
def cpu_backend(backends, fresh_state):
    """Selects the CPU backend, for a test that concerns no other."""
    if "CPU" not in backends:
        pytest.skip("the CPU backend is not under test")
    torch_glow.setGlowBackend("CPU")


@pytest.fixture
def cuda_backend(request, fresh_state):
    """Selects the CUDA backend, on a GPU or else on the emulator."""
    if "CUDA" not in (request.config.getoption("backend") or BACKENDS) or not is_present("CUDA"):
        pytest.skip("the CUDA backend is not under test")
    torch_glow.setGlowBackend("CUDA")


@pytest.fixture
def fresh_dynamo():
    """Dynamo keeps what it compiled with the code, where the next test would find it."""
    yield
    torch.compiler.reset()


@pytest.fixture(params=WAYS)
def way(request, fresh_dynamo):
    """Each way in, in turn, with gradients off."""
    with torch.no_grad():
        yield WAYS[request.param]


@pytest.fixture
def debug_folder(tmp_path, monkeypatch):
    """Where the debugging switches write. It does not exist yet."""
    folder = tmp_path / "d\u00e9bug files"
    monkeypatch.setenv("TORCH_GLOW_DEBUG_DIR", str(folder))
    return folder
