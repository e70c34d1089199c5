"""Our declarations of NVIDIA's interfaces against the headers that come with PyTorch."""

import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = Path(torch.__file__).parents[1] / "nvidia"
FOLDERS = [*PACKAGES.glob("*/include"), Path("/usr/local/cuda/include")]
HEADERS = ("cuda.h", "nvrtc.h", "cublasLt.h", "cudnn.h")

PROGRAM = """
#include <string_view>
#include <type_traits>
#include "backends/cuda/libraries/api.h"
using namespace glow::cuda;

#define CONSTANT(ours, theirs, value) static_assert(int(theirs) == ours, #theirs);
GLOW_CUDA_CONSTANTS(CONSTANT)

// Handles and addresses are opaque to us, so only what they point at is not compared.
template <class Ours, class Theirs> constexpr bool alike() {
  using Target = std::remove_cv_t<std::remove_pointer_t<Ours>>;
  if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<Target>)
    return std::is_pointer_v<Theirs> && alike<Target, std::remove_pointer_t<Theirs>>();
  else
    return sizeof(Ours) == sizeof(Theirs);
}
template <class... Ours, class Result, class... Theirs>
constexpr bool takes(Status (*)(Ours...), Result (*)(Theirs...)) {
  return alike<Status, Result>() && (alike<Ours, Theirs>() && ...);
}
// Where a header's macro leads to a newer function, the library's symbol is still the old one.
#define EXPANDED(name) std::string_view(#name)
#define FUNCTION(name, ...) static_assert(EXPANDED(name) == #name, #name); \\
  static_assert(takes((Status(*)(__VA_ARGS__))nullptr, &::name), #name);
GLOW_DRIVER_FUNCTIONS(FUNCTION)
GLOW_NVRTC_FUNCTIONS(FUNCTION)
GLOW_BLAS_FUNCTIONS(FUNCTION)
GLOW_DNN_FUNCTIONS(FUNCTION)

#define FIELD(Ours, ours, Theirs, theirs) \\
  static_assert(sizeof(Ours) == sizeof(Theirs) && offsetof(Ours, ours) == offsetof(Theirs, theirs));
FIELD(LaunchAttribute, value, CUlaunchAttribute, value)
FIELD(LaunchConfig, block, CUlaunchConfig, blockDimX)
FIELD(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes)
FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs)
FIELD(LaunchConfig, stream, CUlaunchConfig, hStream)
FIELD(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs)
FIELD(KernelNode, grid, CUDA_KERNEL_NODE_PARAMS, gridDimX)
FIELD(KernelNode, shared_bytes, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes)
FIELD(KernelNode, block, CUDA_KERNEL_NODE_PARAMS, blockDimX)
FIELD(KernelNode, arguments, CUDA_KERNEL_NODE_PARAMS, kernelParams)
FIELD(MatmulChoice, algorithm, cublasLtMatmulHeuristicResult_t, algo)
FIELD(MatmulChoice, workspace_bytes, cublasLtMatmulHeuristicResult_t, workspaceSize)
FIELD(MatmulChoice, status, cublasLtMatmulHeuristicResult_t, state)
FIELD(ConvolutionChoice, algorithm, cudnnConvolutionFwdAlgoPerf_t, algo)
FIELD(ConvolutionChoice, status, cudnnConvolutionFwdAlgoPerf_t, status)
"""


def test_constants_functions_and_structures():
    for header in (*HEADERS, "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in FOLDERS):
            pytest.skip(f"{header} was not found")
    if int((torch.version.cuda or "0").split(".")[0]) < 13:
        pytest.skip("older headers do not declare the newest form of each function")
    paths = [f"-I{folder}" for folder in (ROOT, *FOLDERS)]
    result = subprocess.run(
        ["c++", "-std=c++20", "-fsyntax-only", "-w", *paths, "-xc++", "-"],
        input="".join(f"#include <{header}>\n" for header in HEADERS) + PROGRAM,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
