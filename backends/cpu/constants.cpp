#include "backends/cpu/constants.h"

#include <limits>
#include <map>
#include <set>

#include "backends/cpu/hash.h"
#include "torch_glow/kernels/grouping.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/passes/integer_panels.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/pages.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::cpu {

struct Constant {
  Constant(Graph source, Jit& jit, int64_t plan)
      : graph(std::move(source)),
        program(graph, node_strides(graph), std::numeric_limits<int64_t>::max(), {jit}),
        bytes(room_for(graph[graph.outputs[0].node].type)),
        plan(plan) {}

  // Integer tiles read their left operand in whole runs, and so past its end.
  static int64_t room_for(const TensorType& type) {
    return type.bytes() + (type.dtype == DType::U8 ? kRunDepth : 0);
  }

  Graph graph;
  Program program;
  int64_t bytes;
  int64_t plan;  // The first that wanted it.

  std::shared_ptr<std::byte> data;
  // Of the live weights that `data` was made from, once it is whole.
  std::optional<std::vector<uint64_t>> hashes;
};

namespace {

// So many plans may each add a form of the same weights, if it is a packed one or took a
// contraction. Those are costly to make in each call, and seldom follow the shapes.
constexpr size_t kMostCostlyForms = 4;

uint64_t weights_of(const Graph& graph) {
  uint64_t state = 0;
  for (const Node& node : graph.nodes) {
    if (const auto* input = node.as<op::Input>())
      state = (state + static_cast<uint64_t>(input->index) + 1) * 0x100000001b3;
  }
  return state;
}

// Threads take whole constants, which needs no waiting for each other, but for those that are too
// large a part of the work.
void compute(const Host& host, const std::vector<Constant*>& constants,
             std::span<const void* const> inputs, int threads) {
  ArenaPool arenas(host);
  const auto run = [&](const Constant& constant, int team) {
    void* const output = constant.data.get();
    constant.program.run(host, arenas, {inputs, {}, {&output, 1}}, team);
  };
  int64_t total = 0;
  for (const Constant* constant : constants) total += constant->bytes;
  std::vector<const Constant*> small;
  for (const Constant* constant : constants) {
    if (4 * constant->bytes * threads > total) {
      run(*constant, threads);
    } else {
      small.push_back(constant);
    }
  }
  run_tasks(host, threads, small.size(), [&](size_t i) { run(*small[i], 1); });
  counters.weights_prepared += std::ssize(constants);
}

}  // namespace

void ConstantStore::start_plan() {
  ++plan_;
  std::erase_if(by_weights_, [](const auto& entry) { return entry.second.expired(); });
}

bool ConstantStore::keeps(const Graph& graph) const {
  std::set<int64_t> other_plans;
  for (auto [entry, end] = by_weights_.equal_range(weights_of(graph)); entry != end; ++entry) {
    const std::shared_ptr<Constant> known = entry->second.lock();
    if (known && known->graph == graph) return true;
    if (known) other_plans.insert(known->plan);
  }
  const bool is_costly =
      graph.nodes.back().is<op::Layout>() || std::ranges::any_of(graph.nodes, is_anchor);
  return other_plans.size() < (is_costly ? kMostCostlyForms : 1);
}

std::shared_ptr<Constant> ConstantStore::find_or_add(Graph graph, Jit& jit) {
  const uint64_t weights = weights_of(graph);
  for (auto [entry, end] = by_weights_.equal_range(weights); entry != end; ++entry) {
    if (auto known = entry->second.lock(); known && known->graph == graph) return known;
  }
  auto constant = std::make_shared<Constant>(std::move(graph), jit, plan_);
  by_weights_.emplace(weights, constant);
  return constant;
}

Constants::Constants(std::shared_ptr<ConstantStore> store,
                     std::vector<std::shared_ptr<Constant>> constants)
    : store_(std::move(store)), constants_(std::move(constants)) {
  std::map<int64_t, size_t> by_index;
  for (const auto& constant : constants_) {
    std::vector<size_t>& own = sources_of_.emplace_back();
    for (const Node& node : constant->graph.nodes) {
      const auto* input = node.as<op::Input>();
      if (input == nullptr || input->binding != Binding::Live) continue;
      const auto [entry, fresh] = by_index.emplace(input->index, sources_.size());
      own.push_back(entry->second);
      if (fresh) sources_.push_back({input->index, footprint_of(*input)});
    }
  }
}

Constants::~Constants() {
  const std::lock_guard lock(store_->mutex_);
  store_->views_.erase(this);
}

std::shared_ptr<const ConstantView> Constants::refresh(const Host& host,
                                                       std::span<const void* const> inputs,
                                                       int threads) const {
  std::vector<std::span<const std::byte>> spans;
  spans.reserve(sources_.size());
  for (const auto& [index, footprint] : sources_)
    spans.emplace_back(static_cast<const std::byte*>(inputs[index]) - footprint.before,
                       footprint.bytes);
  std::vector<uint64_t> hashes = hash_all(host, spans, threads);

  const std::lock_guard lock(store_->mutex_);
  if (lasting_) return lasting_;
  if (const auto& known = store_->views_[this]; known && known->hashes == hashes) return known;
  compute_stale(host, inputs, threads, hashes);
  auto view = std::make_shared<ConstantView>(ConstantView{.hashes = std::move(hashes)});
  for (const auto& constant : constants_) {
    view->pointers.push_back(constant->data.get());
    view->owners.push_back(constant->data);
  }
  if (!sources_.empty()) return store_->views_[this] = view;
  settled_.store(view.get(), std::memory_order_release);
  return lasting_ = view;
}

void Constants::compute_stale(const Host& host, std::span<const void* const> inputs, int threads,
                              const std::vector<uint64_t>& hashes) const {
  std::vector<Constant*> stale, homeless;
  std::vector<std::vector<uint64_t>> stale_hashes;
  std::vector<int64_t> sizes;
  for (size_t i = 0; i < constants_.size(); ++i) {
    Constant& constant = *constants_[i];
    std::vector<uint64_t> wanted;
    for (const size_t source : sources_of_[i]) wanted.push_back(hashes[source]);
    if (constant.hashes == wanted) continue;
    if (std::exchange(constant.hashes, std::nullopt)) store_->views_.clear();
    stale.push_back(&constant);
    stale_hashes.push_back(std::move(wanted));
    // The old bytes are written over, unless a call is still reading them.
    if (constant.data.use_count() == 1) continue;
    homeless.push_back(&constant);
    sizes.push_back(constant.bytes);
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  // In their order of use, on few pages.
  std::vector<std::shared_ptr<std::byte>> parts = allocate_together(host, sizes);
  for (size_t i = 0; i < homeless.size(); ++i) homeless[i]->data = std::move(parts[i]);
  compute(host, stale, inputs, threads);
  for (size_t i = 0; i < stale.size(); ++i) stale[i]->hashes = std::move(stale_hashes[i]);
}

}  // namespace glow::cpu
