#include "fusion/script/operator.h"

#include <torch/csrc/jit/runtime/custom_operator.h>

#include <map>

#include "fusion/script/cut.h"
#include "fusion/script/interpreted.h"
#include "fusion/script/translate.h"

namespace glow::fusion {
namespace {

class ScriptBody final : public Body {
 public:
  ScriptBody(std::shared_ptr<jit::Graph> graph, const GraphSources& found, GroupContext context)
      : Body(found.sources, graph->outputs().size()),
        graph_(std::move(graph)),
        values_(found.values),
        context_(std::move(context)) {
    veto = context_.veto;
  }

  SharedSettings settings() const override {
    if (context_.pinned) return context_.pinned;
    SharedSettings current = current_settings();
    return current->fusion ? std::move(current) : nullptr;
  }

  std::variant<Translation, Refusal> translate(const Operands& operands, const Settings& settings,
                                               Tape* tape) const override {
    bool is_listed = false;
    if (!settings.blocklist.empty()) {
      for_each_node(graph_->block(), [&](const jit::Node* node) {
        is_listed |= is_blocklisted(node, settings.blocklist);
      });
    }
    if (is_listed) return Refusal{.is_wanted = true};
    return fusion::translate(graph_, *this, values_, operands, settings, tape);
  }

  const Fallback& original() const override {
    const std::scoped_lock lock(original_mutex_);
    if (!original_) original_.emplace(graph_, std::vector<Leftover>());
    return *original_;
  }

  std::shared_ptr<const Fallback> pieces_around(const Refusal& refusal,
                                                const SharedSettings& settings) const override {
    const std::shared_ptr<jit::Graph> graph = graph_->copy();
    FuseOptions options = options_of_pieces(settings);
    size_t place = 0;
    for (const jit::Node* node : graph->nodes()) {
      if (place++ == refusal.node) options.declined.emplace(node, refusal.reason);
    }
    std::vector<Leftover> leftovers = fuse(graph, options);
    return std::make_shared<Interpreted>(graph, std::move(leftovers));
  }

  std::shared_ptr<const Fallback> cut(const Forms& before, const Forms& after,
                                      const SharedSettings& settings,
                                      const Veto& of_pieces) const override {
    FuseOptions options = options_of_pieces(settings);
    options.veto = of_pieces;
    return cut_at_changes(*graph_, before, after,
                          {values_.data(), sources.frozen.size() - sources.frozen_numbers},
                          std::move(options));
  }

  std::vector<Operator> operators() const override {
    std::vector<Operator> found;
    for_each_node(graph_->block(), [&](const jit::Node* node) {
      if (is_tensor_operator(node))
        found.push_back({operator_name(node), source_line(node), uses > 1 ? "" : module_path(node),
                         origin_of(node)});
    });
    std::ranges::stable_sort(found, {}, &Operator::origin);
    return found;
  }

 private:
  FuseOptions options_of_pieces(const SharedSettings& settings) const {
    return {
        .settings = settings, .pinned = context_.pinned != nullptr, .depth = context_.depth + 1};
  }

  std::shared_ptr<jit::Graph> graph_;
  std::vector<const jit::Value*> values_;
  GroupContext context_;
  mutable Mutex original_mutex_;
  mutable std::optional<Interpreted> original_;
};

// A trace has a node for each use of a number, half of all its nodes, and each plan visits them.
void merge_integers(jit::Graph& graph) {
  std::map<std::pair<c10::TypeKind, int64_t>, jit::Value*> known;
  for (auto node = graph.nodes().begin(); node != graph.nodes().end(); ++node) {
    if (node->kind() != c10::prim::Constant) continue;
    const c10::TypeKind kind = node->output()->type()->kind();
    const bool is_integer = kind == c10::TypeKind::IntType || kind == c10::TypeKind::BoolType;
    if (!is_integer && kind != c10::TypeKind::NoneType) continue;
    const int64_t number = is_integer ? node->i(c10::attr::value) : 0;
    const auto [first, is_new] = known.try_emplace({kind, number}, node->output());
    if (is_new) continue;
    node->output()->replaceAllUsesWith(first->second);
    node.destroyCurrent();
  }
}

jit::Operation make_operation(const jit::Node* node) {
  return [group = make_group(node), count = node->inputs().size()](jit::Stack& stack) {
    c10::SmallVector<const IValue*, 16> inputs;
    for (const IValue& input : jit::last(stack, count)) inputs.push_back(&input);
    Outputs outputs;
    group->run({inputs.data(), inputs.size()}, outputs);
    jit::drop(stack, inputs.size());
    for (at::Tensor& output : outputs) stack.emplace_back(std::move(output));
  };
}

// A group may write to its inputs and return views of them, so it is not a pure function.
const jit::RegisterOperators group_operator({jit::Operator(kFusionGroup, make_operation,
                                                           c10::AliasAnalysisKind::CONSERVATIVE)});

}  // namespace

std::shared_ptr<Group> make_group(const jit::Node* node, int64_t uses) {
  GroupContext context = context_of(node);
  if (context.shared) return context.shared;
  const std::shared_ptr<jit::Graph> graph = node->g(c10::attr::Subgraph)->copy();
  merge_integers(*graph);
  auto body = std::make_unique<ScriptBody>(graph, sources_of(*graph), std::move(context));
  body->uses = uses;
  return std::make_shared<Group>(std::move(body));
}

}  // namespace glow::fusion
