#include "fusion/saved/graphs.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/zeros.h>
#include <c10/util/hash.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/passes/lower_tuples.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include <algorithm>

#include "fusion/packed.h"
#include "fusion/saved/assemble.h"
#include "fusion/script/effects.h"
#include "fusion/script/guard.h"
#include "fusion/script/snapshot.h"

namespace glow::fusion {
namespace {

// How an attribute's name begins. A tensor in a file would forget that it stood for a Python
// number, which promotes differently. And map_location would move it, as it would a traced size.
constexpr const char* kWeight = "weight";
constexpr const char* kPythonNumber = "number";
constexpr const char* kSizeLike = "scalar";
constexpr const char* kDeviceProbe = "device";  // An empty tensor on it.

// Enough to tell different weights apart.
constexpr size_t kHashedBytes = 256;

std::optional<std::string_view> bytes_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || tensor.layout() != at::kStrided ||
      tensor.is_nested() || tensor.is_quantized() || tensor.is_conj() || tensor.is_neg() ||
      !tensor.is_non_overlapping_and_dense()) {
    return std::nullopt;
  }
  return std::string_view(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
}

size_t content_hash(const IValue& value) {
  if (!value.isTensor()) return value.isInt() ? value.toInt() : 0;
  const std::string_view bytes = bytes_of(value.toTensor()).value_or("");
  return c10::get_hash(bytes.size(), bytes.substr(0, kHashedBytes));
}

bool same_content(const IValue& a, const IValue& b) {
  if (a.isTensor() && b.isTensor()) {
    const at::Tensor &x = a.toTensor(), &y = b.toTensor();
    if (x.is_same(y)) return true;
    const auto bytes = bytes_of(x), others = bytes_of(y);
    return bytes && others && x.scalar_type() == y.scalar_type() && x.sizes() == y.sizes() &&
           x.strides() == y.strides() && *bytes == *others;
  }
  if (is_packed(a) && is_packed(b)) {
    if (identity_of(a) == identity_of(b)) return true;
    const auto x = unpack(a), y = unpack(b);
    return x && y && *a.type() == *b.type() &&
           std::ranges::equal(x->fields, y->fields, same_content, &Unpacked::Field::value,
                              &Unpacked::Field::value);
  }
  if (a.isIntList() && b.isIntList()) return a.toIntVector() == b.toIntVector();
  return a.tagKind() == b.tagKind() && !a.isComplexDouble() && a.is(b);
}

bool is_size_like(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return bytes_of(tensor) && tensor.dim() == 0 &&
         (type == at::kLong || type == at::kDouble || type == at::kBool);
}

// TorchScript garbles such a string in code, but not in an attribute.
bool holds_wide_text(const IValue& value) {
  bool found = false;
  value.visit([&](const IValue& part) {
    const auto is_wide = [](unsigned char byte) { return byte > 127; };
    found |= part.isString() && std::ranges::any_of(part.toStringRef(), is_wide);
    return found;
  });
  return found;
}

at::Tensor number_tensor(const at::Scalar& number, bool is_wrapped) {
  at::Tensor tensor = at::scalar_to_tensor(number);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(is_wrapped);
  return tensor;
}

// It stands for a wrapped number in the code of a ScriptModule that the package pickles.
const jit::RegisterOperators number_operator({jit::Operator(
    "glow::python_number(Scalar number) -> Tensor",
    [](jit::Stack& stack) { stack.back() = number_tensor(stack.back().toScalar(), true); },
    c10::AliasAnalysisKind::FROM_SCHEMA)});

std::vector<jit::Node*> nodes_of_kind(jit::Graph& graph, Symbol kind) {
  std::vector<jit::Node*> found;
  for_each_node(graph.block(), [&](jit::Node* node) {
    if (node->kind() == kind) found.push_back(node);
  });
  return found;
}

void replace_node(jit::Node* node, jit::Value* value) {
  node->output()->replaceAllUsesWith(value);
  node->destroy();
}

// The graph with all that it only reads of its owner as constants. The owner is appended to its
// inputs and to `state` if it is still needed.
std::shared_ptr<jit::Graph> without_owner(jit::Graph& source, const std::optional<IValue>& owner,
                                          std::vector<IValue>& state) {
  std::shared_ptr<jit::Graph> graph = source.copy();
  for (jit::Node* node : nodes_of_kind(*graph, kHeldModule)) {
    state.push_back(node->ival(c10::attr::value));
    replace_node(node, graph->addInput()->setType(node->output()->type()));
  }
  jit::Inline(*graph);
  jit::LowerSimpleTuples(graph);
  if (!owner) return graph;
  fold_attributes(graph, *owner);
  const std::vector<jit::Node*> reads = nodes_of_kind(*graph, c10::prim::GetAttr);
  for (auto read = reads.rbegin(); read != reads.rend(); ++read) {
    if (!(*read)->hasUses()) (*read)->destroy();
  }
  if (jit::Value* self = graph->inputs()[0]; self->hasUses()) {
    self->replaceAllUsesWith(graph->addInput()->setType(self->type()));
    state.push_back(*owner);
  }
  graph->eraseInput(0);
  return graph;
}

// Effects does not count a write to a list's item as one to the list.
bool is_written_within(const jit::Value* value, const Effects& effects) {
  const auto writes_item = [&](const jit::Use& use) {
    const Symbol kind = use.user->kind();
    const auto is_written = [&](auto* item) { return is_written_within(item, effects); };
    return (kind == c10::aten::__getitem__ || kind == c10::aten::slice ||
            kind == c10::prim::ListUnpack) &&
           std::ranges::any_of(use.user->outputs(), is_written);
  };
  return effects.is_written(value) || (value->type()->kind() == c10::TypeKind::ListType &&
                                       std::ranges::any_of(value->uses(), writes_item));
}

jit::Value* insert_saved(jit::Graph& graph, const std::string& name, const IValue& saved) {
  if (name.starts_with(kDeviceProbe)) return graph.insertConstant(saved.toTensor().device());
  if (!name.starts_with(kWeight))
    return graph.insertConstant(number_tensor(saved.toScalar(), name.starts_with(kPythonNumber)));
  if (!holds_packed(*saved.type())) return graph.insertConstant(saved);
  // PyTorch refuses a loaded object, which would keep its file's code alive if that held the graph.
  jit::Node* node = graph.insertNode(graph.create(c10::prim::Constant));
  return node->ival_(c10::attr::value, saved)->output()->setType(saved.type());
}

}  // namespace

jit::Function& add_method(jit::Module& module, const std::string& name,
                          const std::shared_ptr<jit::Graph>& graph) {
  jit::Function* method = module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(module.type()->name().value(), name), graph);
  module.type()->addMethod(method);
  return *method;
}

GraphStore::GraphStore() : graphs_("__torch__.torch_glow.SourceGraphs") {}

GraphStore::Stored GraphStore::add(jit::Graph& source, const std::optional<IValue>& owner,
                                   std::vector<IValue> state,
                                   const std::vector<c10::Device>& movable) {
  const std::shared_ptr<jit::Graph> graph = without_owner(source, owner, state);
  std::vector<std::pair<jit::Node*, bool>> constants;  // And whether each may change.
  settle_guards(*graph);
  {
    const Effects effects(graph);
    for (jit::Node* node : nodes_of_kind(*graph, c10::prim::Constant)) {
      const c10::Type& type = *node->output()->type();
      if (!node->hasAttribute(c10::attr::value) || type.kind() == c10::TypeKind::FunctionType)
        continue;
      const bool is_object = type.kind() == c10::TypeKind::ClassType && !holds_packed(type);
      const bool is_written = holds_tensor(type) && is_written_within(node->output(), effects);
      constants.emplace_back(node, is_object || is_written);
    }
  }
  protect_guards(*graph);
  jit::Value* self = graph->insertInput(0, "self")->setType(graphs_.type());
  for (const auto& [node, may_change] : constants) {
    const IValue value = jit::toIValue(node->output()).value();
    const c10::TypePtr type = c10::unshapedType(node->output()->type());
    const jit::WithInsertPoint here(node);
    if (!node->hasUses()) {
      node->destroy();
    } else if (may_change &&
               !(value.isTensor() && value.unsafeToTensorImpl()->is_wrapped_number())) {
      replace_node(node, graph->addInput()->setType(type));
      state.push_back(value);
    } else if (holds_tensor(*type) || holds_packed(*type) || holds_wide_text(value)) {
      replace_node(node, lift(self, value, type));
    } else if (value.isDevice() && std::ranges::count(movable, value.toDevice()) > 0) {
      jit::Value* probe = read(self, kDeviceProbe, at::zeros({0}, value.toDevice()), nullptr);
      replace_node(node, graph->insert(c10::prim::device, {probe}));
    }
  }
  Stored stored{"graph" + std::to_string(graphs_.type()->methods().size())};
  for (const IValue& item : state) stored.state.push_back(place_of(item));
  add_method(graphs_, stored.name, graph);
  return stored;
}

jit::Value* GraphStore::lift(jit::Value* self, const IValue& value, const c10::TypePtr& type) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    if (is_number || is_size_like(tensor)) {
      jit::Value* number =
          read(self, is_number ? kPythonNumber : kSizeLike, tensor.item(), nullptr);
      return self->owningGraph()->insert(c10::prim::NumToTensor, {number});
    }
  }
  return read(self, kWeight, value, type);
}

jit::Value* GraphStore::read(jit::Value* self, const std::string& kind, const IValue& value,
                             const c10::TypePtr& type) {
  const size_t hash = content_hash(value);
  const auto [first, last] = attributes_.equal_range(hash);
  auto found = std::find_if(first, last, [&](const auto& known) {
    return known.second.starts_with(kind) && same_content(graphs_.attr(known.second), value);
  });
  if (found == last) {
    found = attributes_.emplace(hash, kind + std::to_string(attributes_.size()));
    graphs_.register_attribute(found->second, type ? type : c10::unshapedType(value.type()),
                               reinterprets(value) ? IValue(value.toTensor().clone()) : value);
  }
  return self->owningGraph()->insertGetAttr(self, found->second);
}

int64_t GraphStore::place_of(const IValue& state) {
  const auto found = std::ranges::find_if(state_, [&](const IValue& x) { return x.is(state); });
  if (found != state_.end()) return found - state_.begin();
  TORCH_CHECK(!reinterprets(state),
              "This lowered module cannot be saved as TorchScript: it writes to memory that it "
              "holds under two dtypes");
  state_.push_back(state);
  return std::ssize(state_) - 1;
}

bool GraphStore::reinterprets(const IValue& value) {
  if (!value.isTensor() || !value.toTensor().has_storage()) return false;
  const at::Tensor& tensor = value.toTensor();
  const auto first = dtypes_.emplace(tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type());
  return first.first->second != tensor.scalar_type();
}

std::shared_ptr<jit::Graph> restored_graph(const jit::Module& graphs, const std::string& name) {
  std::shared_ptr<jit::Graph> graph = graphs.get_method(name).graph()->copy();
  jit::Value* self = graph->inputs()[0];
  const jit::WithInsertPoint at_start(graph->prependNode(graph->createNone()));
  std::unordered_map<std::string, jit::Value*> constants;
  while (self->hasUses()) {
    jit::Node* read = self->uses().back().user;
    const std::string attribute = read->s(c10::attr::name);
    jit::Value*& constant = constants[attribute];
    if (!constant) constant = insert_saved(*graph, attribute, graphs.attr(attribute));
    // Any other attribute is only read to be converted.
    while (!attribute.starts_with(kWeight) && read->hasUses())
      replace_node(read->output()->uses().back().user, constant);
    replace_node(read, constant);
  }
  graph->eraseInput(0);
  return graph;
}

}  // namespace glow::fusion
