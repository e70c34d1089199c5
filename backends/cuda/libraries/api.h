// What is used of the C interfaces of the CUDA driver, NVRTC, cuBLASLt and cuDNN, so that building
// needs none of NVIDIA's headers. tests/test_cuda_interfaces.py compares this file with them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace glow::cuda {

using Status = int;    // 0 is success in all four libraries.
using Handle = void*;  // Any opaque object.
using Address = void*;

struct LaunchAttribute {
  int id = 0;
  alignas(8) std::array<int, 16> value{};
};

struct LaunchConfig {
  std::array<unsigned, 3> grid{}, block{};
  unsigned shared_bytes = 0;
  Handle stream = nullptr;
  LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

struct KernelNode {
  Handle function = nullptr;
  std::array<unsigned, 3> grid{}, block{};
  unsigned shared_bytes = 0;
  void **arguments = nullptr, **extra = nullptr;
  Handle kernel = nullptr, context = nullptr;
};

struct MatmulChoice {
  std::array<uint64_t, 8> algorithm{};
  size_t workspace_bytes = 0;
  Status status = 0;
  float waves = 0;
  std::array<int, 4> reserved{};
};

struct ConvolutionChoice {
  int algorithm = 0;
  Status status = 0;
  float time = 0;
  size_t workspace_bytes = 0;
  int determinism = 0, math = 0;
  std::array<int, 3> reserved{};
};

// Our name, NVIDIA's name, and the value.
#define GLOW_CUDA_CONSTANTS(X)                                              \
  X(kMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)     \
  X(kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)     \
  X(kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)     \
  X(kMostDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8) \
  X(kSharedPercent, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)  \
  X(kNonBlockingStream, CU_STREAM_NON_BLOCKING, 1)                          \
  X(kUntimedEvent, CU_EVENT_DISABLE_TIMING, 2)                              \
  X(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                     \
  X(kSetDependencies, CU_STREAM_SET_CAPTURE_DEPENDENCIES, 1)                \
  X(kEarlyLaunch, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6) \
  X(kNvrtcOutOfMemory, NVRTC_ERROR_OUT_OF_MEMORY, 1)                        \
  X(kNvrtcInvalidOption, NVRTC_ERROR_INVALID_OPTION, 5)                     \
  X(kNvrtcLacksBuiltins, NVRTC_ERROR_BUILTIN_OPERATION_FAILURE, 7)          \
  X(kRealF32, CUDA_R_32F, 0)                                                \
  X(kRealF64, CUDA_R_64F, 1)                                                \
  X(kRealF16, CUDA_R_16F, 2)                                                \
  X(kRealBF16, CUDA_R_16BF, 14)                                             \
  X(kComputeF32, CUBLAS_COMPUTE_32F, 68)                                    \
  X(kComputeF64, CUBLAS_COMPUTE_64F, 70)                                    \
  X(kComputeTF32, CUBLAS_COMPUTE_32F_FAST_TF32, 77)                         \
  X(kTransposed, CUBLAS_OP_T, 1)                                            \
  X(kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA, 3)                            \
  X(kEpilogue, CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                            \
  X(kBiasPointer, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)                     \
  X(kBiasEpilogue, CUBLASLT_EPILOGUE_BIAS, 4)                               \
  X(kBatchCount, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                     \
  X(kBatchStride, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)           \
  X(kMostWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)            \
  X(kAlignmentOfA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)           \
  X(kAlignmentOfB, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)           \
  X(kAlignmentOfC, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)           \
  X(kAlignmentOfD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)           \
  X(kDnnF32, CUDNN_DATA_FLOAT, 0)                                           \
  X(kDnnF64, CUDNN_DATA_DOUBLE, 1)                                          \
  X(kDnnF16, CUDNN_DATA_HALF, 2)                                            \
  X(kDnnBF16, CUDNN_DATA_BFLOAT16, 9)                                       \
  X(kTensorMath, CUDNN_TENSOR_OP_MATH, 1)                                   \
  X(kChannelsLast, CUDNN_TENSOR_NHWC, 1)                                    \
  X(kCrossCorrelation, CUDNN_CROSS_CORRELATION, 1)                          \
  X(kDefaultMath, CUDNN_DEFAULT_MATH, 0)                                    \
  X(kExactMath, CUDNN_FMA_MATH, 3)                                          \
  X(kImplicitGemm, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, 0)             \
  X(kIndexedImplicitGemm, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, 1)

#define GLOW_CONSTANT(ours, theirs, value) inline constexpr int ours = value;
GLOW_CUDA_CONSTANTS(GLOW_CONSTANT)
#undef GLOW_CONSTANT

// Each function's symbol, then its parameters. All return a Status.
#define GLOW_DRIVER_FUNCTIONS(X)                                                               \
  X(cuInit, unsigned)                                                                          \
  X(cuDriverGetVersion, int*)                                                                  \
  X(cuGetErrorString, Status, const char**)                                                    \
  X(cuDeviceGet, int*, int)                                                                    \
  X(cuDeviceGetCount, int*)                                                                    \
  X(cuDeviceGetName, char*, int, int)                                                          \
  X(cuMemGetInfo_v2, size_t*, size_t*)                                                         \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                         \
  X(cuDeviceGetAttribute, int*, int, int)                                                      \
  X(cuDevicePrimaryCtxRetain, Handle*, int)                                                    \
  X(cuCtxGetCurrent, Handle*)                                                                  \
  X(cuCtxSetCurrent, Handle)                                                                   \
  X(cuModuleLoadData, Handle*, const void*)                                                    \
  X(cuModuleUnload, Handle)                                                                    \
  X(cuModuleGetFunction, Handle*, Handle, const char*)                                         \
  X(cuFuncSetAttribute, Handle, int, int)                                                      \
  X(cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                             \
  X(cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Handle)                                \
  X(cuMemcpyDtoHAsync_v2, void*, Address, size_t, Handle)                                      \
  X(cuMemcpyDtoDAsync_v2, Address, Address, size_t, Handle)                                    \
  X(cuEventCreate, Handle*, unsigned)                                                          \
  X(cuEventRecord, Handle, Handle)                                                             \
  X(cuEventDestroy_v2, Handle)                                                                 \
  X(cuStreamCreate, Handle*, unsigned)                                                         \
  X(cuStreamSynchronize, Handle)                                                               \
  X(cuStreamWaitEvent, Handle, Handle, unsigned)                                               \
  X(cuStreamIsCapturing, Handle, int*)                                                         \
  X(cuStreamBeginCapture_v2, Handle, int)                                                      \
  X(cuStreamEndCapture, Handle, Handle*)                                                       \
  X(cuStreamGetCaptureInfo_v3, Handle, int*, uint64_t*, Handle*, const Handle**, const void**, \
    size_t*)                                                                                   \
  X(cuStreamUpdateCaptureDependencies_v2, Handle, Handle*, const void*, size_t, unsigned)      \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                   \
  X(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                          \
  X(cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNode*)                      \
  X(cuGraphLaunch, Handle, Handle)                                                             \
  X(cuGraphExecDestroy, Handle)                                                                \
  X(cuGraphDestroy, Handle)

#define GLOW_NVRTC_FUNCTIONS(X)                                                     \
  X(nvrtcVersion, int*, int*)                                                       \
  X(nvrtcCreateProgram, Handle*, const char*, const char*, int, const char* const*, \
    const char* const*)                                                             \
  X(nvrtcCompileProgram, Handle, int, const char* const*)                           \
  X(nvrtcGetProgramLogSize, Handle, size_t*)                                        \
  X(nvrtcGetProgramLog, Handle, char*)                                              \
  X(nvrtcGetCUBINSize, Handle, size_t*)                                             \
  X(nvrtcGetCUBIN, Handle, char*)                                                   \
  X(nvrtcDestroyProgram, Handle*)

#define GLOW_BLAS_FUNCTIONS(X)                                                                   \
  X(cublasLtCreate, Handle*)                                                                     \
  X(cublasLtMatmulDescCreate, Handle*, int, int)                                                 \
  X(cublasLtMatmulDescSetAttribute, Handle, int, const void*, size_t)                            \
  X(cublasLtMatmulDescDestroy, Handle)                                                           \
  X(cublasLtMatrixLayoutCreate, Handle*, int, uint64_t, uint64_t, int64_t)                       \
  X(cublasLtMatrixLayoutSetAttribute, Handle, int, const void*, size_t)                          \
  X(cublasLtMatrixLayoutDestroy, Handle)                                                         \
  X(cublasLtMatmulPreferenceCreate, Handle*)                                                     \
  X(cublasLtMatmulPreferenceSetAttribute, Handle, int, const void*, size_t)                      \
  X(cublasLtMatmulPreferenceDestroy, Handle)                                                     \
  X(cublasLtMatmulAlgoGetHeuristic, Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, \
    MatmulChoice*, int*)                                                                         \
  X(cublasLtMatmul, Handle, Handle, const void*, const void*, Handle, const void*, Handle,       \
    const void*, const void*, Handle, void*, Handle, const void*, void*, size_t, Handle)

#define GLOW_DNN_FUNCTIONS(X)                                                                      \
  X(cudnnCreate, Handle*)                                                                          \
  X(cudnnSetStream, Handle, Handle)                                                                \
  X(cudnnCreateTensorDescriptor, Handle*)                                                          \
  X(cudnnSetTensorNdDescriptor, Handle, int, int, const int*, const int*)                          \
  X(cudnnDestroyTensorDescriptor, Handle)                                                          \
  X(cudnnCreateFilterDescriptor, Handle*)                                                          \
  X(cudnnSetFilterNdDescriptor, Handle, int, int, int, const int*)                                 \
  X(cudnnDestroyFilterDescriptor, Handle)                                                          \
  X(cudnnCreateConvolutionDescriptor, Handle*)                                                     \
  X(cudnnSetConvolutionNdDescriptor, Handle, int, const int*, const int*, const int*, int, int)    \
  X(cudnnSetConvolutionGroupCount, Handle, int)                                                    \
  X(cudnnSetConvolutionMathType, Handle, int)                                                      \
  X(cudnnDestroyConvolutionDescriptor, Handle)                                                     \
  X(cudnnGetConvolutionForwardAlgorithm_v7, Handle, Handle, Handle, Handle, Handle, int, int*,     \
    ConvolutionChoice*)                                                                            \
  X(cudnnGetConvolutionForwardWorkspaceSize, Handle, Handle, Handle, Handle, Handle, int, size_t*) \
  X(cudnnConvolutionForward, Handle, const void*, Handle, const void*, Handle, const void*,        \
    Handle, int, void*, size_t, const void*, Handle, void*)

#define GLOW_FUNCTION(name, ...) Status (*name)(__VA_ARGS__) = nullptr;
struct Driver {
  GLOW_DRIVER_FUNCTIONS(GLOW_FUNCTION)
};
struct Nvrtc {
  GLOW_NVRTC_FUNCTIONS(GLOW_FUNCTION)
};
struct Blas {
  GLOW_BLAS_FUNCTIONS(GLOW_FUNCTION)
};
struct Dnn {
  GLOW_DNN_FUNCTIONS(GLOW_FUNCTION)
};
#undef GLOW_FUNCTION

}  // namespace glow::cuda
