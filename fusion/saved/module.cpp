#include "fusion/saved/module.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/passes/inliner.h>

#include "fusion/modes.h"
#include "fusion/packed.h"
#include "fusion/saved/archive.h"
#include "fusion/saved/assemble.h"
#include "fusion/saved/settings.h"
#include "fusion/script/constants.h"
#include "fusion/script/snapshot.h"

namespace glow::fusion {
namespace {

constinit thread_local int deferrals = 0;

Record contents_of(const jit::Module& module) {
  return module.attr(kArchive).toCustomClass<Archive>()->contents();
}

std::optional<Record> find_method(const jit::Module& module, const std::string& name) {
  if (!is_lowered(module)) return std::nullopt;
  for (const IValue& method : items_of(field(contents_of(module), "methods"))) {
    if (field(method.toGenericDict(), "name").toStringRef() == name) return method.toGenericDict();
  }
  return std::nullopt;
}

std::optional<Settings> settings_in(const Record& variant) {
  if (!variant.contains("settings")) return std::nullopt;
  return loaded_settings(variant.at("settings").toGenericDict());
}

// A copy of the record, in which `edit` has made a copy of each record of this field.
template <typename Edit>
Record with_each(const Record& record, const char* name, const Edit& edit) {
  std::vector<IValue> items = items_of(field(record, name));
  for (IValue& item : items) item = edit(item.toGenericDict());
  Record edited = record.copy();
  edited.insert_or_assign(name, tuple_of(std::move(items)));
  return edited;
}

jit::Module copy_of(const jit::Module& module) {
  const LastingMode lasting;
  const at::NoGradGuard no_gradients;
  const DeferredChecks deferred;
  const IValue original = module._ivalue();
  auto memo = copies_of_views(original);
  return {copy_module(original, memo).toObject()};
}

}  // namespace

jit::Module lower(const jit::Module& module, const Settings& settings, const std::string& method) {
  TORCH_CHECK(module.find_method(method), "The module has no method named ", method);
  if (is_lowered(module)) return with_settings(module, settings);
  const jit::Module twin = copy_of(module);
  const c10::FunctionSchema& schema = twin.get_method(method).function().getSchema();
  const std::shared_ptr<jit::Graph> graph = twin.get_method(method).graph()->copy();
  jit::Inline(*graph);
  own_constants(*graph);
  return assemble(
      {{.name = method,
        .parameters = {schema.arguments().begin() + 1, schema.arguments().end()},
        .result = schema.returns().at(0).type(),
        .variants = {{.graph = graph, .owner = twin._ivalue(), .settings = settings}}}});
}

bool is_lowered(const jit::Module& module) { return module.hasattr(kArchive); }

std::optional<Settings> settings_of(const jit::Module& module, const std::string& method) {
  const std::optional<Record> record = find_method(module, method);
  if (!record) return std::nullopt;
  return settings_in(items_of(field(*record, "variants")).back().toGenericDict());
}

std::vector<ExampleInput> example_inputs(const jit::Module& module, const std::string& method) {
  std::vector<ExampleInput> inputs;
  if (const std::optional<Record> record = find_method(module, method)) {
    for (const auto& example : field(*record, "examples").toGenericDict()) {
      const at::Tensor& tensor = example.value().toTensor();
      inputs.push_back({example.key().toStringRef(), tensor.scalar_type(), tensor.sizes().vec()});
    }
  }
  return inputs;
}

jit::Module with_settings(const jit::Module& module, const std::optional<Settings>& settings) {
  return with_changed_settings(module, [&](const auto&) { return settings; });
}

jit::Module with_changed_settings(const jit::Module& module, const SettingsChange& change) {
  const auto edit_variant = [&](const Record& variant) {
    Record edited = variant.copy();
    std::ignore = edited.erase("settings");
    if (const std::optional<Settings> settings = change(settings_in(variant)))
      edited.insert("settings", saved_settings(*settings));
    return edited;
  };
  const auto edit_method = [&](const Record& method) {
    return with_each(method, "variants", edit_variant);
  };
  const jit::Module twin = copy_of(module);
  for (jit::Module part : twin.modules()) {
    if (!is_lowered(part)) continue;
    auto archive =
        c10::make_intrusive<Archive>(with_each(contents_of(part), "methods", edit_method));
    archive->check_settings();
    part.setattr(kArchive, std::move(archive));
  }
  return twin;
}

DeferredChecks::DeferredChecks() { ++deferrals; }
DeferredChecks::~DeferredChecks() { --deferrals; }
bool DeferredChecks::are_active() { return deferrals > 0; }

}  // namespace glow::fusion
