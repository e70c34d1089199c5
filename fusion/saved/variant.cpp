#include "fusion/saved/variant.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include "fusion/journal.h"
#include "fusion/modes.h"
#include "fusion/saved/graphs.h"
#include "fusion/saved/settings.h"
#include "fusion/script/guard.h"

namespace glow::fusion {
namespace {

bool flag(const Record& record, const char* name) {
  return record.contains(name) && record.at(name).toBool();
}

bool have_shapes(std::span<const IValue> arguments, const std::vector<IValue>& examples) {
  auto next = examples.begin();
  for (const IValue& argument : arguments) {
    if (!argument.isTensor()) continue;
    const at::Tensor& given = argument.toTensor();
    if (next == examples.end() || given.is_nested()) return false;
    const at::Tensor& example = (next++)->toTensor();
    if (given.sizes() != example.sizes() || given.dtype() != example.dtype()) return false;
  }
  return next == examples.end();
}

// The random generators that a call may draw from before it reaches a guard, as they were.
class GeneratorStates {
 public:
  GeneratorStates(const CallValues& inputs, bool draws) {
    if (!draws) return;
    keep_generator(at::kCPU);
    for (const IValue& input : inputs) {
      if (input.isTensor() && input.toTensor().is_cuda()) keep_generator(input.toTensor().device());
    }
  }

  void restore() const {
    for (const auto& [device, state] : generators_) {
      at::Generator generator = at::globalContext().defaultGenerator(device);
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

 private:
  void keep_generator(c10::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generators_.emplace_back(device, generator.get_state());
  }

  std::vector<std::pair<c10::Device, at::Tensor>> generators_;
};

}  // namespace

Variant::Variant(jit::Module graphs, const Record& record)
    : graphs_(std::move(graphs)),
      name_(field(record, "graph").toStringRef()),
      state_(field(record, "state").toIntVector()),
      draws_(flag(record, "draws")),
      no_autocast_(flag(record, "no_autocast")) {
  if (record.contains("settings")) settings_ = record.at("settings").toGenericDict();
  if (record.contains("shapes")) shapes_ = items_of(record.at("shapes"));
  if (record.contains("pattern")) pattern_.emplace(record.at("pattern").toGenericDict());
  if (!record.contains("written")) return;
  for (const IValue& place : items_of(record.at("written"))) written_.push_back(place.toInt());
}

bool Variant::accepts(std::span<const IValue> arguments, std::span<const IValue> state,
                      CallValues& inputs, const std::vector<std::string>* names,
                      std::string* cause) const {
  if (shapes_ && !have_shapes(arguments, *shapes_)) return false;
  if (!pattern_) {
    inputs.append(arguments.begin(), arguments.end());
  } else if (!pattern_->match(arguments, inputs, names, cause)) {
    return false;
  }
  require_below(state_, state.size());
  for (const int64_t place : state_) inputs.push_back(state[place]);
  require_below(written_, inputs.size());
  return true;
}

IValue Variant::run(const CallValues& inputs) const {
  const c10::impl::ExcludeDispatchKeyGuard autocast(no_autocast_ ? c10::autocast_dispatch_keyset
                                                                 : c10::DispatchKeySet());
  const GeneratorStates before(inputs, draws_);
  try {
    return program().run_or_undo({inputs.data(), inputs.size()}, written_);
  } catch (const std::exception&) {
    before.restore();
    throw;
  }
}

std::string Variant::failed_guard(const CallValues& inputs) const {
  const GeneratorStates before(inputs, draws_);
  std::vector<at::Tensor> written;
  for (const int64_t place : written_) written.push_back(inputs[place].toTensor());
  Journal journal(std::move(written));
  journal.before_any_write();
  const auto undo = c10::make_scope_exit([&] {
    journal.undo();
    before.restore();
  });
  return first_failed_guard(restored_graph(graphs_, name_),
                            jit::Stack(inputs.begin(), inputs.end()));
}

std::optional<Settings> Variant::settings() const {
  return settings_ ? std::optional(loaded_settings(*settings_)) : std::nullopt;
}

const Program& Variant::program() const {
  if (is_fused_.load(std::memory_order_acquire)) return *program_;
  const std::scoped_lock lock(mutex_);
  if (!program_) {
    const LastingMode lasting;
    SharedSettings pinned;
    if (const auto loaded = settings())
      pinned = std::make_shared<Settings>(usable_settings(*loaded));
    program_.emplace(fused_copy(*restored_graph(graphs_, name_), std::nullopt, std::move(pinned)));
    is_fused_.store(true, std::memory_order_release);
  }
  return *program_;
}

}  // namespace glow::fusion
