#include "fusion/inspect/narrow.h"

#include <numeric>
#include <ranges>

namespace glow::fusion {
namespace {

class Narrower {
 public:
  Narrower(Tape tape, SharedSettings settings)
      : tape_(std::move(tape)), settings_(std::move(settings)) {
    drop_dead_calls();
  }

  std::optional<Culprit> find() {
    // Rounding to fp16 moves every product a little, which would hide a worse fault behind it.
    for (const bool as_half : {true, false}) {
      if (as_half && !settings_->convert_to_fp16 && !settings_->convert_fused_to_fp16) continue;
      // With every value returned, a difference stays in sight although a later node hides it. But
      // some only show in the kernels that the group really has.
      for (const bool returns_all : {true, false}) {
        tolerance_.as_half = as_half;
        returns_all_ = returns_all;
        if (auto culprit = bisect()) return culprit;
      }
    }
    return std::nullopt;
  }

 private:
  std::optional<Culprit> bisect() {
    size_t agreeing = 0, differing = tape_.calls.size();
    std::optional<Culprit> culprit = differing > 0 ? attempt(0, differing) : std::nullopt;
    if (!culprit) return std::nullopt;
    while (differing - agreeing > 1) {
      const size_t middle = std::midpoint(agreeing, differing);
      std::optional<Culprit> earlier = attempt(0, middle);
      (earlier ? differing : agreeing) = middle;
      if (earlier) culprit = std::move(earlier);
    }
    returns_all_ = false;
    for (size_t length = 1; length < differing; length *= 2) {
      if (auto shorter = attempt(differing - length, differing)) return shorter;
    }
    return culprit;
  }

  // These only served to work out sizes, or to check guards.
  void drop_dead_calls() {
    for (const aten::Tensor result : tape_.results) last_use_[result.id] = kEnd;
    std::vector<Tape::Call> live;
    for (Tape::Call& call : tape_.calls | std::views::reverse) {
      const Handles written = handles_written_by(call);
      const auto is_used = [&](int32_t id) { return last_use_.contains(id); };
      if (written.empty() && std::ranges::none_of(handles_in(call.results), is_used)) continue;
      for (const int32_t id : written) last_use_[id] = kEnd;
      for (const int32_t id : handles_in(call.arguments))
        last_use_.emplace(id, -std::ssize(live) - 1);
      live.push_back(std::move(call));
    }
    tape_.calls.assign(live.rbegin(), live.rend());
  }

  std::span<const Tape::Call> calls(size_t first, size_t end) const {
    return std::span(tape_.calls).subspan(first, end - first);
  }

  // The values that these calls give or write, and that are used after them, or at all.
  Handles results_of(size_t first, size_t end) const {
    Handles results;
    for (const Tape::Call& call : calls(first, end)) {
      results.merge(handles_in(call.results));
      results.merge(handles_written_by(call));
    }
    const int64_t place = static_cast<int64_t>(end) - std::ssize(tape_.calls);
    std::erase_if(results, [&](int32_t id) {
      const auto use = last_use_.find(id);
      return use == last_use_.end() || (!returns_all_ && use->second < place);
    });
    return results;
  }

  // The inputs of the calls from `first` to `end`, as PyTorch leaves them before those.
  Tape inputs_at(size_t first, size_t end) const {
    Tape inputs{tape_.tensors, tape_.objects};
    if (first == 0) return inputs;
    Handles wanted, made;
    for (const Tape::Call& call : calls(first, end)) {
      for (const int32_t id : handles_in(call.arguments)) {
        const auto input = tape_.tensors.find(id);
        if (!made.contains(id) && (input == tape_.tensors.end() || !input->second.is_number))
          wanted.insert(id);
      }
      made.merge(handles_in(call.results));
    }
    const std::vector<IValue> values = Excerpt(tape_, calls(0, first), wanted).run(nullptr);
    const Handles weights = weights_before(first);
    for (size_t i = 0; const int32_t id : wanted) {
      Tape::Input& input = inputs.tensors[id];
      input.value = values[i++];
      if (!tape_.tensors.contains(id) && weights.contains(id)) input.binding = weight_binding();
    }
    return inputs;
  }

  // What is computed from weights alone is one too, since backends pack it and fp16 rounds it.
  Handles weights_before(size_t end) const {
    Handles weights;
    for (const auto& [id, input] : tape_.tensors) {
      if (input.binding != Binding::Activation) weights.insert(id);
    }
    for (const Tape::Call& call : calls(0, end)) {
      const Handles operands = handles_in(call.arguments);
      if (!operands.empty() && std::ranges::includes(weights, operands))
        weights.merge(handles_in(call.results));
    }
    return weights;
  }

  Binding weight_binding() const {
    const auto is_live = [](const auto& entry) { return entry.second.binding == Binding::Live; };
    return std::ranges::any_of(tape_.tensors, is_live) ? Binding::Live : Binding::Frozen;
  }

  std::optional<Culprit> attempt(size_t first, size_t end) const {
    Excerpt excerpt(inputs_at(first, end), calls(first, end), results_of(first, end));
    const std::vector<IValue> ours = excerpt.run(settings_), theirs = excerpt.run(nullptr);
    for (size_t i = ours.size(); i-- > 0;) {
      if (!ours[i].isTensor()) continue;
      Comparison comparison = compare(ours[i].toTensor(), theirs[i].toTensor(), tolerance_);
      if (comparison.agrees) continue;
      const Tape::Call& last = tape_.calls[end - 1];
      return Culprit{last.origin, last.op, tolerance_, std::move(comparison), std::move(excerpt)};
    }
    return std::nullopt;
  }

  static constexpr int64_t kEnd = 0;

  Tape tape_;
  SharedSettings settings_;
  // The place of each value's last user, counted back from the end, so that the last call's is -1.
  std::unordered_map<int32_t, int64_t> last_use_;
  Tolerance tolerance_;
  bool returns_all_ = true;
};

}  // namespace

std::optional<Culprit> narrow(Tape tape, const SharedSettings& settings) {
  return Narrower(std::move(tape), settings).find();
}

}  // namespace glow::fusion
