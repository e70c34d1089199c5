// Attention, one tile of queries at a time: their scores never leave the cache. A worker packs the
// keys and values of each head that it comes to, unless there are too few queries to pay for that.
#include <limits>

#include "backends/cpu/steps/packer.h"
#include "backends/cpu/steps/tiles.h"
#include "torch_glow/ir/numbers.h"
#include "torch_glow/kernels/body_builder.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow::cpu {
namespace {

// A longer chain of float additions would lose accuracy.
constexpr int64_t kKeysPerSum = 512;

enum SoftmaxSlot : uint8_t { kScores, kWeights, kMask, kScale, kFirstRow, kSoftmaxSlots };

// Rows of `stride` elements. Where all scores are -inf, so is their maximum, and the weights are 0.
Body softmax_body(const Kernel& kernel, int64_t keys, int64_t stride) {
  using enum ScalarOp;
  const Node& node = kernel.anchor.value();
  const DType dtype = node.type.dtype;
  BodyBuilder b;
  const Loop row = b.variable(kTileRows), key = b.variable(keys);
  b.body.outer = {row};
  b.body.inner = {key};
  const auto element = [&](int64_t row_stride) {
    return Index::of(row.variable) * row_stride + Index::of(key.variable);
  };
  const InstrId zero = b.constant(0.0, dtype);
  const InstrId lowest = b.constant(-kInfinity, dtype);

  const InstrId scale = b.convert(Cast, b.load(kScale, DType::F64, {}), dtype);
  InstrId score = b.apply(Mul, b.load(kScores, dtype, element(stride)), scale);
  if (kernel.operands.size() > 3) {
    score = b.apply(Add, score,
                    b.load(kMask, dtype, element(kernel.operands[3].strides.value().end()[-2])));
  }
  if (node.as<op::Attention>()->causal) {
    const int64_t queries = node.type.shape.end()[-2];
    const Index ahead = b.clamped(b.load(kFirstRow, DType::I64, {}), queries) +
                        Index::of(row.variable) + Index::of(key.variable) * -1;
    const InstrId seen = b.within({ahead}, {queries + kTileRows});
    if (seen != kNoInstr) score = b.apply(Select, seen, score, lowest);
  }
  const InstrId top = b.reduce(Max, score);
  const InstrId weight =
      b.apply(Exp, b.apply(Sub, score, b.apply(Select, b.apply(Eq, top, lowest), zero, top)));
  const InstrId total = b.reduce(Add, weight);
  const InstrId factor =
      b.apply(Select, b.apply(Eq, total, zero), zero, b.apply(Div, b.constant(1.0, dtype), total));
  b.store(kWeights, element(stride), b.apply(Mul, weight, factor));
  return b.body;
}

// For so few F32 or F64 queries, the keys and the whole panels of values are read where they are.
bool reads_in_place(const Kernel& kernel, const Target& target) {
  const Shape& query = kernel.operands[0].type.shape;
  const DType dtype = kernel.anchor.value().type.dtype;
  return query.end()[-2] <= dot_rows(target) && query.back() >= target.lanes(dtype) &&
         std::ranges::all_of(std::span(kernel.operands).first(3), [&](const Access& operand) {
           return operand.type.dtype == dtype && operand.strides.value().back() == 1;
         });
}

class AttentionStep final : public Step {
 public:
  AttentionStep(const Kernel& kernel, const StepContext& context)
      : attention_(*kernel.anchor.value().as<op::Attention>()),
        query_(kernel.operands[0]),
        dtype_(compute_type(query_.type.dtype)),
        tiles_{query_.type.shape.end()[-2]},
        features_(query_.type.shape.back()),
        keys_(kernel.operands[1].type.shape.end()[-2]),
        values_(kernel.operands[2].type.shape.back()),
        panel_(context.jit.target.panel(dtype_)),
        key_panel_bytes_(features_ * panel_ * size_of(kernel.operands[1].type.dtype)),
        value_panel_bytes_(keys_ * panel_ * size_of(kernel.operands[2].type.dtype)),
        row_bytes_(round_up(std::max(keys_, values_), panel_) * size_of(dtype_)),
        pack_keys_(context.jit, kernel.operands[1], -1, -2),
        pack_values_(context.jit, kernel.operands[2], -2, -1),
        widen_(context.jit, query_.type.dtype, features_),
        in_place_(reads_in_place(kernel, context.jit.target)),
        mixtures_(context.jit, kernel.operands[2].type.dtype, tiles_, values_,
                  {.strided_b = in_place_}),
        epilogue_(context, kernel.body, dtype_, values_) {
    if (in_place_) {
      dots_ = dot_function(context.jit, dtype_, static_cast<int>(tiles_.rows));
    } else {
      scores_.emplace(context.jit, kernel.operands[1].type.dtype, tiles_, round_up(keys_, panel_));
    }
    const Shape batch = batch_shape(query_.type.shape);
    batches_ = numel(batch);
    most_shares = batches_ * tiles_.count();
    query_offsets_ = BatchOffsets(batch, query_);
    key_offsets_ = BatchOffsets(batch, kernel.operands[1]);
    value_offsets_ = BatchOffsets(batch, kernel.operands[2]);
    if (kernel.operands.size() > 3) {
      mask_offsets_ = BatchOffsets(batch, kernel.operands[3]);
      mask_stride_ = byte_stride(kernel.operands[3], -2);
    }

    auto [body, parameters] =
        context.generalize(softmax_body(kernel, keys_, row_bytes_ / size_of(dtype_)), true);
    key_parameter_ = parameter_of(body.body.inner[0].extent).value();
    parameters_ = std::move(parameters);
    width_ = vector_width(keys_ >= 8 * panel_ ? 2 * panel_ : panel_, keys_);
    const LoopSpec spec{
        std::move(body), true, static_cast<int>(width_), 1, keys_ > kKeysPerSum * width_, true};
    softmax_ = loop_function(context.jit, spec);
    kept_bytes_ = round_up(ceil_div(keys_, width_) * kept_bytes_per_step(spec), 64);
    values_start_ = round_up(ceil_div(keys_, panel_) * key_panel_bytes_, 64);
    scores_start_ = values_start_ + round_up(ceil_div(values_, panel_) * value_panel_bytes_, 64);
    scratch_bytes = scores_start_ + 2 * kTileRows * row_bytes_ + kept_bytes_ +
                    8 * std::ssize(parameters_) + kTileRows * widen_.scratch_per_row();
    cycles = batches_ * product_cycles(context.jit.target, dtype_, tiles_.rows, keys_,
                                       features_ + values_ + 32);
  }

  void run(const Worker& worker) const override {
    // Under a causal mask later rows cost more, so with few heads the workers take turns.
    const int64_t total = batches_ * tiles_.count();
    const bool in_turns = attention_.causal && batches_ % worker.size != 0;
    const Range share = in_turns ? Range{worker.rank, total} : worker.share(total);
    const std::byte *packed_keys = nullptr, *packed_values = nullptr;
    for (int64_t i = share.begin, batch = -1; i < share.end; i += in_turns ? worker.size : 1) {
      if (std::exchange(batch, i / tiles_.count()) != i / tiles_.count()) {
        // Neighbouring heads may share their keys and values.
        const std::byte *keys = worker.slots[1] + key_offsets_[batch],
                        *values = worker.slots[2] + value_offsets_[batch];
        for (int64_t j = 0; !in_place_ && keys != packed_keys && j * panel_ < keys_; ++j)
          pack_keys_(keys, j, {0, features_}, worker.scratch + j * key_panel_bytes_);
        for (int64_t j = panels_in_place(); values != packed_values && j * panel_ < values_; ++j)
          pack_values_(values, j, {0, keys_},
                       worker.scratch + values_start_ + j * value_panel_bytes_);
        std::tie(packed_keys, packed_values) = std::pair(keys, values);
      }
      run_tile(worker, batch, tiles_[i % tiles_.count()]);
    }
  }

 private:
  int64_t panels_in_place() const { return in_place_ ? values_ / panel_ : 0; }

  void run_tile(const Worker& worker, int64_t batch, Range rows) const {
    std::byte* scores = worker.scratch + scores_start_;
    std::byte* weights = scores + kTileRows * row_bytes_;
    std::byte* kept = weights + kTileRows * row_bytes_;
    auto* parameters = reinterpret_cast<int64_t*>(kept + kept_bytes_);
    const int64_t keys = attention_.causal ? std::min(keys_, round_up(rows.end, width_)) : keys_;

    std::array<const std::byte*, kTileRows> table{};
    const auto point_at = [&](const std::byte* first, int64_t stride) {
      for (int64_t i = 0; i < rows.size(); ++i) table[i] = first + i * stride;
      return table.data();
    };
    const int64_t query_stride = byte_stride(query_, -2);
    TileArguments product{
        .a = point_at(worker.slots[0] + query_offsets_[batch] + rows.begin * query_stride,
                      query_stride),
        .depth = features_,
        .b = worker.scratch,
        .panel_stride = key_panel_bytes_,
        .sums = scores,
        .sums_stride = row_bytes_};
    widen_(std::span(table).first(rows.size()),
           reinterpret_cast<std::byte*>(parameters + parameters_.size()));
    if (scores_) {
      (*scores_)[rows.size()](product, keys);
    } else {
      const std::byte* first_key = worker.slots[1] + key_offsets_[batch];
      dots_({.a = table.data(),
             .b = first_key,
             .column_stride = pack_keys_.column_stride,
             .columns = keys,
             .depth = features_,
             .sums = scores,
             .sums_stride = row_bytes_,
             .prefetch = first_key});
    }

    double scale = attention_.scale;
    const std::array<std::byte*, kSoftmaxSlots> slots{
        scores, weights,
        mask_offsets_ ? worker.slots[3] + (*mask_offsets_)[batch] + rows.begin * mask_stride_
                      : nullptr,
        reinterpret_cast<std::byte*>(&scale), reinterpret_cast<std::byte*>(&rows.begin)};
    std::ranges::copy(parameters_, parameters);
    parameters[key_parameter_] = keys;
    softmax_({{slots.data(), parameters}, 0, rows.size(), kept});

    for (int64_t first = 0; first < keys; first += kKeysPerSum) {
      product = {.a = point_at(weights + first * size_of(dtype_), row_bytes_),
                 .depth = std::min(kKeysPerSum, keys - first),
                 .sums_stride = row_bytes_,
                 .resume = first};
      const auto mix = [&](Range panels, const std::byte* b, int64_t panel_stride, int64_t step) {
        if (panels.size() == 0) return;
        product.b = b + panels.begin * panel_stride + first * step;
        product.panel_stride = panel_stride;
        product.b_step = step;
        product.sums = scores + panels.begin * panel_ * size_of(dtype_);
        mixtures_[rows.size()](product,
                               std::min(values_, panels.end * panel_) - panels.begin * panel_);
      };
      const int64_t panel_row_bytes = value_panel_bytes_ / keys_;
      mix({0, panels_in_place()}, worker.slots[2] + value_offsets_[batch], panel_row_bytes,
          pack_values_.depth_stride);
      mix({panels_in_place(), ceil_div(values_, panel_)}, worker.scratch + values_start_,
          value_panel_bytes_, panel_row_bytes);
    }
    const int64_t origin = batch * tiles_.rows;
    epilogue_(worker.slots, {origin + rows.begin, origin + rows.end}, {0, values_}, scores,
              row_bytes_);
  }

  op::Attention attention_;
  Access query_;
  DType dtype_;
  RowTiles tiles_;
  int64_t features_, keys_, values_, panel_, key_panel_bytes_, value_panel_bytes_, row_bytes_;
  Packer pack_keys_, pack_values_;
  RowConverter widen_;
  bool in_place_;
  Function<DotArguments> dots_;
  std::optional<TileProducts> scores_;
  TileProducts mixtures_;
  Epilogue epilogue_;
  BatchOffsets query_offsets_, key_offsets_, value_offsets_;
  std::optional<BatchOffsets> mask_offsets_;
  int64_t values_start_ = 0, scores_start_ = 0;  // In the scratch memory, after the keys.
  int64_t batches_ = 0, mask_stride_ = 0, width_ = 0, kept_bytes_ = 0, key_parameter_ = 0;
  Function<LoopArguments> softmax_;
  std::vector<int64_t> parameters_;
};

}  // namespace

std::unique_ptr<Step> make_attention_step(const Kernel& kernel, const StepContext& context) {
  return std::make_unique<AttentionStep>(kernel, context);
}

}  // namespace glow::cpu
