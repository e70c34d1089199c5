#include "fusion/script/nodes.h"

#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>
#include <array>
#include <set>
#include <sstream>

#include "fusion/packed.h"
#include "torch_glow/aten/lowering.h"

namespace glow::fusion {
namespace {

template <size_t N>
bool is_among(const jit::Node* node, const std::array<std::string_view, N>& names) {
  return std::ranges::count(names, std::string_view(node->kind().toQualString())) > 0;
}

constexpr auto kStructural = std::to_array<std::string_view>(
    {"prim::ListConstruct", "prim::ListUnpack", "prim::TupleConstruct", "prim::TupleUnpack",
     "prim::TupleIndex", "prim::unchecked_cast", "prim::Uninitialized"});

// These move the items of a container about without looking at them.
constexpr auto kItemBlind =
    std::to_array<std::string_view>({"aten::__getitem__", "aten::len", "aten::slice", "aten::list",
                                     "aten::add", "aten::_unwrap_optional"});

constexpr auto kMetadata = std::to_array<std::string_view>(
    {"aten::size", "aten::sym_stride", "aten::dim", "aten::numel", "aten::len",
     "aten::is_floating_point", "aten::is_complex", "prim::dtype", "prim::device", "prim::layout",
     "prim::shape", "prim::is_cuda", "prim::is_cpu", "prim::is_nested", "prim::is_sparse",
     "prim::is_quantized"});

constexpr auto kToNumber = std::to_array<std::string_view>(
    {"aten::Float", "aten::Int", "aten::FloatImplicit", "aten::IntImplicit"});

constexpr auto kParameters = std::to_array<std::string_view>(
    {"scale", "zero_point", "output_scale", "output_zero_point", "Y_scale_i", "Y_zero_point_i"});

// How torch.jit.trace starts the name of a module's scope.
constexpr std::string_view kModuleScope = "__module.";

// The graph may come from another machine, so only the path's look can tell.
bool is_library_file(std::string_view path) {
  const auto has = [&](const char* part) { return path.find(part) != std::string_view::npos; };
  return has("-packages/torch/") || has("/pytorch/torch/") || has("/torch_glow/_");
}

// A loaded node's range is in the file's own code, which knows what it was printed from.
jit::SourceRange as_written(const jit::SourceRange& range) {
  return range.findSourceRangeThatGenerated().value_or(range);
}

bool is_keyable_type(const c10::Type& type) {
  using Kind = c10::TypeKind;
  switch (type.kind()) {
    case Kind::NoneType:
    case Kind::BoolType:
    case Kind::IntType:
    case Kind::FloatType:
    case Kind::NumberType:
    case Kind::StringType:
    case Kind::DeviceObjType:
    case Kind::TensorType: return true;
    case Kind::ClassType: return holds_packed(type);
    case Kind::ListType:
    case Kind::TupleType:
    case Kind::OptionalType:
      return std::ranges::all_of(type.containedTypes(),
                                 [](const auto& item) { return is_keyable_type(*item); });
    default: return false;
  }
}

bool has_tag(const jit::Node* node, at::Tag tag) {
  return std::ranges::count(node->getOperator().getTags(), tag) > 0;
}

// Whether the argument of that name is a constant that is true, or not zero.
bool is_set(const jit::Node* node, const char* name) {
  const auto position = node->schema().argumentIndexWithName(name);
  if (!position) return false;
  const auto value = jit::toIValue(node->input(*position));
  return value && (value->isBool() ? value->toBool() : value->isDouble() && value->toDouble() != 0);
}

}  // namespace

bool is_tensor(const jit::Value* value) {
  return value->type()->kind() == c10::TypeKind::TensorType;
}

bool holds_tensor(const c10::Type& type) {
  return type.kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type.containedTypes(),
                             [](const auto& item) { return holds_tensor(*item); });
}

bool is_keyable(const jit::Value* value) {
  return is_keyable_type(*value->type()) || value->mustBeNone();
}

bool speaks_of_tensors(const jit::Node* node) {
  if (node->kind() == c10::prim::ConstantChunk) return true;
  const c10::FunctionSchema* schema = node->maybeSchema();
  const auto mentions = [](const c10::Argument& item) { return holds_tensor(*item.type()); };
  return schema && (std::ranges::any_of(schema->arguments(), mentions) ||
                    std::ranges::any_of(schema->returns(), mentions));
}

bool reads_metadata(const jit::Node* node) {
  return is_among(node, kMetadata) && is_tensor(node->input(0));
}

bool wraps_size(const jit::Node* node) {
  return node->kind() == c10::prim::NumToTensor || node->kind() == c10::aten::_shape_as_tensor;
}

bool gives_parameter(const jit::Node* node) {
  const auto takes_parameter = [](const jit::Use& use) {
    const c10::FunctionSchema* schema = use.user->maybeSchema();
    return schema &&
           (schema->name().starts_with("quantized::") ||
            use.user->kind() == c10::aten::quantize_per_tensor) &&
           std::ranges::count(kParameters, schema->arguments().at(use.offset).name()) > 0;
  };
  return is_among(node, kToNumber) && is_tensor(node->input(0)) && node->output()->hasUses() &&
         std::ranges::all_of(node->output()->uses(), takes_parameter);
}

std::optional<c10::Device> upload_target(const jit::Node* node) {
  if (node->kind() != c10::aten::to || !node->hasNamedInput("device")) return std::nullopt;
  const auto source = node->get<at::Tensor>(c10::attr::self);
  const auto device = node->get(c10::attr::device);
  if (!source || !source->is_cpu() || source->dim() == 0 || !device || !device->isDevice() ||
      !device->toDevice().is_cuda()) {
    return std::nullopt;
  }
  return device->toDevice();
}

bool is_weight_constant(const jit::Node* node) {
  return node->kind() == c10::prim::Constant &&
         (holds_tensor(*node->output()->type()) || holds_packed(*node->output()->type()));
}

bool is_tensor_operator(const jit::Node* node) {
  return node->kind() == c10::prim::PythonOp ||
         (speaks_of_tensors(node) && !reads_metadata(node) && node->kind() != kGuard);
}

bool is_bookkeeping(const jit::Node* node) {
  if (is_among(node, kStructural)) return true;
  const c10::FunctionSchema* schema = node->maybeSchema();
  // An operator without operands reads global state.
  if (!schema || node->inputs().empty() || !(node->kind().is_aten() || node->kind().is_prim()) ||
      speaks_of_tensors(node) || schema->is_mutable() || schema->is_varret() ||
      node->hasSideEffects() || node->isNondeterministic()) {
    return false;
  }
  const auto inputs = node->inputs();
  if (std::ranges::none_of(inputs, [](auto* input) { return holds_tensor(*input->type()); })) {
    return true;
  }
  const bool tests_identity =
      node->kind() == c10::aten::__is__ || node->kind() == c10::aten::__isnot__;
  return tests_identity ? std::ranges::any_of(inputs, &jit::Value::mustBeNone)
                        : is_among(node, kItemBlind);
}

std::string why_unsupported(const jit::Node* node) {
  if (node->kind() == c10::prim::ConstantChunk || node->kind() == kGuard) return {};
  const c10::FunctionSchema& schema = node->schema();
  constexpr const char* kRandom = "it draws random numbers";
  if (!aten::has_rule(schema.name(), schema.overload_name())) {
    if (node->isNondeterministic()) return kRandom;
    if (has_tag(node, at::Tag::dynamic_output_shape)) return "its result's shape depends on data";
    if (has_tag(node, at::Tag::data_dependent_output)) return "it turns data into a Python value";
    return "there is no rule for this operator";
  }
  // In a group, that one constant would leave all the nodes to PyTorch.
  if (upload_target(node)) return "it copies a CPU tensor to a GPU";
  if ((is_set(node, "train") && is_set(node, "p")) || is_set(node, "dropout_p")) return kRandom;
  return {};
}

std::string operator_name(const jit::Node* node) {
  return node->kind() == c10::prim::ConstantChunk ? "aten::chunk" : node->kind().toQualString();
}

bool is_blocklisted(const jit::Node* node, const std::vector<std::string>& blocklist) {
  return std::ranges::any_of(blocklist, [&](const std::string& name) {
    return name == node->kind().toQualString() || name == operator_name(node);
  });
}

std::vector<std::string> operator_names() {
  std::set<std::string> names(kStructural.begin(), kStructural.end());
  names.insert({"prim::Constant", "prim::GetAttr"});
  for (const auto& op : jit::getAllOperators()) names.insert(op->schema().name());
  return {names.begin(), names.end()};
}

std::string source_line(const jit::Node* node) {
  const jit::SourceRange range = as_written(node->sourceRange());
  if (!range.source()) return {};
  // A traced node's source is the Python stack, innermost first, as lines of "file(line): name".
  std::istringstream frames(range.text().str());
  for (std::string frame; std::getline(frames, frame);) {
    const size_t close = frame.rfind("): ");
    const size_t open = frame.rfind('(', close);
    if (close == std::string::npos || open == std::string::npos) break;
    if (is_library_file(frame)) continue;
    return frame.substr(0, open) + ":" + frame.substr(open + 1, close - open - 1);
  }
  // A scripted node also knows the calls that it was inlined from, the outermost first.
  std::vector<jit::SourceRange> ranges;
  if (const auto calls = node->callstack()) {
    for (const auto& call : (*calls)->vec())
      ranges.push_back(as_written(std::get<jit::SourceRange>(call)));
  }
  ranges.push_back(range);
  std::string line;
  for (const jit::SourceRange& each : ranges) {
    const auto place = each.source() ? each.file_line_col() : std::nullopt;
    if (place && (line.empty() || is_library_file(line) || !is_library_file(std::get<0>(*place))))
      line = std::get<0>(*place) + ":" + std::to_string(std::get<1>(*place));
  }
  return line;
}

std::string module_path(const jit::Node* node) {
  if (const jit::ScopePtr scope = const_cast<jit::Node*>(node)->scope();
      scope && !scope->isBlank()) {
    const std::string_view name = scope->name().toUnqualString();
    if (name.starts_with(kModuleScope)) return std::string(name.substr(kModuleScope.size()));
  }
  std::string path;
  if (const auto calls = node->callstack()) {
    for (const auto& call : (*calls)->vec()) {
      const auto& module = std::get<jit::kModuleInstanceInfo>(call);
      // TorchScript's names for the caller's own module, and for one that is no attribute of it.
      if (!module || module->instance_name() == "SELF" ||
          module->instance_name() == "INSTANCE_NAME_UNKNOWN") {
        continue;
      }
      path += (path.empty() ? "" : ".") + module->instance_name();
    }
  }
  return path;
}

jit::ScopePtr scope_of_module(const std::string& path) {
  const jit::ScopePtr root = c10::make_intrusive<jit::Scope>();
  return path.empty() ? root : root->push(Symbol::scope(std::string(kModuleScope) + path));
}

Origin origin_of(const jit::Node* node) {
  return node->outputs().empty() ? kNoOrigin : static_cast<Origin>(node->output(0)->unique());
}

}  // namespace glow::fusion
