// Makes a lowered ScriptModule from source graphs.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "fusion/saved/record.h"
#include "fusion/script/nodes.h"
#include "torch_glow/runtime/settings.h"

namespace glow::fusion {

// The attribute that holds the Archive. PyTorch quotes its name when it does not know that class.
inline constexpr const char* kArchive = "import_or_link_torch_glow_to_load_this_module";

// A node whose `value` is a module, which no constant can be. That module becomes state.
inline const Symbol kHeldModule = Symbol::fromQualString("glow::held_module");

// Nothing but this graph's calls may change its owner, its state or its constants.
struct VariantSource {
  std::shared_ptr<jit::Graph> graph;
  std::optional<IValue> owner;  // Its first input.
  std::vector<IValue> state;    // Its last inputs. Other variants may share them.
  std::optional<Settings> settings;
  Record conditions = new_record();  // The rest of a Variant's record.
};

struct MethodSource {
  std::string name;
  std::vector<c10::Argument> parameters;
  c10::TypePtr result;
  Record examples = new_record();  // Tensors of the right dtypes and sizes, by parameter.
  std::vector<VariantSource> variants;
};

// The module shares the sources' weights and state.
jit::Module assemble(const std::vector<MethodSource>& methods);

}  // namespace glow::fusion
