// Each point of the outer loops is a row, which a team of threads runs through once for each stage.
#include <algorithm>
#include <bit>

#include "backends/cuda/codegen/digits.h"
#include "backends/cuda/codegen/kernels.h"
#include "backends/cuda/codegen/primitives.h"
#include "torch_glow/kernels/row_stages.h"

namespace glow::cuda {
namespace {

constexpr int64_t kThreads = 256, kLargestTeam = 1024;
// A row of up to so many trips a thread stays in registers from one stage to the next.
constexpr int64_t kMostKeptTrips = 8;
// The instructions that unrolling a loop may give; a depthwise window of 7x7 fits.
constexpr int64_t kMostUnrolledCost = 2048;
// An F32 sum of more terms than this in one thread is made in F64.
constexpr int64_t kMostSingleTerms = 512;
// A team of threads that are not neighbours is not worth its barriers for a shorter row, or for
// one under the second length if the rows are too few to fill the GPU.
constexpr int64_t kLeastSharedColumn = 64, kLeastSharedWindow = 16;

int64_t power_above(int64_t x) { return std::bit_ceil<uint64_t>(x); }

// Moves the loop with most of the contiguous loads to the end, and gives their number.
int64_t prefer_contiguous(const Body& body, std::vector<Loop>& loops,
                          const std::vector<bool>& per_element) {
  const auto weight = [&](const Loop& loop) {
    int64_t total = 0;
    for (InstrId id = 0; id < body.size(); ++id) {
      if (body[id].kind != Instr::Kind::Load || !per_element[id]) continue;
      const int64_t stride = std::abs(body[id].index.coefficient(loop.variable));
      total += stride == 1 ? 2 : stride == 0 ? 0 : -1;
    }
    return total;
  };
  if (loops.empty()) return INT64_MIN;
  const auto best = std::ranges::max_element(loops.rbegin(), loops.rend(), {}, weight).base() - 1;
  std::rotate(best, best + 1, loops.end());
  return weight(loops.back());
}

struct Arrangement {
  // Whether a team's threads are neighbours, with their lanes along the row. Otherwise neighbouring
  // threads and lanes take neighbouring rows.
  bool along_row = false;
  Lanes lanes;
  std::vector<Digit> outer, inner;
  int64_t team = 1, threads = kThreads, trips = 1;
};

Arrangement arrange(Body& body, const Target& target) {
  const std::vector<bool> per_element = varies_with(body, body.inner);
  const int64_t along = prefer_contiguous(body, body.inner, per_element);
  const int64_t across = prefer_contiguous(body, body.outer, per_element);
  Arrangement plan;
  const int64_t length = trip_count(body.inner);
  const bool is_window = length < kLeastSharedColumn && body.inner.back().extent < 8;
  plan.along_row =
      body.outer.empty() || (!is_window && (along >= across || body.outer.back().extent < 4));
  plan.lanes = lanes_for(body, target.slots, (plan.along_row ? body.inner : body.outer).back());
  plan.outer = digits_of(body.outer, plan.lanes);
  plan.inner = digits_of(body.inner, plan.lanes);

  const int64_t rows = count_of(plan.outer), steps = count_of(plan.inner);
  const int64_t resident = target.multiprocessors * kResidentThreads;
  if (plan.along_row) {
    // With work to spare, a thread keeps several loads in flight.
    const int64_t wanted_trips = rows * steps >= 4 * resident ? 4 : 1;
    plan.team = power_above(ceil_div(steps, wanted_trips));
    plan.team = std::max(plan.team, std::min<int64_t>(power_above(steps), 8));
    const bool is_long = steps > kMostKeptTrips * kThreads;
    plan.team = std::min(plan.team, is_long ? kLargestTeam : kThreads);
    plan.threads = std::max(plan.team, kThreads / 2);
  } else if (length >= kLeastSharedColumn ||
             (length >= kLeastSharedWindow && 2 * rows <= resident)) {
    // Two vectors fill a sector, and eight a cache line.
    const int64_t side_by_side = rows < 4 * target.multiprocessors ? 2 : 8;
    const int64_t most = kThreads / std::min(power_above(rows), side_by_side);
    const int64_t wanted = length < kLeastSharedColumn ? resident / 2 : resident;
    plan.team = std::min({power_above(ceil_div(wanted, rows)), power_above(steps / 4), most});
  } else {
    plan.threads = kThreads / 2;
  }
  plan.trips = ceil_div(steps, plan.team);
  return plan;
}

class Generator {
 public:
  Generator(Source& source, const Body& body, const Arrangement& plan, const Target& target)
      : source_(source),
        body_(body),
        plan_(plan),
        writer_(source, body, target.slots, plan.lanes),
        per_element_(varies_with(body, body.inner)),
        unrolled_(plan.trips <= kMostKeptTrips ||
                  (plan.trips * plan.team < 2 * kLeastSharedColumn &&
                   plan.trips < kLeastSharedColumn &&
                   plan.trips * inner_cost() <= kMostUnrolledCost)),
        stages_(plan_row_stages(body, plan.trips <= kMostKeptTrips)) {}

  void write() {
    const int64_t rows = count_of(plan_.outer), teams = plan_.threads / plan_.team;
    source_.threads = plan_.threads;
    source_.blocks = ceil_div(rows, teams);
    source_.reach(trip_count(body_.inner) + plan_.team);
    const int64_t low = plan_.along_row ? plan_.team : teams;
    source_.line("const u32 ", plan_.along_row ? "member" : "team", " = threadIdx.x % ", low, ", ",
                 plan_.along_row ? "team" : "member", " = threadIdx.x / ", low, ';');
    // Spare teams repeat the last row, since they have to reach the barriers.
    const std::string count = source_.size(rows);
    source_.line("const U place = (U)block * ", teams, " + team;");
    source_.line("const bool is_real = place < (U)", count, ';');
    source_.line("const U row = is_real ? place : ", count, " - 1;");
    declare_variables(source_, plan_.outer, "row");
    for (const KeptValue& kept : stages_.kept) {
      source_.line(type_name(body_[kept.id].dtype), " kept", kept.id, '[', plan_.trips, "][",
                   plan_.lanes.width, "];");
    }
    for (size_t stage = 0; stage < stages_.stages.size(); ++stage) write_stage(stage);
    writer_.compute(writer_.missing({}, stages_.row_stores));
    source_.line("if (is_real && member == 0) {");
    for (const Store* store : stages_.row_stores) writer_.store(*store);
    source_.line('}');
  }

 private:
  int64_t inner_cost() const {
    int64_t total = 0;
    for (InstrId id = 0; id < body_.size(); ++id) {
      // Unrolled, the index arithmetic is mostly constant.
      if (per_element_[id] && body_[id].kind != Instr::Kind::Quotient) total += cost(body_[id]);
    }
    return total;
  }

  DType accumulator(const Instr& reduce) const {
    const bool is_long = reduce.op == ScalarOp::Add && plan_.trips > kMostSingleTerms;
    return is_long && reduce.dtype == DType::F32 ? DType::F64 : reduce.dtype;
  }

  // The product that a sum can take in with one rounding, or null.
  const Instr* fused_product(const Instr& reduce) const {
    const Instr& term = body_[reduce.operands[0]];
    const bool fuses = reduce.op == ScalarOp::Add && is_float(reduce.dtype) &&
                       accumulator(reduce) == reduce.dtype && term.is_apply(ScalarOp::Mul) &&
                       writer_.is_defined(term.operands[0]) && writer_.is_defined(term.operands[1]);
    return fuses ? &term : nullptr;
  }

  void write_stage(size_t number) {
    const RowStage& stage = stages_.stages[number];
    std::vector<InstrId> wanted;
    for (InstrId id : stage.reductions) wanted.push_back(body_[id].operands[0]);
    for (const KeptValue& kept : stages_.kept) {
      if (kept.stage == number) wanted.push_back(kept.id);
    }
    std::vector<InstrId> once, each;
    for (InstrId id : writer_.missing(wanted, stage.stores))
      (per_element_[id] ? each : once).push_back(id);
    writer_.compute(once);
    for (InstrId id : stage.reductions) {
      const DType dtype = accumulator(body_[id]);
      source_.line(type_name(dtype), " total", id, '[', plan_.lanes.width, "];");
      source_.line(writer_.each_lane(), " total", id,
                   "[l] = ", source_.constant(identity(body_[id].op, dtype), dtype), ';');
    }

    // A step past the end repeats the last one and is not counted. So the loop has no branch, and
    // the loads of several trips can be in flight.
    const std::string steps = source_.size(count_of(plan_.inner));
    source_.line(unrolled_ ? "UNROLL" : "_Pragma(\"unroll 4\")", " for (U trip = 0; trip < (U)",
                 unrolled_ ? text(plan_.trips) : source_.size(plan_.trips), "; ++trip) {");
    source_.line("const U turn = trip * ", plan_.team, " + member;");
    source_.line("const bool counts = ", plan_.team == 1 ? "true" : "turn < (U)" + steps, ';');
    source_.line("const U step = counts ? turn : ", steps, " - 1;");
    declare_variables(source_, plan_.inner, "step");
    writer_.compute(each);
    for (InstrId id : stage.reductions) accumulate(id);
    if (!stage.stores.empty()) source_.line("if (is_real && counts) {");
    for (const Store* store : stage.stores) writer_.store(*store);
    if (!stage.stores.empty()) source_.line('}');
    for (const KeptValue& kept : stages_.kept) {
      if (kept.stage != number) continue;
      source_.line(writer_.each_lane(), " kept", kept.id, "[trip][l] = ", writer_.value(kept.id),
                   ';');
    }
    source_.line('}');

    for (InstrId id : each) writer_.forget(id);
    for (const KeptValue& kept : stages_.kept) {
      if (kept.stage != number) continue;
      writer_.define(
          kept.id, text("kept", kept.id, writer_.is_lanewise(kept.id) ? "[trip][l]" : "[trip][0]"));
    }
    join(stage.reductions);
  }

  void accumulate(InstrId id) {
    const Instr& reduce = body_[id];
    const DType dtype = accumulator(reduce);
    const std::string total = text("total", id, "[l]");
    const Instr* product = fused_product(reduce);
    const std::string next =
        product != nullptr
            ? primitive(
                  ScalarOp::MulAdd, dtype, dtype,
                  {writer_.value(product->operands[0]), writer_.value(product->operands[1]), total})
            : combined(reduce.op, dtype, total,
                       converted(writer_.value(reduce.operands[0]), reduce.dtype, dtype));
    source_.line(writer_.each_lane(), ' ', total, " = counts ? ", next, " : ", total, ';');
  }

  // Folds the totals of a team's lanes and threads, and gives every member the result.
  void join(const std::vector<InstrId>& reductions) {
    const int64_t teams = plan_.threads / plan_.team;
    const int64_t width = plan_.along_row ? 1 : plan_.lanes.width;
    // Members lie `gap` threads apart, and `in_warp` of them share a warp.
    const int64_t gap = plan_.along_row ? 1 : teams;
    const int64_t in_warp = std::clamp<int64_t>(kWarp / gap, 1, plan_.team);
    const int64_t parts = plan_.team / in_warp;
    const std::string each = text("UNROLL for (int l = 0; l < ", width, "; ++l) ");
    for (InstrId id : reductions) {
      const DType dtype = accumulator(body_[id]);
      const std::string total = text("total", id);
      const auto fold = [&](const std::string& into, const std::string& other) {
        return text("{ const ", type_name(dtype), " other = ", other, "; ", into, " = ",
                    combined(body_[id].op, dtype, into, "other"), "; }");
      };
      for (int64_t half = plan_.lanes.width / 2; half >= width; half /= 2) {
        source_.line("UNROLL for (int l = 0; l < ", half, "; ++l) ",
                     fold(total + "[l]", text(total, "[l + ", half, ']')));
      }
      if (in_warp > 1) {
        source_.line("UNROLL for (int mask = ", gap, "; mask < ", gap * in_warp, "; mask *= 2) ",
                     each, fold(total + "[l]", text("exchange(", total, "[l], mask)")));
      }
      if (parts > 1) {
        // All reductions take turns with one buffer, since there may be any number of them.
        if (!std::exchange(has_buffer_, true)) {
          source_.shared_bytes = 8 * parts * width * teams;
          source_.line("__shared__ u64 buffer[", source_.shared_bytes / 8, "];");
        } else {
          source_.line("__syncthreads();");
        }
        const auto cell = [&](std::string_view part) {
          return text("((", type_name(dtype), "*)buffer)[(", part, " * ", width, " + l) * ", teams,
                      " + team]");
        };
        source_.line("if (member % ", in_warp, " == 0) ", each, cell(text("member / ", in_warp)),
                     " = ", total, "[l];");
        source_.line("__syncthreads();");
        source_.line(each, total, "[l] = ", cell("0"), ';');
        source_.line("UNROLL for (int part = 1; part < ", parts, "; ++part) ", each,
                     fold(total + "[l]", cell("part")));
      }
      writer_.define(
          id, converted(total + (writer_.is_lanewise(id) ? "[l]" : "[0]"), dtype, body_[id].dtype));
    }
  }

  Source& source_;
  const Body& body_;
  const Arrangement& plan_;
  BodyWriter writer_;
  std::vector<bool> per_element_;
  bool unrolled_;
  RowStages stages_;
  bool has_buffer_ = false;
};

}  // namespace

Source reduction_kernel(Body body, const Target& target) {
  const Arrangement plan = arrange(body, target);
  Source source;
  Generator(source, body, plan, target).write();
  return source;
}

}  // namespace glow::cuda
