#include "fusion/saved/assemble.h"

#include <algorithm>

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

// State is the module's own, so that TorchScript copies it, and `state_dict` shows it. Such a copy
// parts tensors that share memory, so these are views of one buffer.
struct StateSlot {
  std::string attribute;
  at::Tensor view;  // Undefined if the attribute is the state itself.
};

bool share_memory(const IValue& a, const IValue& b) {
  return a.isTensor() && b.isTensor() && a.toTensor().dtype() == b.toTensor().dtype() &&
         a.toTensor().has_storage() && a.toTensor().is_alias_of(b.toTensor());
}

std::vector<StateSlot> add_state(jit::Module& module, const std::vector<IValue>& state) {
  std::vector<StateSlot> slots;
  for (const IValue& value : state) {
    const auto is_alias = [&](const IValue& other) { return share_memory(value, other); };
    StateSlot& slot = slots.emplace_back("state" + std::to_string(slots.size()));
    if (std::ranges::count_if(state, is_alias) > 1) {
      slot = {slots[std::ranges::find_if(state, is_alias) - state.begin()].attribute,
              value.toTensor()};
      const auto count = static_cast<int64_t>(slot.view.storage().nbytes() / slot.view.itemsize());
      module.register_buffer(slot.attribute, slot.view.as_strided({count}, {1}, 0).detach());
    } else if (value.isTensor()) {
      module.register_buffer(slot.attribute, value.toTensor());
    } else {
      module.register_attribute(slot.attribute, c10::unshapedType(value.type()), value);
    }
  }
  return slots;
}

jit::Value* read_state(jit::Value* self, const StateSlot& slot) {
  jit::Graph& graph = *self->owningGraph();
  jit::Value* held = graph.insertGetAttr(self, slot.attribute);
  if (!slot.view.defined()) return held;
  return graph.insert(
      c10::aten::as_strided,
      {held, slot.view.sizes().vec(), slot.view.strides().vec(), slot.view.storage_offset()});
}

void assign_to_themselves(jit::Value* module) {
  jit::Graph& graph = *module->owningGraph();
  for (const c10::ClassAttribute& attribute :
       module->type()->expectRef<c10::ClassType>().getAttributes()) {
    jit::Value* value = graph.insertGetAttr(module, attribute.getName());
    if (value->type()->is_module()) {
      assign_to_themselves(value);
    } else {
      graph.insertNode(graph.createSetAttr(module, attribute.getName(), value));
    }
  }
}

// Freezing would drop the attributes that only the archive reads, and make the archive a constant,
// whose code TorchScript does not save. Assignments prevent both, even if they are never reached.
void keep_attributes(jit::Value* self, jit::Value* archive, jit::Value* result) {
  jit::Graph& graph = *self->owningGraph();
  jit::Value* never = graph.insert(c10::aten::__is__, {result, archive});
  jit::Node* branch = graph.insertNode(graph.create(c10::prim::If, {never}, 0));
  const jit::WithInsertPoint inside(branch->addBlock());
  assign_to_themselves(self);
  branch->addBlock();
}

// def method(self, a, b): return self.archive.call(number, (a, b), (self.state0, ...))
void add_entry(jit::Module& module, int64_t number, const MethodSource& method,
               const std::vector<StateSlot>& state) {
  const auto graph = std::make_shared<jit::Graph>();
  jit::Value* self = graph->addInput("self")->setType(module.type());
  std::vector<c10::Argument> parameters{c10::Argument("self", module.type())};
  std::vector<jit::Value*> arguments, held;
  for (const c10::Argument& parameter : method.parameters) {
    parameters.push_back(parameter);
    arguments.push_back(graph->addInput(parameter.name())->setType(parameter.type()));
  }
  for (const StateSlot& slot : state) held.push_back(read_state(self, slot));
  jit::Value* archive = graph->insertGetAttr(self, kArchive);
  jit::Node* call = graph->create(c10::prim::CallMethod,
                                  {archive, graph->insertConstant(number),
                                   graph->insertNode(graph->createTuple(arguments))->output(),
                                   graph->insertNode(graph->createTuple(held))->output()});
  jit::Value* result = graph->insertNode(call->s_(c10::attr::name, "call"))->output();
  keep_attributes(self, archive, result->setType(c10::AnyType::get()));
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
  const std::vector<StateSlot> state = add_state(module, store.state());
  for (int64_t i = 0; i < std::ssize(methods); ++i) add_entry(module, i, methods[i], state);
  return module;
}

}  // namespace glow::fusion
