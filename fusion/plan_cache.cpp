#include "fusion/plan_cache.h"

#include <c10/util/hash.h>

#include "fusion/backends.h"
#include "fusion/devices.h"
#include "fusion/guard.h"
#include "fusion/shared_compiler.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/recycler.h"

namespace glow::fusion {
namespace {

// Enough for every length that a text model commonly meets. A plan that was dropped is lowered
// again, which finds its kernels and packed weights still there.
constexpr size_t kMaxRoutes = 256;
// Each node that declines nests the rest of its group one call deeper.
constexpr int kMaxDepth = 128;

}  // namespace

Body::Body(const jit::Node* group)
    : graph(group->g(c10::attr::Subgraph)->copy()),
      context(context_of(group)),
      sources(*graph),
      frozen(sources.frozen, {}, true) {}

std::span<const at::Tensor* const> Body::weights() const {
  return {frozen.tensors.data(), frozen.tensors.size() - sources.frozen_numbers};
}

PlanCache::PlanCache(const Body& body, SharedSettings settings, const Operands& operands)
    : body_(body), settings_(std::move(settings)), packed_(operands.packed) {
  if (operands.module) {
    module_.emplace(c10::intrusive_ptr<c10::ivalue::Object>::reclaim_copy(
        const_cast<c10::ivalue::Object*>(operands.module)));
  }
}

bool PlanCache::serves(const Settings& settings, const Operands& operands) const {
  return operands.module == (module_ ? module_->_unsafe_get_target() : nullptr) &&
         operands.packed == packed_ && same_code(settings, *settings_);
}

bool PlanCache::outlived_module() const {
  return (module_ && module_->expired()) ||
         std::ranges::any_of(packed_, [](const auto& each) { return each->object.expired(); });
}

size_t PlanCache::KeyHash::operator()(const Key& key) const {
  return c10::hash<c10::IntArrayRef>()(key);
}

std::shared_ptr<const Route> PlanCache::find(const Key& key) {
  const std::scoped_lock lock(routes_mutex_);
  if (routes_.empty() || routes_.front()->key != key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    routes_.splice(routes_.begin(), routes_, found->second);
  }
  return routes_.front();
}

std::shared_ptr<const Route> PlanCache::route_for(const Operands& operands) {
  if (auto known = find(operands.key)) return known;
  const std::scoped_lock compiling(compile_mutex_);
  if (auto known = find(operands.key)) return known;
  auto route = std::make_shared<Route>();
  route->key = operands.key;
  decide(operands, *route);

  const std::scoped_lock lock(routes_mutex_);
  routes_.push_front(route);
  index_.emplace(route->key, routes_.begin());
  if (routes_.size() > kMaxRoutes) {
    index_.erase(routes_.back()->key);
    routes_.pop_back();
  }
  return route;
}

void PlanCache::decide(const Operands& operands, Route& route) {
  if (!settings_->blocklist.empty()) {
    for_each_node(body_.graph->block(), [&](const jit::Node* node) {
      route.wanted |= is_blocklisted(node, settings_->blocklist);
    });
  }
  if (route.wanted) {
    route.pieces = pieces_around({});
    return;
  }
  try {
    const Recycler recycler;
    if (!compiler_) {
      compiler_ = packed_.empty() ? shared_compiler(*settings_, body_.weights())
                                  : make_compiler(*settings_);
    }
    auto outcome = translate(body_.graph, body_.sources, body_.frozen, operands, *settings_);
    if (auto* translation = std::get_if<Translation>(&outcome)) {
      route.plan.emplace(std::move(*translation), body_.graph->outputs().size(), body_.frozen,
                         *compiler_, placement_of(operands));
      ++counters.plans_compiled;
      return;
    }
    const Refusal& refusal = std::get<Refusal>(outcome);
    route.reason =
        refusal.node ? text(operator_name(refusal.node), ": ", refusal.reason) : refusal.reason;
    if (refusal.node && body_.context.depth < kMaxDepth) route.pieces = pieces_around(refusal);
  } catch (const Unsupported& refusal) {
    route.reason = refusal.what();
  } catch (const GuardFailed&) {
    route.guard_fails = true;
  }
}

std::shared_ptr<const Interpreted> PlanCache::pieces_around(const Refusal& refusal) {
  auto& pieces = pieces_[refusal.node];
  if (pieces) return pieces;
  const std::shared_ptr<jit::Graph> graph = body_.graph->copy();
  FuseOptions options{.settings = settings_,
                      .pinned = body_.context.pinned != nullptr,
                      .depth = body_.context.depth + 1};
  auto twin = graph->nodes().begin();
  for (const jit::Node* node : body_.graph->nodes()) {
    if (node == refusal.node) options.declined.emplace(*twin, refusal.reason);
    ++twin;
  }
  std::vector<Leftover> leftovers = fuse(graph, options);
  return pieces = std::make_shared<Interpreted>(graph, std::move(leftovers));
}

}  // namespace glow::fusion
