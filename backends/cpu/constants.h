// Values computed from weights alone: packed panels, folded batch norms.
#pragma once

#include <atomic>
#include <unordered_map>

#include "backends/cpu/program.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/runtime/mutex.h"

namespace glow::cpu {

struct Constant;
class Constants;

// Where the constants of one plan are. While a call holds this, their bytes stay as they are.
struct ConstantView {
  std::vector<const void*> pointers;
  std::vector<std::shared_ptr<std::byte>> owners;
  std::vector<uint64_t> hashes;  // Of the live weights that they were made from.
};

// The constants of all the plans of a group, each made once. One thread plans at a time.
class ConstantStore {
 public:
  void start_plan();
  // False for a value that has already been seen to change with the activations' shapes, such as a
  // table's rows for each position. Keeping those would take memory for each shape.
  bool keeps(const Graph& graph) const;
  std::shared_ptr<Constant> find_or_add(Graph graph, Jit& jit);

 private:
  friend class Constants;

  int64_t plan_ = 0;
  std::unordered_multimap<uint64_t, std::weak_ptr<Constant>> by_weights_;

  Mutex mutex_;  // For the views, and for each constant's data.
  // They are held here so that no plan keeps the old form of a weight that has changed.
  std::unordered_map<const Constants*, std::shared_ptr<const ConstantView>> views_;
};

// The constants of one plan, brought up to date for each call.
class Constants {
 public:
  Constants(std::shared_ptr<ConstantStore> store, std::vector<std::shared_ptr<Constant>> constants);
  Constants(const Constants&) = delete;
  Constants& operator=(const Constants&) = delete;
  ~Constants();

  // Hashes the live weights, and computes whatever is missing or stale. The result lasts as long as
  // `holder` does.
  const ConstantView& current(const Host& host, std::span<const void* const> inputs, int threads,
                              std::shared_ptr<const ConstantView>& holder) const {
    if (const ConstantView* view = settled_.load(std::memory_order_acquire)) return *view;
    return *(holder = refresh(host, inputs, threads));
  }

 private:
  struct Source {
    int64_t index = 0;
    Footprint footprint;
  };

  std::shared_ptr<const ConstantView> refresh(const Host& host, std::span<const void* const> inputs,
                                              int threads) const;
  void compute_stale(const Host& host, std::span<const void* const> inputs, int threads,
                     const std::vector<uint64_t>& hashes) const;

  std::shared_ptr<ConstantStore> store_;
  std::vector<std::shared_ptr<Constant>> constants_;
  std::vector<Source> sources_;
  std::vector<std::vector<size_t>> sources_of_;
  // Without live sources, the first view stays right for ever.
  mutable std::shared_ptr<const ConstantView> lasting_;
  mutable std::atomic<const ConstantView*> settled_ = nullptr;
};

}  // namespace glow::cpu
