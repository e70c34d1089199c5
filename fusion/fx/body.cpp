#include "fusion/fx/body.h"

#include <algorithm>

#include "torch_glow/ir/error.h"

namespace glow::fusion::fx {
namespace {

using Arguments = std::vector<aten::Argument>;

void import_sources(std::span<const Source> sources, const Operands& operands, Importer& importer,
                    Arguments& values) {
  importer.start(operands);
  for (size_t i = 0; i < sources.size(); ++i) {
    const IValue& value = *operands.values[i];
    if (value.isTensor()) {
      decline_unless(!value.toTensor().is_neg(), "a tensor is lazily negated");
      values.push_back({importer.next(sources[i])});
    } else {
      values.push_back(plain_argument(value));
    }
  }
}

aten::Argument filled(const aten::Argument& argument, const Arguments& values) {
  if (const auto* value = std::get_if<aten::Tensor>(&argument.held)) return values.at(value->id);
  const auto* items = std::get_if<Arguments>(&argument.held);
  if (items == nullptr) return argument;
  Arguments list;
  list.reserve(items->size());
  for (const aten::Argument& item : *items) list.push_back(filled(item, values));
  return {std::move(list)};
}

aten::Argument result_of(const Node& node, const Arguments& values, Importer& importer) {
  aten::Call call{node.op, node.overload, {}, {node.names.begin(), node.names.end()}};
  call.origin = static_cast<Origin>(values.size());
  call.arguments.reserve(node.arguments.size());
  for (const aten::Argument& argument : node.arguments)
    call.arguments.push_back(filled(argument, values));
  Arguments results = importer.apply(call);
  return results.size() == 1 ? std::move(results[0]) : aten::Argument{std::move(results)};
}

aten::Argument item_of(const aten::Argument& results, int64_t place) {
  const auto& items = std::get<Arguments>(results.held);
  decline_unless(place < std::ssize(items), "it gives fewer results than the graph expects");
  const auto* tensor = std::get_if<aten::Tensor>(&items[place].held);
  decline_unless(tensor == nullptr || *tensor != aten::Tensor(),
                 "a result is used that only PyTorch's own backward pass can read");
  return items[place];
}

}  // namespace

PartBody::PartBody(Part part)
    : Body(std::move(part.sources), part.outputs.size()),
      nodes_(std::move(part.nodes)),
      outputs_(std::move(part.outputs)),
      overrides_(std::move(part.overrides)) {
  for (const Node& node : nodes_) {
    if (!node.op.empty()) kinds_.push_back(Symbol::fromQualString(node.kind));
  }
}

SharedSettings PartBody::settings() const { return overrides_.applied(); }

std::variant<Translation, Refusal> PartBody::translate(const Operands& operands,
                                                       const Settings& settings, Tape* tape) const {
  const size_t first = sources.frozen.size() + sources.varying.size();
  std::optional<size_t> suspect;
  try {
    Importer importer(operands, settings, tape);
    Arguments values;
    values.reserve(first + nodes_.size());
    import_sources(sources.frozen, frozen, importer, values);
    import_sources(sources.varying, operands, importer, values);
    for (const Node& node : nodes_) {
      if (node.op.empty()) {
        const size_t whole = std::get<aten::Tensor>(node.arguments.at(0).held).id;
        suspect = whole - first;
        values.push_back(item_of(values.at(whole), std::get<int64_t>(node.arguments.at(1).held)));
      } else {
        suspect = values.size() - first;
        values.push_back(result_of(node, values, importer));
      }
    }
    std::vector<aten::Tensor> results;
    for (const int32_t output : outputs_) {
      suspect = output - first;
      const auto* tensor = std::get_if<aten::Tensor>(&values.at(output).held);
      decline_unless(tensor != nullptr, "its result is not a tensor");
      results.push_back(*tensor);
    }
    suspect.reset();
    Translation translation{importer.finish(results), kinds_, std::ssize(kinds_)};
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const aten::Result::Storage storage = translation.lowered.results[i].storage;
      if (is_untracked(outputs_[i], storage == aten::Result::Storage::Input))
        translation.untracked.push_back(i);
    }
    return translation;
  } catch (const Unsupported& refusal) {
    return Refusal{refusal.what(), suspect, suspect ? nodes_[*suspect].kind : ""};
  }
}

// Autograd forbids writes to a view that was made without it, and a view of an input needs a
// gradient if the input does.
bool PartBody::is_untracked(size_t value, bool shares_input) const {
  const size_t first = sources.frozen.size() + sources.varying.size();
  if (value < first) return false;
  const Node& node = nodes_[value - first];
  if (node.op == "aten::detach" || node.op == "aten::_unsafe_view") return true;
  const auto* base = shares_input ? std::get_if<aten::Tensor>(&node.arguments.at(0).held) : nullptr;
  return base != nullptr && is_untracked(base->id, true);
}

std::vector<Operator> PartBody::operators() const {
  std::vector<Operator> found;
  auto value = static_cast<Origin>(sources.frozen.size() + sources.varying.size());
  for (const Node& node : nodes_) {
    // Where it serves several layers, the modules are only the first one's.
    if (!node.op.empty())
      found.push_back({node.kind, node.source, uses > 1 ? "" : node.module, value});
    ++value;
  }
  return found;
}

}  // namespace glow::fusion::fx
