// Products through cuBLASLt. Its matrices are column-major, so it is given (A B)^T = B^T A^T.
#include <algorithm>

#include "backends/cuda/steps/library_steps.h"

namespace glow::cuda {
namespace {

// What NVIDIA recommends for Hopper. Only what the chosen algorithm needs is set aside.
constexpr size_t kMostWorkspaceBytes = 32 << 20;
// Batch axes that do not lie evenly apart take a call for each of their indices.
constexpr int64_t kMostCalls = 32;
constexpr int64_t kMostBatches = 65535;

// A bias for each column, and a matrix that lies as the result does. cuBLASLt's ReLU and GELU are
// not used: NaNs have to survive the first, and the second is an approximation.
struct Fusion {
  int32_t result = -1, bias = -1, residual = -1;
  int64_t pitch = 0;
};

std::optional<Fusion> match_epilogue(const Body& body, const StepWriter& writer) {
  if (body.stores.size() != 1) return std::nullopt;
  const Store& store = body.stores[0];
  const Loop rows = body.outer[0], columns = body.outer[1];
  const Index column = Index::of(columns.variable);
  Fusion fusion{.result = store.slot, .pitch = store.index.coefficient(rows.variable)};
  if (fusion.pitch < columns.extent ||
      store.index != Index::of(rows.variable) * fusion.pitch + column)
    return std::nullopt;
  InstrId id = store.value;
  while (body[id].is_apply(ScalarOp::Add)) {
    const auto [first, second, unused] = body[id].operands;
    const bool load_is_first = body[first].kind == Instr::Kind::Load;
    const Instr& addend = body[load_is_first ? first : second];
    if (addend.kind != Instr::Kind::Load || addend.operands[0] != kNoInstr) return std::nullopt;
    const bool is_bias =
        addend.index == column && writer.place(addend.slot).byte_offset % kVectorBytes == 0;
    int32_t& slot = is_bias ? fusion.bias : fusion.residual;
    if (slot >= 0 || (!is_bias && addend.index != store.index)) return std::nullopt;
    slot = addend.slot;
    id = load_is_first ? second : first;
  }
  return body[id].kind == Instr::Kind::Sum ? std::optional(fusion) : std::nullopt;
}

// An axis of the result, with how far each operand steps along it.
struct Axis {
  int64_t extent = 1, left = 0, right = 0;
};

// The axes before the columns, innermost first, with neighbours merged where they lie evenly apart.
// The first is the rows, and the second the batch.
std::vector<Axis> merged_axes(const Access& left, const Access& right) {
  const size_t row_axis = left.type.shape.size() - 2;
  std::vector<Axis> axes{{left.type.shape[row_axis], (*left.strides)[row_axis], 0}};
  for (size_t i = row_axis; i-- > 0;) {
    const Axis next{std::max(left.type.shape[i], right.type.shape[i]), (*left.strides)[i],
                    (*right.strides)[i]};
    Axis& last = axes.back();
    if (next.extent == 1) continue;
    if (last.extent == 1 && next.right == 0) {
      last = next;
    } else if (next.left == last.left * last.extent && next.right == last.right * last.extent) {
      last.extent *= next.extent;
    } else {
      axes.push_back(next);
    }
  }
  axes.resize(std::max<size_t>(axes.size(), 2));
  return axes;
}

struct Gemm {
  DType dtype = DType::F32;
  bool tf32 = false, right_is_transposed = false;
  Axis rows, batch;
  int64_t columns = 0, depth = 0, right_pitch = 0;
};

int real_type(DType dtype) {
  return dtype == DType::F16    ? kRealF16
         : dtype == DType::BF16 ? kRealBF16
         : dtype == DType::F32  ? kRealF32
                                : kRealF64;
}

class Matmul {
 public:
  Matmul(Gpu& gpu, const Gemm& gemm, const Fusion& fusion)
      : gpu_(gpu),
        is_double_(gemm.dtype == DType::F64),
        has_bias_(fusion.bias >= 0),
        has_residual_(fusion.residual >= 0) {
    const int sum = real_type(compute_type(gemm.dtype));
    const bool tf32 = gemm.tf32 && gemm.dtype == DType::F32;
    Handle made = nullptr;
    check(api_.cublasLtMatmulDescCreate(
        &made, is_double_ ? kComputeF64 : (tf32 ? kComputeTF32 : kComputeF32), sum));
    operation_.reset(made);
    if (gemm.right_is_transposed) set(kTransposeA, kTransposed);
    if (has_bias_) set(kEpilogue, kBiasEpilogue);

    const auto layout = [&](int type, int64_t rows, int64_t columns, int64_t pitch, int64_t step) {
      check(api_.cublasLtMatrixLayoutCreate(&made, type, rows, columns, pitch));
      Owned owned(made, api_.cublasLtMatrixLayoutDestroy);
      if (const auto count = static_cast<int32_t>(gemm.batch.extent); count > 1) {
        check(api_.cublasLtMatrixLayoutSetAttribute(made, kBatchCount, &count, sizeof count));
        check(api_.cublasLtMatrixLayoutSetAttribute(made, kBatchStride, &step, sizeof step));
      }
      return owned;
    };
    const int type = real_type(gemm.dtype);
    const auto [first, second] = gemm.right_is_transposed ? std::pair(gemm.depth, gemm.columns)
                                                          : std::pair(gemm.columns, gemm.depth);
    right_ = layout(type, first, second, gemm.right_pitch, gemm.batch.right);
    left_ = layout(type, gemm.depth, gemm.rows.extent, gemm.rows.left, gemm.batch.left);
    result_ =
        layout(sum, gemm.columns, gemm.rows.extent, fusion.pitch, gemm.rows.extent * fusion.pitch);
  }

  // The alignments in bytes are the right operand's, the left one's and the result's.
  bool choose_algorithm(const std::array<uint32_t, 3>& alignments) {
    Handle made = nullptr;
    check(api_.cublasLtMatmulPreferenceCreate(&made));
    const Owned preference(made, api_.cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](int attribute, auto value) {
      check(api_.cublasLtMatmulPreferenceSetAttribute(made, attribute, &value, sizeof value));
    };
    prefer(kMostWorkspace, kMostWorkspaceBytes);
    prefer(kAlignmentOfA, alignments[0]);
    prefer(kAlignmentOfB, alignments[1]);
    prefer(kAlignmentOfC, alignments[2]);
    prefer(kAlignmentOfD, alignments[2]);
    // The bias has no address yet, and the choice may depend on how it is aligned.
    if (has_bias_) set(kBiasPointer, kVectorBytes);
    const std::scoped_lock lock(gpu_.library_mutex);
    if (gpu_.blas == nullptr && api_.cublasLtCreate(&gpu_.blas) != 0) return false;
    int count = 0;
    return api_.cublasLtMatmulAlgoGetHeuristic(gpu_.blas, operation_.get(), right_.get(),
                                               left_.get(), result_.get(), result_.get(), made, 1,
                                               &choice_, &count) == 0 &&
           count > 0 && choice_.status == 0;
  }

  int64_t workspace_bytes() const { return static_cast<int64_t>(choice_.workspace_bytes); }

  // The left operand, the right one, the result, the workspace, then any bias and residual.
  void run(std::span<void* const> at, Handle stream) {
    const auto factor = [&](bool one) { return library_factor(one, is_double_); };
    const std::scoped_lock lock(gpu_.library_mutex);
    if (has_bias_) set(kBiasPointer, at[4]);
    check(api_.cublasLtMatmul(gpu_.blas, operation_.get(), factor(true), at[1], right_.get(), at[0],
                              left_.get(), factor(has_residual_), has_residual_ ? at.back() : at[2],
                              result_.get(), at[2], result_.get(), choice_.algorithm.data(), at[3],
                              choice_.workspace_bytes, stream));
  }

 private:
  static void check(Status status) { check_library(status, "multiply with cuBLASLt"); }

  template <typename T>
  void set(int attribute, T value) {
    check(api_.cublasLtMatmulDescSetAttribute(operation_.get(), attribute,
                                              static_cast<const void*>(&value), sizeof(T)));
  }

  const Blas& api_ = *blas();
  Gpu& gpu_;
  bool is_double_, has_bias_, has_residual_;
  Owned operation_{nullptr, api_.cublasLtMatmulDescDestroy};
  Owned left_{nullptr, nullptr}, right_{nullptr, nullptr}, result_{nullptr, nullptr};
  MatmulChoice choice_;
};

// Gives the slot of the results, which is a new one unless the epilogue is `fused`.
std::optional<int32_t> write_calls(StepWriter& writer, const Gemm& gemm,
                                   std::span<const Axis> outer, int32_t left, int32_t right,
                                   std::optional<Fusion> fused) {
  Fusion fusion = fused.value_or(Fusion{.pitch = gemm.columns});
  const int64_t size = size_of(gemm.dtype), sum_size = size_of(compute_type(gemm.dtype));
  const int64_t result_step = gemm.batch.extent * gemm.rows.extent * fusion.pitch * sum_size;
  std::vector<std::array<int64_t, 3>> offsets(1);
  for (const Axis& axis : outer) {
    const size_t count = offsets.size();
    for (size_t i = count; i < count * axis.extent; ++i) {
      offsets.push_back({offsets[i - count][0] + axis.right * size,
                         offsets[i - count][1] + axis.left * size,
                         std::ssize(offsets) * result_step});
    }
  }
  const auto start = [&](int32_t slot) { return slot < 0 ? 0 : writer.place(slot).byte_offset; };
  const std::array starts{start(right), start(left), start(fusion.result) | start(fusion.residual)};
  std::array<uint32_t, 3> alignments{};
  for (size_t i = 0; i < alignments.size(); ++i) {
    int64_t bits = starts[i] | kVectorBytes;
    for (const auto& each : offsets) bits |= each[i];
    alignments[i] = static_cast<uint32_t>(bits & -bits);
  }
  const auto matmul = std::make_shared<Matmul>(writer.context.gpu, gemm, fusion);
  if (!matmul->choose_algorithm(alignments)) return std::nullopt;

  if (!fused) fusion.result = writer.scratch(std::ssize(offsets) * result_step);
  const int32_t workspace = writer.scratch(matmul->workspace_bytes());
  // A recurrence tells by its slots what moves with time, so a single call keeps them.
  const auto moved = [&](int32_t slot, int64_t bytes) {
    return bytes == 0 ? slot : writer.shifted(slot, bytes);
  };
  for (const auto& [right_offset, left_offset, result_offset] : offsets) {
    std::vector<Step::Operand> operands{{moved(left, left_offset)},
                                        {moved(right, right_offset)},
                                        {moved(fusion.result, result_offset), true},
                                        {workspace, true}};
    if (fusion.bias >= 0) operands.push_back({fusion.bias});
    if (fusion.residual >= 0) operands.push_back({moved(fusion.residual, result_offset)});
    writer.call("cuBLASLt", std::move(operands),
                [matmul](std::span<void* const> at, Handle stream) { matmul->run(at, stream); });
  }
  return fusion.result;
}

}  // namespace

bool write_blas_product(StepWriter& writer, const Access& left, const Access& right,
                        const Body& epilogue, bool tf32) {
  const std::vector<Axis> axes = merged_axes(left, right);
  const Strides& strides = *right.strides;
  const bool transposed = strides.back() != 1;
  const Gemm gemm{left.type.dtype,
                  tf32,
                  transposed,
                  axes[0],
                  axes[1],
                  right.type.shape.back(),
                  left.type.shape.back(),
                  strides.end()[transposed ? -1 : -2]};
  const std::span outer = std::span(axes).subspan(2);
  int64_t calls = 1;
  for (const Axis& axis : outer) calls *= axis.extent;
  const bool suits =
      gemm.rows.left >= gemm.depth &&
      gemm.right_pitch >= (transposed ? gemm.depth : gemm.columns) &&
      (!transposed || strides.end()[-2] == 1) && std::min(gemm.batch.left, gemm.batch.right) >= 0 &&
      std::max({gemm.rows.extent, gemm.rows.left, gemm.columns, gemm.right_pitch}) <= INT32_MAX &&
      gemm.batch.extent <= kMostBatches && calls <= kMostCalls;
  if (!suits || blas() == nullptr) return false;

  const std::optional<Fusion> fusion = match_epilogue(epilogue, writer);
  if (fusion && write_calls(writer, gemm, outer, left.slot, right.slot, fusion)) return true;
  const auto sums = write_calls(writer, gemm, outer, left.slot, right.slot, std::nullopt);
  if (sums) writer.launch(with_stored_sums(epilogue, *sums, compute_type(gemm.dtype)));
  return sums.has_value();
}

}  // namespace glow::cuda
