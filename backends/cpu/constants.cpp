#include "backends/cpu/constants.h"

#include <limits>

#include "backends/cpu/hash.h"
#include "torch_glow/kernels/layouts.h"
#include "torch_glow/runtime/counters.h"

namespace glow::cpu {

Constant::Constant(const Graph& graph, Jit& jit)
    : program(graph, node_strides(graph), std::numeric_limits<int64_t>::max(), {jit}),
      bytes(round_up(graph[graph.outputs[0].node].type.bytes(), 64)) {
  for (const Node& node : graph.nodes) {
    const auto* input = node.as<op::Input>();
    if (input != nullptr && input->binding == Binding::Live) live_sources.push_back(*input);
  }
}

Constants::Constants(std::vector<std::shared_ptr<Constant>> constants)
    : constants_(std::move(constants)) {
  std::map<int64_t, size_t> by_index;
  for (const auto& constant : constants_) {
    std::vector<size_t>& own = sources_of_.emplace_back();
    for (const op::Input& input : constant->live_sources) {
      const auto [entry, fresh] = by_index.emplace(input.index, sources_.size());
      own.push_back(entry->second);
      if (!fresh) continue;
      int64_t low = 0, high = 0;
      for (size_t axis = 0; axis < input.strides.size(); ++axis) {
        (input.strides[axis] < 0 ? low : high) +=
            input.strides[axis] * (input.type.shape[axis] - 1);
      }
      const int64_t size = size_of(input.type.dtype);
      sources_.push_back({input.index, low * size, (high - low + 1) * size});
    }
  }
}

const Constants::View& Constants::refresh(const Host& host, ArenaPool& arenas,
                                          std::span<const void* const> inputs, int threads,
                                          View& storage) const {
  std::vector<std::span<const std::byte>> spans;
  spans.reserve(sources_.size());
  for (const Source& source : sources_) {
    spans.emplace_back(static_cast<const std::byte*>(inputs[source.index]) + source.first_byte,
                       source.bytes);
  }
  const std::vector<uint64_t> hashes = hash_all(host, spans, threads);

  // Frozen values lie in one block in their order of use, on fewer pages.
  std::shared_ptr<std::byte> block;
  std::vector<uint64_t> wanted;
  storage.owners.reserve(constants_.size());
  storage.pointers.reserve(constants_.size());
  for (size_t i = 0; i < constants_.size(); ++i) {
    Constant& constant = *constants_[i];
    wanted.clear();
    for (size_t source : sources_of_[i]) wanted.push_back(hashes[source]);
    const std::lock_guard lock(constant.mutex);
    if (!constant.data || constant.hashes != wanted) {
      if (i == 0 && sources_.empty()) {
        int64_t total = 0;
        for (const auto& each : constants_) total += each->bytes;
        block = allocate_lasting(host, total);
      }
      constant.data = nullptr;
      std::shared_ptr<std::byte> data = block ? block : allocate_lasting(host, constant.bytes);
      if (block) block = {block, block.get() + constant.bytes};
      void* const output = data.get();
      constant.program.run(host, arenas, {inputs, {}, {&output, 1}}, threads);
      constant.data = std::move(data);
      constant.hashes = wanted;
      ++counters.weights_prepared;
    }
    storage.owners.push_back(constant.data);
    storage.pointers.push_back(constant.data.get());
  }

  if (sources_.empty()) {
    const std::lock_guard lock(mutex_);
    if (!settled_) settled_view_ = storage;
    settled_.store(true, std::memory_order_release);
  }
  return storage;
}

}  // namespace glow::cpu
