#include "fusion/saved/assemble.h"

#include "fusion/modes.h"
#include "fusion/saved/archive.h"
#include "fusion/saved/graphs.h"
#include "fusion/saved/settings.h"

namespace glow::fusion {
namespace {

Record variant_record(const VariantSource& source, GraphStore& store) {
  Record record = source.conditions.copy();
  std::vector<c10::Device> movable;
  if (record.contains("pattern")) movable = Pattern(record.at("pattern").toGenericDict()).devices();
  const GraphStore::Stored stored = store.add(*source.graph, source.owner, source.state, movable);
  record.insert("graph", stored.name);
  record.insert("state", stored.state);
  if (source.settings) record.insert("settings", saved_settings(*source.settings));
  return record;
}

Record method_record(const MethodSource& source, GraphStore& store) {
  std::vector<std::string> parameters;
  for (const c10::Argument& parameter : source.parameters) parameters.push_back(parameter.name());
  std::vector<IValue> variants;
  for (const VariantSource& variant : source.variants)
    variants.emplace_back(variant_record(variant, store));
  Record record = new_record();
  record.insert("name", source.name);
  record.insert("parameters", parameters);
  record.insert("examples", source.examples);
  record.insert("variants", tuple_of(std::move(variants)));
  return record;
}

// State is the module's own, so that TorchScript copies it, and `state_dict` shows it.
std::string add_state(jit::Module& module, size_t place, const IValue& value) {
  std::string name = "state" + std::to_string(place);
  if (value.isTensor()) {
    module.register_buffer(name, value.toTensor());
  } else {
    module.register_attribute(name, c10::unshapedType(value.type()), value);
  }
  return name;
}

// def method(self, a, b): return self.archive.call(number, (a, b), (self.state0, ...))
void add_entry(jit::Module& module, int64_t number, const MethodSource& method,
               const std::vector<std::string>& state) {
  const auto graph = std::make_shared<jit::Graph>();
  jit::Value* self = graph->addInput("self")->setType(module.type());
  std::vector<c10::Argument> parameters{c10::Argument("self", module.type())};
  std::vector<jit::Value*> arguments, held;
  for (const c10::Argument& parameter : method.parameters) {
    parameters.push_back(parameter);
    arguments.push_back(graph->addInput(parameter.name())->setType(parameter.type()));
  }
  for (const std::string& name : state) held.push_back(graph->insertGetAttr(self, name));
  jit::Node* call = graph->create(
      c10::prim::CallMethod, {graph->insertGetAttr(self, kArchive), graph->insertConstant(number),
                              graph->insertNode(graph->createTuple(arguments))->output(),
                              graph->insertNode(graph->createTuple(held))->output()});
  jit::Value* result = graph->insertNode(call->s_(c10::attr::name, "call"))->output();
  result->setType(c10::AnyType::get());
  if (*method.result != *result->type()) result = graph->insertUncheckedCast(result, method.result);
  graph->registerOutput(result);
  add_method(module, method.name, graph)
      .setSchema({method.name, "", std::move(parameters), {c10::Argument("", method.result)}});
}

}  // namespace

jit::Module assemble(const std::vector<MethodSource>& methods) {
  const LastingMode lasting;
  GraphStore store;
  std::vector<IValue> records;
  for (const MethodSource& method : methods) records.emplace_back(method_record(method, store));
  Record contents = new_record();
  contents.insert("graphs", store.graphs()._ivalue());
  contents.insert("methods", tuple_of(std::move(records)));

  jit::Module module("__torch__.torch_glow.LoweredModule");
  module.register_attribute("training", c10::BoolType::get(), false);
  const IValue archive = c10::make_intrusive<Archive>(contents);
  module.register_attribute(kArchive, archive.type(), archive);
  std::vector<std::string> state;
  for (const IValue& value : store.state()) state.push_back(add_state(module, state.size(), value));
  for (int64_t i = 0; i < std::ssize(methods); ++i) add_entry(module, i, methods[i], state);
  return module;
}

}  // namespace glow::fusion
