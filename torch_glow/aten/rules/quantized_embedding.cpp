// Look-ups in row-wise quantized tables.
#include "torch_glow/aten/bags.h"
#include "torch_glow/aten/indices.h"
#include "torch_glow/aten/rules.h"
#include "torch_glow/ir/movement.h"

namespace glow::aten {
namespace {

using enum DType;

struct LookUp {
  op::BagSum format;
  Value table, places;
};

LookUp look_up_of(const Site& call) {
  const Environment& environment = call.environment();
  const op::BagSum format{call.op().find("4bit") != Site::Name::npos, environment.fused_to_fp16,
                          environment.clip_fp16};
  const bool is_packed = !call.is_tensor("weight");
  const Ref table = is_packed ? call.record("weight").tensor("weight") : call.tensor("weight");
  decline_unless(!is_packed || call.record("weight").integer("bits") == (format.narrow ? 4 : 8),
                 "the table was packed for another operator");
  decline_unless(table.dtype() == U8 && table.rank() == 2 && table.extent(0) > 0 &&
                     format.code_bytes(table.extent(1)) > 0,
                 "expected a table of bytes");
  decline_unless(!call.flag("pruned_weights"), "the table is pruned");
  const Ref indices = call.tensor("indices");
  decline_unless(!indices.empty() && is_contiguous(indices.geometry()),
                 "the indices are empty, or are not contiguous");
  return {format, table.value(),
          reshape(checked_index(indices, table.extent(0)), {numel(indices.shape())})};
}

Returns embedding(const Site& call) {
  const auto [format, table, places] = look_up_of(call);
  const Ref indices = call.tensor("indices");
  decline_unless(indices.rank() == 1 || indices.rank() == 2, "expected indices of rank 1 or 2");
  // Bags of one row each.
  const Value rows =
      call.builder().add(format, {table, places, call.builder().iota(places.extent(0))});
  return call.fresh(regroup(rows, 0, 1, indices.shape()), F32);
}

Value bag_starts(const Site& call) {
  const Ref indices = call.tensor("indices");
  const bool closed = call.flag("include_last_offset");
  if (indices.rank() == 2 && !call.has("offsets") && !closed)
    return call.builder().iota(indices.extent(0)) * indices.extent(1);
  const Ref offsets = call.tensor("offsets");
  decline_unless(indices.rank() == 1 && offsets.rank() == 1 && is_contiguous(offsets.geometry()) &&
                     (offsets.dtype() == I32 || offsets.dtype() == I64),
                 "expected vectors of indices and offsets");
  return Bags(offsets.to(I64), closed, indices.extent(0)).starts();
}

// Eager sums, whatever the mode.
Returns embedding_bag(const Site& call) {
  const auto [format, table, places] = look_up_of(call);
  std::vector operands{table, places, bag_starts(call)};
  if (const std::optional<Ref> weights = call.optional_tensor("per_sample_weights")) {
    decline_unless(weights->dtype() == F32 && weights->shape() == call.tensor("indices").shape() &&
                       is_contiguous(weights->geometry()),
                   "expected one float32 weight for each index");
    operands.push_back(reshape(weights->value(), places.shape()));
  }
  return call.fresh(call.builder().add(format, operands), F32);
}

}  // namespace

void add_quantized_embedding_rules(Rules& rules) {
  rules.add("quantized::embedding_byte quantized::embedding_4bit", "default", embedding);
  rules.add(
      "quantized::embedding_bag_byte quantized::embedding_bag_byte_rowwise_offsets "
      "quantized::embedding_bag_4bit quantized::embedding_bag_4bit_rowwise_offsets",
      "default", embedding_bag);
}

}  // namespace glow::aten
