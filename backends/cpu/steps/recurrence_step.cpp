// A recurrent layer. Each worker keeps the weights of its share of the units in its own cache, and
// all meet once per time step.
#include "backends/cpu/steps/tiles.h"
#include "torch_glow/kernels/body_builder.h"
#include "torch_glow/kernels/cells.h"

namespace glow::cpu {
namespace {

// A time step with less work than this takes longer to hand between cores than to do.
constexpr int64_t kLeastSharedCycles = 5000;

enum CellSlot : uint8_t { kInput, kProducts, kBias, kPrevious, kNext, kCellSlots };

// The strides of a tensor [rows, parts, units], whose units are side by side.
struct Parts {
  int64_t row = 0, part = 0;
};

Parts parts_of(const Access& access) {
  const Strides& strides = access.strides.value();
  return {strides.size() > 2 ? strides.end()[-3] : 0, strides.end()[-2]};
}

Body cell_body(const Kernel& kernel, int64_t padded_units, Parts previous) {
  const Node& node = kernel.anchor.value();
  const op::Cell cell = node.as<op::Recurrence>()->cell;
  const DType dtype = node.type.dtype;
  BodyBuilder b;
  b.body.outer = {b.variable(kTileRows), b.variable(node.type.shape.back())};
  const auto at = [&](Parts parts, int64_t part) {
    return Index::of(b.body.outer[0].variable) * parts.row + Index::of(b.body.outer[1].variable) +
           part * parts.part;
  };
  std::vector<InstrId> input, recurrent;
  for (int64_t gate = 0; gate < gate_count(cell); ++gate) {
    input.push_back(b.load(kInput, dtype, at(parts_of(kernel.operands[0]), gate)));
    const InstrId product =
        b.load(kProducts, dtype, at({gate_count(cell) * padded_units, padded_units}, gate));
    const InstrId bias = b.load(kBias, dtype, at(parts_of(kernel.operands[2]), gate));
    recurrent.push_back(b.apply(ScalarOp::Add, product, bias));
  }
  const InstrId last_state = b.load(kPrevious, dtype, at(previous, state_count(cell) - 1));
  for (int64_t part = 0; InstrId state : next_states(b, cell, input, recurrent, last_state))
    b.store(kNext, at(parts_of(kernel.result.value()), part++), state);
  return without_dead_instrs(b.body);
}

class RecurrenceStep final : public Step {
 public:
  RecurrenceStep(const Kernel& kernel, const StepContext& context)
      : input_(kernel.operands[0]),
        first_(kernel.operands[3]),
        result_(kernel.result.value()),
        dtype_(result_.type.dtype),
        tiles_{result_.type.shape[1]},
        gates_(input_.type.shape[2]),
        units_(input_.type.shape[3]),
        panel_(context.jit.target.panel(dtype_)),
        panels_(ceil_div(units_, panel_)),
        panel_bytes_(context.jit.target.panel_bytes()),
        pairs_(kernel.operands[1].type.dtype == DType::BF16),
        depth_(pairs_ ? ceil_div(units_, 2) : units_),
        round_(context.jit, dtype_, kernel.operands[1].type.dtype, units_),
        products_(context.jit, dtype_, tiles_, units_, {.bf16_pairs = pairs_}),
        first_cell_(context, cell_body(kernel, panels_ * panel_, parts_of(first_)), dtype_, units_),
        cell_(context, cell_body(kernel, panels_ * panel_, parts_of(result_)), dtype_, units_) {
    const int64_t step_cycles =
        product_cycles(context.jit.target, dtype_, tiles_.rows, gates_ * units_, depth_ + 24);
    cycles = result_.type.shape[0] * step_cycles;
    rounded_start_ = kTileRows * gates_ * panels_ * panel_bytes_;
    scratch_bytes = rounded_start_ + kTileRows * round_.scratch_per_row();
    // Rows are independent, and need no meeting, if each worker can have the weights to itself.
    const bool by_rows = tiles_.count() > 1 && gates_ * panels_ * depth_ * panel_bytes_ <=
                                                   context.jit.target.l2_bytes / 2;
    if (!by_rows && step_cycles >= kLeastSharedCycles) phases = result_.type.shape[0];
  }

  void run(const Worker& worker) const override {
    const bool by_units = phases > 1;
    const Range panels = by_units ? worker.share(panels_) : Range{0, panels_};
    const Range tiles = by_units ? Range{0, tiles_.count()} : worker.share(tiles_.count());
    for (int64_t time = worker.phase; time < (by_units ? worker.phase + 1 : result_.type.shape[0]);
         ++time) {
      for (int64_t tile = tiles.begin; tile < tiles.end && panels.size() > 0; ++tile)
        run_tile(worker, time, tiles_[tile], panels);
    }
  }

 private:
  void run_tile(const Worker& worker, int64_t time, Range rows, Range panels) const {
    const auto at = [&](const Access& access, int64_t step) {
      return worker.slots[access.slot] + step * byte_stride(access, 0) +
             rows.begin * byte_stride(access, 1);
    };
    const int64_t stride = time == 0 ? byte_stride(first_, 0) : byte_stride(result_, 1);
    std::byte* previous =
        time == 0 ? worker.slots[first_.slot] + rows.begin * stride : at(result_, time - 1);
    const Range units{panels.begin * panel_, std::min(units_, panels.end * panel_)};
    std::array<const std::byte*, kTileRows> table{};
    for (int64_t i = 0; i < rows.size(); ++i) table[i] = previous + i * stride;
    round_(std::span(table).first(rows.size()), worker.scratch + rounded_start_);

    for (int64_t i = 0; i < gates_; ++i) {
      // Going back and forth finds the weights that were used last still in the cache.
      const int64_t panel = (time % 2 == 0 ? i : gates_ - 1 - i) * panels_ + panels.begin;
      TileArguments product{.a = table.data(),
                            .depth = depth_,
                            .b = worker.slots[1] + panel * depth_ * panel_bytes_,
                            .panel_stride = depth_ * panel_bytes_,
                            .sums = worker.scratch + panel * panel_bytes_,
                            .sums_stride = gates_ * panels_ * panel_bytes_,
                            .odd = pairs_ ? units_ % 2 : 0};
      products_[rows.size()](product, units.size());
    }
    const std::array<std::byte*, kCellSlots> slots{at(input_, time), worker.scratch,
                                                   worker.slots[2], previous, at(result_, time)};
    (time == 0 ? first_cell_ : cell_)(slots.data(), {0, rows.size()}, units, nullptr, 0);
  }

  Access input_, first_, result_;
  DType dtype_;
  RowTiles tiles_;
  int64_t gates_, units_, panel_, panels_, panel_bytes_;
  bool pairs_;  // Whether the weights, and then the rounded states, are pairs of BF16 numbers.
  int64_t depth_, rounded_start_ = 0;
  RowConverter round_;
  TileProducts products_;
  Epilogue first_cell_, cell_;
};

}  // namespace

std::unique_ptr<Step> make_recurrence_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<RecurrenceStep>(kernel, context);
}

}  // namespace glow::cpu
