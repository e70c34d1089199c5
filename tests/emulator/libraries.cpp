// cuBLASLt and cuDNN as plain loops, which hold their callers to the rules in NVIDIA's manuals.
#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "tests/emulator/memory.h"
#include "tests/emulator/stream.h"
#include "torch_glow/ir/error.h"

namespace glow::emulator {
namespace {

using namespace cuda;

constexpr size_t kWorkspaceBytes = 1000;
constexpr Status kNotSupported = 15;

// Any descriptor.
struct Object {
  int type = 0, compute = 0;
  std::vector<int64_t> extents, strides, padding, dilation;
  std::map<int, int64_t> attributes;
  int groups = 1;

  int64_t get(int attribute, int64_t otherwise = 0) const {
    return attributes.contains(attribute) ? attributes.at(attribute) : otherwise;
  }
};

Object& object(Handle handle) { return *static_cast<Object*>(handle); }

Status create(Handle* handle, Object value = {}) {
  *handle = new Object(std::move(value));
  return 0;
}

Status destroy(Handle handle) {
  delete &object(handle);
  return 0;
}

Status set(Handle handle, int attribute, const void* value, size_t bytes, bool is_wide) {
  if (bytes != (is_wide ? 8 : 4)) return kNotSupported;
  std::memcpy(&(object(handle).attributes[attribute] = 0), value, bytes);
  return 0;
}

int64_t size_of(int type) { return type == kRealF64 ? 8 : type == kRealF32 ? 4 : 2; }

double read(const void* data, int type, int64_t i, bool tf32 = false) {
  if (type == kRealF64) return static_cast<const double*>(data)[i];
  if (type != kRealF32)
    return (type == kRealF16 ? from_f16 : from_bf16)(static_cast<const uint16_t*>(data)[i]);
  const float value = static_cast<const float*>(data)[i];
  return tf32 ? to_tf32(value) : value;
}

void write(void* data, int type, int64_t i, double value) {
  if (type == kRealF64) {
    static_cast<double*>(data)[i] = value;
  } else if (type == kRealF32) {
    static_cast<float*>(data)[i] = static_cast<float>(value);
  } else {
    static_cast<uint16_t*>(data)[i] =
        (type == kRealF16 ? to_f16 : to_bf16)(static_cast<float>(value));
  }
}

void expect_usable(const void* data, int64_t bytes, uint64_t alignment) {
  expect_allocated(data, bytes);
  ensure(std::bit_cast<uint64_t>(data) % alignment == 0, "a library's operand is misaligned");
}

void use_workspace(void* workspace, size_t bytes) {
  ensure(bytes >= kWorkspaceBytes, "a workspace is too small");
  expect_usable(workspace, kWorkspaceBytes, 256);
  std::memset(workspace, 0xff, kWorkspaceBytes);
}

double dot(const double* a, const double* b, int64_t count) {
  return std::transform_reduce(a, a + count, b, 0.0);
}

struct Matrix {
  Object layout;
  const void* data = nullptr;

  int64_t index(int64_t batch, int64_t row, int64_t column) const {
    return batch * layout.get(kBatchStride) + row + column * layout.strides[0];
  }
  void expect_aligned(uint64_t alignment) const {
    const int64_t last =
        index(layout.get(kBatchCount, 1) - 1, layout.extents[0] - 1, layout.extents[1] - 1);
    expect_usable(data, (last + 1) * size_of(layout.type), alignment);
  }
  // Line after line, along the columns or else along the rows.
  std::vector<double> lines(int64_t batch, bool are_columns, bool tf32) const {
    std::vector<double> values;
    const int64_t start = index(batch, 0, 0), pitch = layout.strides[0];
    for (int64_t i = 0; i < layout.extents[are_columns]; ++i) {
      for (int64_t k = 0; k < layout.extents[!are_columns]; ++k)
        values.push_back(
            read(data, layout.type, start + (are_columns ? k + i * pitch : i + k * pitch), tf32));
    }
    return values;
  }
};

void multiply(const Object& operation, double beta, const std::array<Matrix, 4>& matrices) {
  const auto& [a, b, c, d] = matrices;
  const bool transposed = operation.get(kTransposeA) == kTransposed;
  const int64_t rows = d.layout.extents[0], columns = d.layout.extents[1],
                depth = b.layout.extents[0];
  ensure(a.layout.extents[transposed] == rows && a.layout.extents[!transposed] == depth &&
             b.layout.extents[1] == columns && a.layout.type == b.layout.type &&
             d.layout.type == operation.type,
         "the matrices do not fit");
  const void* bias = nullptr;
  if (operation.get(kEpilogue) == kBiasEpilogue) {
    bias = std::bit_cast<const void*>(operation.get(kBiasPointer));
    expect_usable(bias, rows * size_of(operation.type), 16);
  }
  for (int64_t batch = 0; batch < d.layout.get(kBatchCount, 1); ++batch) {
    const bool tf32 = operation.compute == kComputeTF32;
    const std::vector<double> left = a.lines(batch, transposed, tf32),
                              right = b.lines(batch, true, tf32);
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t start = d.index(batch, 0, j);
      for (int64_t i = 0; i < rows; ++i) {
        double sum = dot(&left[i * depth], &right[j * depth], depth);
        if (beta != 0) sum += beta * read(c.data, operation.type, start + i);
        if (bias != nullptr) sum += read(bias, operation.type, i);
        write(const_cast<void*>(d.data), operation.type, start + i, sum);
      }
    }
  }
}

int64_t product_of(const std::vector<int64_t>& extents, size_t first = 0) {
  return std::accumulate(extents.begin() + first, extents.end(), int64_t{1}, std::multiplies<>());
}

void convolve(const Object& conv, const Object& image, const void* x, const Object& filters,
              const void* w, const Object& result, void* y) {
  // cuDNN's other types have the numbers of cuBLASLt's.
  const int type = image.type == kDnnBF16 ? kRealBF16 : image.type;
  for (const auto& [tensor, data] : {std::pair(&image, x), {&filters, w}, {&result, y}})
    expect_usable(data, product_of(tensor->extents) * size_of(type), 16);
  const bool tf32 = conv.compute != kExactMath;
  const int64_t channels = filters.extents[1], depth = product_of(filters.extents, 1);
  const int64_t pixels = product_of(result.extents, 2),
                per_group = filters.extents[0] / conv.groups;
  std::vector<double> weights(product_of(filters.extents)), window(depth);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = read(w, type, i, tf32);
  for (int64_t n = 0; n < result.extents[0] * conv.groups * pixels; ++n) {
    const int64_t group = n / pixels % conv.groups, item = n / pixels / conv.groups;
    int64_t target = 0;
    for (int64_t tap = 0; tap < depth / channels; ++tap) {
      int64_t source = item * image.strides[0], pixel = n % pixels, rest = tap;
      target = item * result.strides[0];
      bool inside = true;
      for (size_t axis = image.extents.size(); axis-- > 2;) {
        const int64_t place = pixel % result.extents[axis];
        const int64_t at = place * conv.strides[axis - 2] - conv.padding[axis - 2] +
                           rest % filters.extents[axis] * conv.dilation[axis - 2];
        inside &= at >= 0 && at < image.extents[axis];
        source += at * image.strides[axis];
        target += place * result.strides[axis];
        pixel /= result.extents[axis];
        rest /= filters.extents[axis];
      }
      for (int64_t c = 0; c < channels; ++c) {
        window[tap * channels + c] =
            inside ? read(x, type, source + (group * channels + c) * image.strides[1], tf32) : 0;
      }
    }
    for (int64_t o = group * per_group; o < (group + 1) * per_group; ++o)
      write(y, type, target + o * result.strides[1],
            dot(window.data(), &weights[o * depth], depth));
  }
}

}  // namespace

GLOW_EXPORT Status cublasLtCreate(Handle* handle) { return create(handle); }
GLOW_EXPORT Status cublasLtMatmulDescCreate(Handle* handle, int compute, int scale) {
  return create(handle, {scale, compute});
}
GLOW_EXPORT Status cublasLtMatmulDescSetAttribute(Handle handle, int which, const void* value,
                                                  size_t bytes) {
  return set(handle, which, value, bytes, which == kBiasPointer);
}
GLOW_EXPORT Status cublasLtMatrixLayoutCreate(Handle* handle, int type, uint64_t rows,
                                              uint64_t columns, int64_t pitch) {
  const std::vector extents{static_cast<int64_t>(rows), static_cast<int64_t>(columns)};
  return pitch >= extents[0] ? create(handle, {type, 0, extents, {pitch}}) : kNotSupported;
}
GLOW_EXPORT Status cublasLtMatrixLayoutSetAttribute(Handle handle, int which, const void* value,
                                                    size_t bytes) {
  return set(handle, which, value, bytes, which == kBatchStride);
}
GLOW_EXPORT Status cublasLtMatmulPreferenceCreate(Handle* handle) { return create(handle); }
GLOW_EXPORT Status cublasLtMatmulPreferenceSetAttribute(Handle handle, int which, const void* value,
                                                        size_t bytes) {
  return set(handle, which, value, bytes, which == kMostWorkspace);
}
GLOW_EXPORT Status cublasLtMatmulDescDestroy(Handle handle) { return destroy(handle); }
GLOW_EXPORT Status cublasLtMatrixLayoutDestroy(Handle handle) { return destroy(handle); }
GLOW_EXPORT Status cublasLtMatmulPreferenceDestroy(Handle handle) { return destroy(handle); }

// The algorithm relies on all the alignment that it was promised.
GLOW_EXPORT Status cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle,
                                                  Handle preference, int, MatmulChoice* choice,
                                                  int* count) {
  if (glow_emulator_controls()->refuse_library_work) return kNotSupported;
  *choice = {{}, kWorkspaceBytes};
  for (int i = 0; i < 4; ++i) choice->algorithm[i] = object(preference).get(kAlignmentOfA + i, 256);
  *count = 1;
  return 0;
}
GLOW_EXPORT Status cublasLtMatmul(Handle, Handle operation, const void* alpha, const void* a,
                                  Handle a_layout, const void* b, Handle b_layout, const void* beta,
                                  const void* c, Handle c_layout, void* d, Handle d_layout,
                                  const void* algorithm, void* workspace, size_t bytes,
                                  Handle stream) {
  ++glow_emulator_controls()->library_calls;
  return guarded([&] {
    const Object described = object(operation);
    ensure(read(alpha, described.type, 0) == 1, "alpha is not 1");
    const std::array matrices{Matrix{object(a_layout), a}, Matrix{object(b_layout), b},
                              Matrix{object(c_layout), c}, Matrix{object(d_layout), d}};
    const auto alignments = *static_cast<const std::array<uint64_t, 8>*>(algorithm);
    // Like a product whose depth is split, it is two nodes in a graph.
    enqueue(stream, [=] { use_workspace(workspace, bytes); });
    enqueue(stream, [=, factor = read(beta, described.type, 0)] {
      for (size_t i = 0; i < matrices.size(); ++i) matrices[i].expect_aligned(alignments[i]);
      multiply(described, factor, matrices);
    });
  });
}

GLOW_EXPORT Status cudnnCreate(Handle* handle) { return create(handle); }
GLOW_EXPORT Status cudnnSetStream(Handle handle, Handle stream) {
  return set(handle, 0, static_cast<const void*>(&stream), 8, true);
}
GLOW_EXPORT Status cudnnCreateTensorDescriptor(Handle* handle) { return create(handle); }
GLOW_EXPORT Status cudnnCreateFilterDescriptor(Handle* handle) { return create(handle); }
GLOW_EXPORT Status cudnnCreateConvolutionDescriptor(Handle* handle) { return create(handle); }
GLOW_EXPORT Status cudnnDestroyTensorDescriptor(Handle handle) { return destroy(handle); }
GLOW_EXPORT Status cudnnDestroyFilterDescriptor(Handle handle) { return destroy(handle); }
GLOW_EXPORT Status cudnnDestroyConvolutionDescriptor(Handle handle) { return destroy(handle); }
GLOW_EXPORT Status cudnnSetTensorNdDescriptor(Handle handle, int type, int rank, const int* extents,
                                              const int* strides) {
  object(handle) = {type, 0, {extents, extents + rank}, {strides, strides + rank}};
  return rank >= 4 ? 0 : kNotSupported;
}
GLOW_EXPORT Status cudnnSetFilterNdDescriptor(Handle handle, int type, int format, int rank,
                                              const int* extents) {
  object(handle) = {type, 0, {extents, extents + rank}};
  return format == kChannelsLast ? 0 : kNotSupported;
}
GLOW_EXPORT Status cudnnSetConvolutionNdDescriptor(Handle handle, int rank, const int* padding,
                                                   const int* strides, const int* dilation,
                                                   int mode, int type) {
  object(handle) = {type,
                    kDefaultMath,
                    {},
                    {strides, strides + rank},
                    {padding, padding + rank},
                    {dilation, dilation + rank}};
  return mode == kCrossCorrelation ? 0 : kNotSupported;
}
GLOW_EXPORT Status cudnnSetConvolutionGroupCount(Handle handle, int groups) {
  object(handle).groups = groups;
  return 0;
}
GLOW_EXPORT Status cudnnSetConvolutionMathType(Handle handle, int math) {
  object(handle).compute = math;
  return 0;
}
// Winograd's algorithm comes first, and must be passed over.
GLOW_EXPORT Status cudnnGetConvolutionForwardAlgorithm_v7(Handle, Handle, Handle, Handle, Handle,
                                                          int, int* count,
                                                          ConvolutionChoice* choices) {
  choices[0] = {6};
  choices[1] = {kIndexedImplicitGemm};
  *count = glow_emulator_controls()->refuse_library_work ? 1 : 2;
  return 0;
}
GLOW_EXPORT Status cudnnGetConvolutionForwardWorkspaceSize(Handle, Handle, Handle, Handle, Handle,
                                                           int, size_t* bytes) {
  *bytes = kWorkspaceBytes;
  return 0;
}
GLOW_EXPORT Status cudnnConvolutionForward(Handle handle, const void* alpha, Handle image,
                                           const void* x, Handle filters, const void* w,
                                           Handle conv, int algorithm, void* workspace,
                                           size_t bytes, const void* beta, Handle result, void* y) {
  ++glow_emulator_controls()->library_calls;
  return guarded([&] {
    const int type = object(conv).type;
    ensure(
        algorithm == kIndexedImplicitGemm && read(alpha, type, 0) == 1 && read(beta, type, 0) == 0,
        "a convolution has the wrong algorithm or factors");
    enqueue(
        std::bit_cast<Handle>(object(handle).get(0)),
        [=, described = std::array{object(conv), object(image), object(filters), object(result)}] {
          use_workspace(workspace, bytes);
          convolve(described[0], described[1], x, described[2], w, described[3], y);
        });
  });
}

}  // namespace glow::emulator
