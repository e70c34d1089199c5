// Convolutions through cuDNN, with channels last.
#include <algorithm>

#include "backends/cuda/steps/library_steps.h"
#include "torch_glow/kernels/layouts.h"

namespace glow::cuda {
namespace {

constexpr size_t kMostWorkspaceBytes = 256 << 20;

// cuDNN has no convolution along one axis, so such a one gains a first axis of `filler`.
std::vector<int> widened(const Shape& values, size_t leading, int filler) {
  std::vector<int> result(values.begin(), values.end());
  if (values.size() == leading + 1) result.insert(result.end() - 1, filler);
  return result;
}

// cuDNN answers in its operands' type. For half ones, that has to be all that the epilogue sees.
bool rounds_sums_to(DType dtype, const Body& epilogue) {
  const auto is_sum = [&](InstrId id) {
    return id != kNoInstr && epilogue[id].kind == Instr::Kind::Sum;
  };
  return std::ranges::none_of(epilogue.stores, is_sum, &Store::value) &&
         std::ranges::all_of(epilogue.instrs, [&](const Instr& instr) {
           return std::ranges::none_of(instr.operands, is_sum) ||
                  (instr.is_apply(ScalarOp::Cast) && instr.dtype == dtype);
         });
}

class Convolution {
 public:
  Convolution(Gpu& gpu, const Kernel& kernel)
      : gpu_(gpu), dtype_(kernel.operands[0].type.dtype), is_double_(dtype_ == DType::F64) {
    const int sum = is_double_ ? kDnnF64 : kDnnF32;
    const int type = dtype_ == DType::F16 ? kDnnF16 : (dtype_ == DType::BF16 ? kDnnBF16 : sum);
    const auto make = [](Owned& owner, Status (*create)(Handle*)) {
      Handle made = nullptr;
      check(create(&made));
      owner.reset(made);
      return made;
    };
    const auto describe = [&](Owned& owner, const Shape& shape) {
      const std::vector<int> extents = widened(shape, 2, 1);
      const int rank = static_cast<int>(extents.size());
      const Strides dense = dense_strides({extents.begin(), extents.end()}, channels_last(rank));
      const std::vector<int> strides(dense.begin(), dense.end());
      return api_.cudnnSetTensorNdDescriptor(make(owner, api_.cudnnCreateTensorDescriptor), type,
                                             rank, extents.data(), strides.data()) == 0;
    };
    const op::Conv& conv = *kernel.anchor->as<op::Conv>();
    Shape weights = kernel.operands[1].type.shape;
    const int64_t groups = weights[0];
    weights.erase(weights.begin());
    weights[0] *= groups;
    const std::vector<int> filters = widened(weights, 2, 1);
    const int rank = static_cast<int>(filters.size());
    is_described_ =
        describe(image_, kernel.operands[0].type.shape) &&
        describe(result_, kernel.anchor->type.shape) &&
        api_.cudnnSetFilterNdDescriptor(make(filters_, api_.cudnnCreateFilterDescriptor), type,
                                        kChannelsLast, rank, filters.data()) == 0 &&
        api_.cudnnSetConvolutionNdDescriptor(
            make(operation_, api_.cudnnCreateConvolutionDescriptor), rank - 2,
            widened(conv.pad_before, 0, 0).data(), widened(conv.stride, 0, 1).data(),
            widened(conv.dilation, 0, 1).data(), kCrossCorrelation, sum) == 0 &&
        api_.cudnnSetConvolutionGroupCount(operation_.get(), static_cast<int>(groups)) == 0;
  }

  // Takes the first of cuDNN's suggestions that sums plain products: its Winograd and Fourier
  // algorithms spread NaNs and rounding errors over their tiles.
  bool choose_algorithm(bool tf32) {
    const std::scoped_lock lock(gpu_.library_mutex);
    if (!is_described_ || (gpu_.dnn == nullptr && api_.cudnnCreate(&gpu_.dnn) != 0)) return false;
    // The default is TF32 where that is faster.
    const int math =
        is_half(dtype_) ? kTensorMath : (tf32 || is_double_ ? kDefaultMath : kExactMath);
    check(api_.cudnnSetConvolutionMathType(operation_.get(), math));
    std::array<ConvolutionChoice, 16> choices;
    int count = 0;
    if (api_.cudnnGetConvolutionForwardAlgorithm_v7(gpu_.dnn, image_.get(), filters_.get(),
                                                    operation_.get(), result_.get(), choices.size(),
                                                    &count, choices.data()) != 0) {
      return false;
    }
    for (const ConvolutionChoice& choice : std::span(choices).first(count)) {
      algorithm_ = choice.algorithm;
      if (choice.status == 0 &&
          (algorithm_ == kImplicitGemm || algorithm_ == kIndexedImplicitGemm) &&
          api_.cudnnGetConvolutionForwardWorkspaceSize(gpu_.dnn, image_.get(), filters_.get(),
                                                       operation_.get(), result_.get(), algorithm_,
                                                       &workspace_bytes_) == 0 &&
          workspace_bytes_ <= kMostWorkspaceBytes) {
        return true;
      }
    }
    return false;
  }

  int64_t workspace_bytes() const { return static_cast<int64_t>(workspace_bytes_); }

  // The image, the filters, the result and the workspace.
  void run(std::span<void* const> at, Handle stream) const {
    const std::scoped_lock lock(gpu_.library_mutex);
    check(api_.cudnnSetStream(gpu_.dnn, stream));
    check(api_.cudnnConvolutionForward(gpu_.dnn, library_factor(true, is_double_), image_.get(),
                                       at[0], filters_.get(), at[1], operation_.get(), algorithm_,
                                       at[3], workspace_bytes_, library_factor(false, is_double_),
                                       result_.get(), at[2]));
  }

 private:
  static void check(Status status) { check_library(status, "convolve with cuDNN"); }

  const Dnn& api_ = *dnn();
  Gpu& gpu_;
  DType dtype_;
  bool is_double_, is_described_ = false;
  Owned image_{nullptr, api_.cudnnDestroyTensorDescriptor};
  Owned result_{nullptr, api_.cudnnDestroyTensorDescriptor};
  Owned filters_{nullptr, api_.cudnnDestroyFilterDescriptor};
  Owned operation_{nullptr, api_.cudnnDestroyConvolutionDescriptor};
  int algorithm_ = 0;
  size_t workspace_bytes_ = 0;
};

}  // namespace

bool write_dnn_convolution(StepWriter& writer) {
  const Kernel& kernel = writer.kernel;
  const op::Conv& conv = *kernel.anchor->as<op::Conv>();
  const Access &image = kernel.operands[0], &filters = kernel.operands[1];
  const TensorType& result = kernel.anchor->type;
  const auto suits = [&](const Access& tensor, int64_t channel_axis) {
    const Shape& shape = tensor.type.shape;
    Axes order = all_axes(tensor.type.rank());
    std::rotate(order.begin() + channel_axis, order.begin() + channel_axis + 1, order.end());
    return same_placement(shape, *tensor.strides, dense_strides(shape, order)) &&
           numel(shape) <= INT32_MAX && writer.place(tensor.slot).byte_offset % kVectorBytes == 0;
  };
  const DType dtype = image.type.dtype;
  if ((is_half(dtype) && !rounds_sums_to(dtype, kernel.body)) ||
      conv.pad_before != conv.pad_after || !suits(image, 1) || !suits(filters, 2) ||
      numel(result.shape) > INT32_MAX || dnn() == nullptr) {
    return false;
  }
  const auto convolution = std::make_shared<Convolution>(writer.context.gpu, kernel);
  if (!convolution->choose_algorithm(writer.context.placement.tf32_conv)) return false;
  const int32_t sums = writer.scratch(numel(result.shape) * size_of(dtype));
  const int32_t workspace = writer.scratch(convolution->workspace_bytes());
  writer.call(
      "cuDNN", {{image.slot}, {filters.slot}, {sums, true}, {workspace, true}},
      [convolution](std::span<void* const> at, Handle stream) { convolution->run(at, stream); });
  writer.launch(with_stored_sums(kernel.body, sums, dtype));
  return true;
}

}  // namespace glow::cuda
