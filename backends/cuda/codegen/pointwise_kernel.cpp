// A thread takes one vector of points, and a warp neighbouring vectors.
#include <algorithm>

#include "backends/cuda/codegen/digits.h"
#include "backends/cuda/codegen/kernels.h"
#include "torch_glow/kernels/loop_order.h"

namespace glow::cuda {
namespace {

constexpr int64_t kThreads = 256;
// In a transposition, a block takes a square of this many points a side from two loops. Each access
// then fills whole 32-byte sectors, whichever of the two loops it runs along.
constexpr int64_t kPatch = 32;

// A thread takes so many rows, if they share a load that would cost more than their stores do.
constexpr int64_t kSharedRows = 16;

// The last loop but one, if a load that strides along the last one does not change with it.
std::optional<Loop> sharing_loop(const Body& body) {
  const Loop last = body.outer.back(), rows = body.outer.end()[-2];
  const std::vector<bool> along = varies_with(body, {last}), across = varies_with(body, {rows});
  for (InstrId id = 0; id < body.size(); ++id) {
    if (body[id].kind == Instr::Kind::Load && !across[id] && rows.extent >= kSharedRows &&
        is_scattered(body[id].index, last, along))
      return rows;
  }
  return std::nullopt;
}

// Computes what the rows share, and opens the loop over them.
void open_rows(Source& source, BodyWriter& writer, const Body& body, const Loop& rows) {
  const std::vector<bool> varies = varies_with(body, {rows});
  std::vector<InstrId> shared;
  for (InstrId id = 0; id < body.size(); ++id) {
    if (!varies[id]) shared.push_back(id);
  }
  writer.compute(writer.missing(shared));
  const std::string row = BodyWriter::name(rows.variable);
  source.line("const I first = ", row, ", end = least<I>(first + ", kSharedRows, ", ",
              source.size(rows.extent), ");");
  source.line("_Pragma(\"unroll 4\") for (I ", row, " = first; ", row, " < end; ++", row, ") {");
}

// The loop along which a load is contiguous, if that load strides along the last loop.
std::optional<Loop> crossing_loop(const Body& body) {
  const Loop last = body.outer.back();
  for (const Instr& instr : body.instrs) {
    if (instr.kind != Instr::Kind::Load || std::abs(instr.index.coefficient(last.variable)) < 8)
      continue;
    for (const Loop& loop : body.outer) {
      if (std::abs(instr.index.coefficient(loop.variable)) == 1 && loop.extent >= kPatch / 2)
        return loop;
    }
  }
  return std::nullopt;
}

}  // namespace

Source pointwise_kernel(Body body, const Target& target, std::optional<ScalarOp> combine) {
  Source source;
  const Lanes lanes =
      body.outer.empty() || combine ? Lanes{} : lanes_for(body, target.slots, body.outer.back());
  std::vector<Digit> digits = digits_of(body.outer, lanes);
  std::vector<Loop> overshot;
  if (body.outer.size() > 1 && body.outer.back().extent >= kPatch / 2) {
    if (const std::optional<Loop> crossing = crossing_loop(body)) {
      overshot = {body.outer.back(), *crossing};
      std::erase_if(digits, [&](const Digit& digit) {
        return std::ranges::count(overshot, digit.variable, &Loop::variable) > 0;
      });
      const auto [along, across] = std::pair(overshot[0], overshot[1]);
      const int64_t in_warp = lanes.width * 4;
      digits.insert(digits.begin(), {{along.variable, 4, lanes.width},
                                     {across.variable, kPatch, 1},
                                     {along.variable, kPatch / in_warp, in_warp},
                                     {along.variable, ceil_div(along.extent, kPatch), kPatch},
                                     {across.variable, ceil_div(across.extent, kPatch), kPatch}});
    }
  }
  const bool is_plenty = count_of(digits) >= kSharedRows * kThreads * target.multiprocessors;
  const std::optional<Loop> rows =
      is_plenty && body.outer.size() > 1 && overshot.empty() ? sharing_loop(body) : std::nullopt;
  if (rows) digits[1] = {rows->variable, ceil_div(rows->extent, kSharedRows), kSharedRows};
  source.threads = kThreads;
  source.blocks = ceil_div(count_of(digits), kThreads);
  source.reach(trip_count(body.outer) + kPatch);
  source.line("const U point = (U)block * ", kThreads, " + threadIdx.x;");
  source.line("if (point >= (U)", source.size(count_of(digits)), ") return;");
  declare_variables(source, digits, "point");
  for (const Loop& loop : overshot) {
    source.line("if (", BodyWriter::name(loop.variable), " >= ", source.size(loop.extent),
                ") return;");
  }
  BodyWriter writer(source, body, target.slots, lanes);
  if (rows) open_rows(source, writer, body, *rows);
  writer.compute_and_store(combine);
  if (rows) source.line('}');
  return source;
}

Source assertion_kernel(const Target& target) {
  Source source;
  source.threads = kWarp;
  source.line("u8 all = 1;");
  for (int32_t slot = 0; slot < std::ssize(target.slots); ++slot)
    source.line("all &= *", source.pointer(slot, {DType::Bool}), ';');
  source.line("if (threadIdx.x == 0) assert(all && \"torch_glow: an index is out of range\");");
  return source;
}

}  // namespace glow::cuda
