#include "torch_glow/kernels/loop_order.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

namespace glow {
namespace {

using Kind = Instr::Kind;

// What it costs to start the vector loop, or a pointwise one of a vector or two, which is unrolled.
constexpr double kLoopCost = 6, kShortLoopCost = 2;
// The processor overlaps the sums of neighbouring windows of up to so many taps.
constexpr int64_t kSmallWindow = 9;

// The access that reaches the most elements sets the order; a store wins a tie.
void sort_loops(const Body& body, std::vector<Loop>& loops) {
  const Index* leader = nullptr;
  int64_t most = 0;
  const auto consider = [&](const Index& index) {
    int64_t reach = 1;
    for (const auto* all : {&body.outer, &body.inner}) {
      for (const Loop& loop : *all)
        reach *= index.coefficient(loop.variable) != 0 ? loop.extent : 1;
    }
    if (reach > most) std::tie(leader, most) = std::pair(&index, reach);
  };
  for (const Store& store : body.stores) consider(store.index);
  for (const Instr& instr : body.instrs) {
    if (instr.kind == Kind::Load) consider(instr.index);
  }
  std::ranges::stable_sort(loops, std::greater<>(), [&](const Loop& loop) {
    const int64_t stride = std::abs(leader->coefficient(loop.variable));
    return stride == 0 ? std::numeric_limits<int64_t>::max() : stride;
  });
}

void merge_loops(Body& body, std::vector<Loop>& loops) {
  for (size_t i = loops.size(); i-- > 1;) {
    const Loop slow = loops[i - 1], fast = loops[i];
    bool as_one = true;
    for_each_index(body, [&](const Index& index) {
      as_one &= index.coefficient(slow.variable) == index.coefficient(fast.variable) * fast.extent;
    });
    if (!as_one) continue;
    for_each_index(body, [&](Index& index) {
      std::erase_if(index.terms, [&](const auto& term) { return term.value == slow.variable; });
    });
    loops[i - 1] = {fast.variable, slow.extent * fast.extent};
    loops.erase(loops.begin() + static_cast<int64_t>(i));
  }
}

// The cost per point of the loops, were this one vectorised.
double vector_cost(const Body& body, const Loop& loop, bool inner, int lanes) {
  const double width = vector_width(lanes, loop.extent);
  const std::vector<bool> varies = varies_with(body, {loop});
  const std::vector<bool> per_element = varies_with(body, body.inner);
  const double per_row = 1.0 / static_cast<double>(trip_count(body.inner));
  double total = 0;
  const auto charge = [&](double amount, bool each_element, bool vector) {
    total += amount * (each_element ? 1 : per_row) / (vector || !inner || each_element ? width : 1);
  };
  bool only_scatters = body.inner.empty();
  const auto access_cost = [&](const Index& index) {
    if (!is_scattered(index, loop, varies)) {
      only_scatters = false;
      return 1.0;
    }
    // With a partner loop, whole tiles are transposed in registers.
    const bool in_tiles = body.inner.empty() && is_affine(body, index) &&
                          std::ranges::count(index.terms, 1, &Index::Term::coefficient) > 0;
    const bool shuffled =
        is_affine(body, index) && std::abs(index.coefficient(loop.variable)) <= kMostShuffledStride;
    return in_tiles || shuffled ? 1 + width / 2 : 3 * width;
  };
  for (InstrId id = 0; id < body.size(); ++id) {
    const Instr& instr = body[id];
    if (instr.kind == Kind::Reduce) {
      charge(1, true, true);
      if (inner) charge(8, false, false);
    } else {
      charge(instr.kind == Kind::Load ? access_cost(instr.index) : cost(instr), per_element[id],
             varies[id]);
    }
  }
  for (const Store& store : body.stores) {
    const bool each_element = std::ranges::any_of(
        store.index.terms, [&](const auto& term) { return per_element[term.value]; });
    charge(access_cost(store.index), each_element, each_element);
  }
  // So among equals the longest loop wins, which also makes the fewest and longest streams through
  // memory. Where there are no streams, as in a border's column, the order of memory is kept.
  const double extent = only_scatters ? width : static_cast<double>(loop.extent);
  const bool is_short = body.inner.empty() && !only_scatters && loop.extent < lanes &&
                        loop.variable == body.outer.back().variable;
  return total + (is_short ? kShortLoopCost : kLoopCost) * (inner ? 1 : per_row) / extent;
}

}  // namespace

std::optional<Loop> find_split(const Body& body) {
  for (const Instr& instr : body.instrs) {
    if (instr.kind != Kind::Quotient) continue;
    for (const auto* loops : {&body.outer, &body.inner}) {
      for (const Loop& loop : *loops) {
        const int64_t coefficient = instr.index.coefficient(loop.variable);
        if (coefficient <= 0 || instr.number % coefficient != 0) continue;
        const int64_t run = instr.number / coefficient;
        if (run > 1 && run < loop.extent && loop.extent % run == 0) return Loop{loop.variable, run};
      }
    }
  }
  return std::nullopt;
}

Body with_ordered_loops(Body body) {
  for (auto* loops : {&body.outer, &body.inner}) {
    std::vector<Loop> sorted = *loops;
    sort_loops(body, sorted);
    merge_loops(body, *loops = sorted);
  }
  return without_dead_instrs(body);
}

bool is_scattered(const Index& index, const Loop& loop, const std::vector<bool>& varies) {
  return std::ranges::any_of(index.terms, [&](const Index::Term& term) {
    return varies[term.value] && (term.value != loop.variable || std::abs(term.coefficient) != 1);
  });
}

bool choose_partner_loop(Body& body) {
  const Loop last = body.outer.back();
  const std::vector<bool> varies = varies_with(body, {last});
  std::vector<const Index*> scattered;
  for (const Instr& instr : body.instrs) {
    if (instr.kind == Kind::Load && is_scattered(instr.index, last, varies))
      scattered.push_back(&instr.index);
  }
  for (const Store& store : body.stores) {
    if (is_scattered(store.index, last, varies)) scattered.push_back(&store.index);
  }
  for (auto loop = body.outer.end() - 1; !scattered.empty() && loop-- != body.outer.begin();) {
    const std::vector<bool> moves = varies_with(body, {*loop});
    const auto gains = [&](const Index* index) {
      const auto is_shared = [&](const Index::Term& term) {
        return body[term.value].kind != Kind::Variable && varies[term.value] && !moves[term.value];
      };
      return std::abs(index->coefficient(loop->variable)) <= kMostShuffledStride ||
             std::ranges::any_of(index->terms, is_shared);
    };
    if (std::ranges::all_of(scattered, gains)) {
      std::rotate(loop, loop + 1, body.outer.end() - 1);
      return true;
    }
  }
  return false;
}

bool choose_sharing_loop(Body& body) {
  const std::vector<bool> vectors = varies_with(body, {body.outer.back()});
  // Sharing the scalar saves few loads, but a large window's one chain of additions needs company.
  const bool is_large_window = body.inner.size() > 1 && trip_count(body.inner) > kSmallWindow;
  for (const bool wants_vector : {true, false}) {
    for (auto loop = body.outer.end() - 1; loop-- != body.outer.begin();) {
      const std::vector<bool> moves = varies_with(body, {*loop});
      const auto shares = [&](const Instr& instr) {
        if (instr.kind != Kind::Reduce) return true;
        const Instr& term = body[instr.operands[0]];
        if (!term.is_apply(ScalarOp::Mul)) return false;
        const InstrId a = term.operands[0], b = term.operands[1];
        return vectors[a] != vectors[b] && !moves[vectors[a] == wants_vector ? a : b];
      };
      if ((wants_vector || is_large_window) && std::ranges::all_of(body.instrs, shares)) {
        std::rotate(loop, loop + 1, body.outer.end() - 1);
        return true;
      }
    }
  }
  return false;
}

bool choose_vector_loop(Body& body, int lanes) {
  if (body.outer.empty()) {
    body.outer.push_back({append(body, {.kind = Kind::Variable, .number = -1}), 1});
  }
  std::vector<Loop>* best_loops = nullptr;
  size_t best = 0;
  double least = std::numeric_limits<double>::infinity();
  for (auto* loops : {&body.outer, &body.inner}) {
    for (size_t i = 0; i < loops->size(); ++i) {
      const double amount = vector_cost(body, (*loops)[i], loops == &body.inner, lanes);
      if (amount <= least) std::tie(best_loops, best, least) = std::tuple(loops, i, amount);
    }
  }
  const auto chosen = best_loops->begin() + static_cast<int64_t>(best);
  std::rotate(chosen, chosen + 1, best_loops->end());
  return best_loops == &body.inner;
}

}  // namespace glow
