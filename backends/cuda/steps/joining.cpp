#include "backends/cuda/steps/joining.h"

#include <algorithm>

namespace glow::cuda {
namespace {

// These bound a joint kernel's code and its static shared memory.
constexpr size_t kMostParts = 64;
constexpr int64_t kMostSharedBytes = 32 << 10;
// A step looks so far back for another to join.
constexpr size_t kMostPassed = 8;

// With `as_parts`, both may store their parts of one tensor.
bool conflict(const Step& earlier, const Step& later, bool as_parts) {
  return std::ranges::any_of(later.operands, [&](const Step::Operand& own) {
    return std::ranges::any_of(earlier.operands, [&](const Step::Operand& other) {
      return other.place.buffer == own.place.buffer && (own.written || other.written) &&
             !(as_parts && own.written && other.written);
    });
  });
}

bool has_room(const Step& joint, const Step& step, int multiprocessors) {
  const auto *launch = std::get_if<Launch>(&joint.work), *own = std::get_if<Launch>(&step.work);
  if (launch == nullptr || own == nullptr || launch->parts.size() == kMostParts) return false;
  const Part &first = *launch->parts[0], &part = *own->parts[0];
  size_t arguments = joint.operands.size() + step.operands.size() + part.numbers.size() + 1;
  int64_t shared_bytes = part.shared_bytes;
  for (const auto& other : launch->parts) {
    arguments += other->numbers.size() + 1;
    shared_bytes += other->shared_bytes;
  }
  if (arguments > kMostArguments || shared_bytes > kMostSharedBytes) return false;
  if (first.dynamic_bytes + part.dynamic_bytes > 0) return first.definition == part.definition;
  return std::max(first.blocks, part.blocks) <= multiprocessors;
}

}  // namespace

std::vector<Step> join_steps(std::vector<Step> steps, int multiprocessors) {
  std::vector<Step> result;
  bool last_has_moved = false;
  for (Step& step : steps) {
    step.info.joins_previous &= !last_has_moved;
    Step* joint = nullptr;
    for (size_t back = 1; back <= std::min(result.size(), kMostPassed); ++back) {
      Step& earlier = result[result.size() - back];
      if (!conflict(earlier, step, step.joins_previous) && has_room(earlier, step, multiprocessors))
        joint = &earlier;
      if (conflict(earlier, step, false)) break;
    }
    last_has_moved = joint != nullptr && joint != &result.back();
    if (joint == nullptr) {
      result.push_back(std::move(step));
      continue;
    }
    joint->info.absorb(step.info);
    joint->joins_previous &= step.joins_previous;
    joint->operands.insert(joint->operands.end(), step.operands.begin(), step.operands.end());
    std::get<Launch>(joint->work).parts.push_back(std::get<Launch>(step.work).parts[0]);
  }
  for (Step& step : result) {
    const auto* launch = std::get_if<Launch>(&step.work);
    if (launch != nullptr && launch->parts.size() > 1)
      step.info.name += text(", and ", launch->parts.size() - 1, " more");
  }
  return result;
}

}  // namespace glow::cuda
