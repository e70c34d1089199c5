#include "backends/cuda/call.h"

#include <algorithm>

#include "torch_glow/passes/weights.h"

namespace glow::cuda {

std::vector<Footprint> input_footprints(const Graph& graph) {
  std::vector<Footprint> footprints(input_count(graph));
  for (const Node& node : graph.nodes) {
    if (const auto* input = node.as<op::Input>()) footprints[input->index] = footprint_of(*input);
  }
  return footprints;
}

Call::Call(const Gpu& gpu, const Devices& devices, bool on_host)
    : stream(devices.stream(gpu.index)),
      gpu_(gpu),
      devices_(devices),
      on_host_(on_host),
      scope_(gpu) {
  int status = 0;
  check_driver(driver().cuStreamIsCapturing(stream, &status), "ask about the current stream");
  is_captured = status != 0;
  if (is_captured && on_host)
    throw DeviceError("torch_glow cannot run CPU tensors on CUDA while a CUDA graph is captured");
}

Memory Call::copy_of(const void* first, Footprint footprint, bool from_host) const {
  const auto [before, bytes] = footprint;
  const int64_t lead = round_up(before, kVectorBytes);
  Memory memory = allocate(lead - before + bytes);
  std::byte* target = memory.get() + (lead - before);
  auto* source = static_cast<std::byte*>(const_cast<void*>(first)) - before;
  check_driver(from_host ? driver().cuMemcpyHtoDAsync_v2(target, source, bytes, stream)
                         : driver().cuMemcpyDtoDAsync_v2(target, source, bytes, stream),
               "copy a tensor");
  return {memory, memory.get() + lead};
}

bool Call::is_usable(const Program::Base& base, const void* address) const {
  return !on_host_ && (!base.aligned || std::bit_cast<uintptr_t>(address) % kVectorBytes == 0);
}

void* Call::input(const Program::Base& base, const void* first, Footprint footprint) {
  if (is_usable(base, first)) return const_cast<void*>(first);
  return keep(copy_of(first, footprint, on_host_));
}

void* Call::output(const Program::Base& base, void* target) {
  if (is_usable(base, target)) return target;
  return deliveries_.emplace_back(Delivery{target, keep(allocate(base.bytes)), base.bytes}).source;
}

bool Call::finish(const void* checks, int64_t count) {
  const Driver& api = driver();
  const auto copy = on_host_ ? api.cuMemcpyDtoHAsync_v2 : api.cuMemcpyDtoDAsync_v2;
  for (const auto& [target, source, bytes] : deliveries_)
    check_driver(copy(target, source, bytes, stream), "copy a result");
  if (is_captured || (count == 0 && !on_host_)) return true;
  std::vector<uint8_t> held(count);
  if (count > 0) {
    check_driver(api.cuMemcpyDtoHAsync_v2(held.data(), const_cast<void*>(checks), count, stream),
                 "fetch the checks");
  }
  check_driver(api.cuStreamSynchronize(stream), "finish a call");
  return std::ranges::count(held, 0) == 0;
}

}  // namespace glow::cuda
