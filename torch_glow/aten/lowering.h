// Turns a sequence of ATen calls into a graph, following eager PyTorch's dtypes, strides, views and
// in-place writes. It knows nothing of where the calls come from.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "torch_glow/ir/graph.h"

namespace glow::aten {

// A tensor of one Lowering. Two equal handles are the same tensor object in eager.
struct Tensor {
  int32_t id = -1;
  bool operator==(const Tensor&) const = default;
};

struct None {};

struct Device {
  std::string type;  // "cpu", "cuda", ...
  int64_t index = -1;
};

struct Call;
// The contents of one of PyTorch's packed objects, read like a call's arguments. See packed.h.
using Record = std::shared_ptr<const Call>;

// ScalarType, Layout and MemoryFormat arguments are c10's integers. Lists and tuples are vectors.
struct Argument {
  std::variant<None, bool, int64_t, double, std::string, Device, Tensor, std::vector<Argument>,
               Record>
      held;
};

struct Call {
  std::string_view op;        // "aten::add_"
  std::string_view overload;  // "Tensor", or empty
  // Every argument of the schema, in order, with the schema's names beside them.
  std::vector<Argument> arguments;
  std::vector<std::string_view> names;
  Origin origin = kNoOrigin;
};

// Whether some calls of this operator can be lowered. A rule may still decline a given call.
bool has_rule(std::string_view op, std::string_view overload);

// Where a tensor that leaves the group lives.
struct Result {
  enum class Storage : uint8_t { Output, Input };
  struct View {
    Shape shape;
    Strides strides;
    int64_t offset = 0;  // In elements, from the first element of the storage's tensor.
  };

  Storage storage = Storage::Output;
  int64_t index = 0;         // Of the graph's output, or of the input.
  std::optional<View> view;  // Without one, the result is that very tensor.
};

// After a successful run, the input is overwritten with a graph output of its type.
struct WriteBack {
  int64_t input = 0, output = 0;
};

// A graph output that holds the codes of a quantized tensor.
struct QuantizedOutput {
  // A number, or else a tensor: of F64 for the scale and of I64 for the zero point.
  using Parameter = std::variant<Scalar, Result>;

  int64_t output = 0;
  Parameter scale, zero_point;
  std::optional<int64_t> axis;  // If there are parameters for each channel.
};

struct Lowered {
  Graph graph;
  std::vector<QuantizedOutput> quantized;
  std::vector<Result> results;
  // The graph takes inputs to be disjoint in memory. When there are write-backs, the caller checks
  // on each call that no written input overlaps another input, or itself.
  std::vector<WriteBack> write_backs;
};

// A convolution in three dimensions, as PyTorch's operator takes it.
struct VolumeConvolution {
  DType dtype;
  Shape input, weight, stride, padding, dilation, output_padding;
  int64_t groups;
  bool transposed;
};

// Global state of PyTorch's that results depend on.
struct Environment {
  DType default_dtype = DType::F32;
  Device device{"cpu"};
  bool qnnpack = false;  // It is the engine of the quantized operators.
  // The scales and biases of row-wise quantized tables are rounded to F16, and saturate there.
  bool fused_to_fp16 = false, clip_fp16 = false;
  // Whether `quantize_per_tensor` adds the zero point first, in which PyTorch's builds differ.
  bool (*shifts_before_rounding)() = nullptr;
  // Whether eager gives it to oneDNN, which depends on the sizes, the dtype and the processor.
  bool (*uses_onednn)(const VolumeConvolution&) = nullptr;
};

class Lowering {
 public:
  explicit Lowering(Environment environment = {});
  ~Lowering();

  // `index` is the position of its pointer among the inputs of a run.
  Tensor input(int64_t index, TensorType type, Strides strides, Binding binding);
  // A 0-dim tensor whose value is known now, so that sizes may depend on it. `wrapped` marks a
  // Python number that PyTorch wrapped in a tensor, which promotes as the number does.
  Tensor known(Scalar value, DType dtype, bool wrapped);

  // Makes `codes` a quantized tensor, with parameters as in QuantizedOutput.
  void set_quantization(Tensor codes, Tensor scale, Tensor zero_point, std::optional<int64_t> axis);

  const Shape& shape(Tensor tensor) const;
  const Strides& strides(Tensor tensor) const;

  // The call's results, one for each that its schema returns. Throws Unsupported with the reason,
  // also for every call that eager answers with an exception.
  std::vector<Argument> apply(const Call& call);

  Lowered finish(std::span<const Tensor> results);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace glow::aten
