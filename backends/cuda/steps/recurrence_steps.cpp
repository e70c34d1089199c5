// Each time step is a kernel, or a product and a kernel, and a CUDA graph makes their launches
// cheap.
#include "backends/cuda/steps/bodies.h"
#include "backends/cuda/steps/step.h"
#include "torch_glow/kernels/cells.h"
#include "torch_glow/kernels/coordinates.h"

namespace glow::cuda {
namespace {

using enum ScalarOp;

// Up to this batch, each row reads the weights for itself, and one kernel does the whole step.
constexpr int64_t kFewRows = 8;
// Addresses are aligned alike after so many time steps, whose launches can then be repeated.
constexpr int64_t kPeriod = kVectorBytes / 4;

class Recurrence {
 public:
  explicit Recurrence(StepWriter& writer)
      : writer_(writer),
        cell_(writer.kernel.anchor->as<op::Recurrence>()->cell),
        shares_(writer.kernel.operands[0]),
        weights_(writer.kernel.operands[1]),
        result_(*writer.kernel.result),
        rows_(result_.type.shape[1]),
        gates_(gate_count(cell_)),
        width_(result_.type.shape[3]) {
    const Strides& strides = *weights_.strides;
    if (rows_ > kFewRows && width_ > 1 && (gates_ == 1 || strides[0] == width_ * strides[1])) {
      const TensorType type{result_.type.dtype, {rows_, gates_ * width_}};
      products_ = dense(writer.scratch(type.bytes()), type);
    }
  }

  void write() {
    std::vector<size_t> starts;
    for (int64_t time = 0; time < result_.type.shape[0]; ++time) {
      starts.push_back(writer_.steps.size());
      if (time <= kPeriod) {
        write_step(time);
        continue;
      }
      for (size_t i = starts[time - kPeriod]; i < starts[time - kPeriod + 1]; ++i) {
        Step step = writer_.steps[i];
        for (Step::Operand& operand : step.operands)
          operand.place.byte_offset += kPeriod * bytes_per_step_[operand.slot];
        writer_.steps.push_back(std::move(step));
      }
    }
  }

 private:
  Access at_time(const Access& tensor, int64_t time) {
    const int64_t bytes = (*tensor.strides)[0] * size_of(tensor.type.dtype);
    Access part{writer_.shifted(tensor.slot, time * bytes), tensor.type, tensor.strides};
    part.type.shape.erase(part.type.shape.begin());
    part.strides->erase(part.strides->begin());
    bytes_per_step_[part.slot] = bytes;
    return part;
  }

  void write_step(int64_t time) {
    const Access last = time == 0 ? writer_.kernel.operands[3] : at_time(result_, time - 1);
    const Access shares = at_time(shares_, time), next = at_time(result_, time);
    const DType dtype = result_.type.dtype;
    if (products_) {
      const Strides &state = *last.strides, &weights = *weights_.strides;
      write_matmul(
          writer_, {last.slot, {dtype, {rows_, width_}}, Strides{state[0], state[2]}},
          {weights_.slot, {dtype, {width_, gates_ * width_}}, Strides{weights[2], weights[1]}},
          storing_epilogue(*products_));
    }
    BodyBuilder b;
    const Sweep unit = sweep(b, {rows_, width_}), source = sweep(b, {products_ ? 1 : width_});
    b.body.outer = unit.loops;
    b.body.inner = source.loops;
    const Index &row = unit.at[0], &column = unit.at[1];
    const auto product = [&](int64_t gate) {
      if (products_) return load(b, *products_, {row, column + gate * width_});
      const InstrId h = load(b, last, {row, {}, source.at[0]});
      const InstrId term = b.apply(Mul, h, load(b, weights_, {{gate}, column, source.at[0]}));
      return source.loops.empty() ? term : b.reduce(Add, term);
    };
    std::vector<InstrId> input, recurrent;
    for (int64_t gate = 0; gate < gates_; ++gate) {
      input.push_back(load(b, shares, {row, {gate}, column}));
      const InstrId bias = load(b, writer_.kernel.operands[2], {{gate}, column});
      recurrent.push_back(b.apply(Add, product(gate), bias));
    }
    const InstrId last_state = load(b, last, {row, {state_count(cell_) - 1}, column});
    for (int64_t i = 0; InstrId state : next_states(b, cell_, input, recurrent, last_state))
      store(b, next, {row, {i++}, column}, state);
    writer_.launch(b.body);
  }

  StepWriter& writer_;
  op::Cell cell_;
  const Access &shares_, &weights_, &result_;
  int64_t rows_, gates_, width_;
  std::optional<Access> products_;
  std::map<int32_t, int64_t> bytes_per_step_;
};

}  // namespace

void write_recurrence(StepWriter& writer) { Recurrence(writer).write(); }

}  // namespace glow::cuda
