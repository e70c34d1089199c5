#include "fusion/plan_cache.h"

#include <bit>

#include "fusion/backends.h"
#include "fusion/devices.h"
#include "fusion/shared_compiler.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/interrupts.h"
#include "torch_glow/runtime/recycler.h"
#include "torch_glow/runtime/stack.h"

namespace glow::fusion {
namespace {

// Enough for every length that a text model commonly meets. A plan that was dropped is lowered
// again, which finds its kernels and packed weights still there.
constexpr size_t kMaxRoutes = 256;
// A few shapes are cheaper to plan whole.
constexpr size_t kFewestShapesToCut = 4;

}  // namespace

PlanCache::PlanCache(const Body& body, SharedSettings settings, const Operands& operands)
    : body_(body),
      settings_(std::move(settings)),
      serves_any_owner_(std::ranges::any_of(body.sources.varying, &Source::is_owner) &&
                        std::ranges::count(body.sources.varying, Binding::Live, &Source::binding) ==
                            0),
      packed_(operands.packed) {
  pass_to(operands);
}

bool PlanCache::is_owned_by(const Operands& operands) const {
  return operands.owner == (owner_ ? owner_->_unsafe_get_target() : nullptr);
}

bool PlanCache::serves(const Settings& settings, const Operands& operands) const {
  return (serves_any_owner_ || is_owned_by(operands)) && operands.packed == packed_ &&
         same_code(settings, *settings_);
}

void PlanCache::pass_to(const Operands& operands) {
  if (operands.owner && !is_owned_by(operands))
    owner_.emplace(c10::intrusive_ptr<c10::intrusive_ptr_target>::reclaim_copy(operands.owner));
}

bool PlanCache::outlived_module(bool thorough) const {
  return (owner_ && owner_->expired() && (thorough || !serves_any_owner_)) ||
         std::ranges::any_of(packed_, [](const auto& each) { return each->object.expired(); });
}

std::shared_ptr<const Route> PlanCache::find(const Key& key) {
  const std::scoped_lock lock(routes_mutex_);
  if (routes_.empty() || routes_.front()->key != key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    routes_.splice(routes_.begin(), routes_, found->second);
  }
  if (!routes_.front()->is_cut || !*veto_) return routes_.front();
  index_.erase(key);
  routes_.pop_front();
  return nullptr;
}

std::shared_ptr<const Route> PlanCache::route_for(const Operands& operands) {
  if (auto known = find(operands.key)) return known;
  const std::scoped_lock compiling(compile_mutex_);
  if (auto known = find(operands.key)) return known;
  auto route = std::make_shared<Route>();
  route->key = operands.key;
  try {
    const Interruptible interruptible;
    poll_interrupts();
    route->is_cut = is_cut();
    if (!route->is_cut) with_stack(kCompilerStackBytes, [&] { decide(operands, *route); });
    if (route->is_cut) route->pieces = cut_;
  } catch (const Interrupted& interruption) {
    // No KeyboardInterrupt would get through TorchScript, and the user's handler may raise none. So
    // PyTorch runs this one call, and Python deals with the signal afterwards.
    route->reason = interruption.what();
    route->wanted = true;
    return route;
  } catch (const std::bad_alloc&) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, "torch_glow ran out of memory while compiling");
  }

  const std::scoped_lock lock(routes_mutex_);
  routes_.push_front(route);
  index_.emplace(route->key, routes_.begin());
  if (routes_.size() > kMaxRoutes) {
    index_.erase(routes_.back()->key);
    routes_.pop_back();
  }
  return route;
}

// The tries become rarer, since most groups change everywhere.
bool PlanCache::try_to_cut(Forms forms) {
  if (cut_) return false;
  ++translations_;
  if (translations_ >= kFewestShapesToCut && std::has_single_bit(translations_))
    cut_ = body_.cut(last_forms_, forms, settings_, veto_);
  last_forms_ = std::move(forms);
  return cut_ != nullptr;
}

void PlanCache::decide(const Operands& operands, Route& route) {
  try {
    const Recycler recycler;
    if (!compiler_) {
      compiler_ = packed_.empty() ? shared_compiler(*settings_, body_.weights())
                                  : make_compiler(*settings_);
    }
    auto outcome = body_.translate(operands, *settings_, nullptr);
    if (auto* translation = std::get_if<Translation>(&outcome)) {
      route.is_cut = try_to_cut(std::move(translation->forms));
      if (route.is_cut) return;
      route.plan.emplace(std::move(*translation), body_.output_count, body_.frozen, *compiler_,
                         placement_of(operands), allowance_);
      ++counters.plans_compiled;
      return;
    }
    const Refusal& refusal = std::get<Refusal>(outcome);
    route.reason = refusal.node ? text(refusal.kind, ": ", refusal.reason) : refusal.reason;
    route.wanted = refusal.is_wanted;
    if (!refusal.node && !refusal.is_wanted) return;
    auto& pieces = pieces_[refusal.node];
    if (!pieces) pieces = body_.pieces_around(refusal, settings_);
    route.pieces = pieces;
  } catch (const Unsupported& refusal) {
    route.reason = refusal.what();
  } catch (const GuardFailed&) {
    route.guard_fails = true;
  }
}

}  // namespace glow::fusion
