// All that one group has compiled for one model and its packed objects, under one set of
// settings.
#pragma once

#include <list>
#include <map>

#include "fusion/body.h"
#include "fusion/plan.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::fusion {

// How calls with one key are run: by a plan, in pieces that need fewer new plans or lie around a
// node that PyTorch runs, or else wholly by PyTorch.
struct Route {
  Key key;
  std::optional<Plan> plan;
  std::shared_ptr<const Fallback> pieces;
  std::string reason;   // Why there is no plan.
  bool wanted = false;  // The user asked for it, so it is no error in strict mode.
  bool guard_fails = false;
  bool is_cut = false;  // The pieces leave nothing to PyTorch.
};

class PlanCache {
 public:
  PlanCache(const Body& body, SharedSettings settings, const Operands& operands);

  bool serves(const Settings& settings, const Operands& operands) const;
  // It serves a call of this owner.
  void pass_to(const Operands& operands);
  // Whether the owner or one of the objects has been dropped. Plans that hold no weights may yet
  // pass to another owner, so they wait for a `thorough` search.
  bool outlived_module(bool thorough) const;

  std::shared_ptr<const Route> route_for(const Operands& operands);

 private:
  using Routes = std::list<std::shared_ptr<const Route>>;

  bool is_owned_by(const Operands& operands) const;
  std::shared_ptr<const Route> find(const Key& key);
  void decide(const Operands& operands, Route& route);
  bool try_to_cut(Forms forms);
  bool is_cut() const { return cut_ && !*veto_; }

  const Body& body_;
  SharedSettings settings_;
  // Nothing is derived from the owner's weights, as in training, where `p.data = ...` may give
  // them new memory in every step.
  bool serves_any_owner_;
  // A weak reference keeps the address from being given to another owner. It also keeps a
  // module's attributes, so the cache has to go soon after the module does.
  std::optional<c10::weak_intrusive_ptr<c10::intrusive_ptr_target>> owner_;
  // Plans take their weights for constants, so a replaced object needs another cache.
  std::vector<std::shared_ptr<const Unpacked>> packed_;

  Mutex routes_mutex_;
  Routes routes_;  // The most recently used first.
  std::unordered_map<Key, Routes::iterator, KeyHash> index_;

  Mutex compile_mutex_;
  std::shared_ptr<Compiler> compiler_;
  OutputAllowance allowance_{body_.uses};
  std::map<std::optional<size_t>, std::shared_ptr<const Fallback>> pieces_;
  size_t translations_ = 0;
  Forms last_forms_;
  std::shared_ptr<const Fallback> cut_;  // Serves all new keys, until a piece vetoes it.
  const Veto veto_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace glow::fusion
