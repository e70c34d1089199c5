#include "backends/cuda/replay.h"

#include <algorithm>
#include <set>

#include "torch_glow/ir/printer.h"
#include "torch_glow/runtime/counters.h"

namespace glow::cuda {
namespace {

// Fewer steps are launched sooner than a graph is updated and launched.
constexpr size_t kLeastSteps = 3;
// An address that has changed so often is expected to go on changing. One change may be a weight
// that was replaced.
constexpr int kRestless = 2;

void report(std::string_view what, const DeviceError& error) {
  if (should_dump("graphs")) dump("graphs", text(what, ": ", error.what(), '\n'));
}

}  // namespace

Replay::Replay(Gpu& gpu, const Program& program)
    : gpu_(gpu),
      program_(program),
      users_(program.bases.size()),
      uses_graphs_(program.features.graphs && program.steps.size() >= kLeastSteps) {
  for (size_t step = 0; step < program.steps.size(); ++step) {
    for (const Step::Operand& operand : program.steps[step].operands)
      users_[operand.place.buffer].push_back(step);
  }
  for (const Program::Base& base : program.bases)
    changes_.push_back(base.kind == Buffer::Kind::Output ? kRestless : 0);
}

void Replay::run(Program::Addresses addresses, Handle stream) {
  // The first call also lets the libraries load their kernels outside a capture.
  if (!uses_graphs_ || addresses_.empty()) {
    program_.run(0, program_.steps.size(), addresses, stream);
    if (uses_graphs_) addresses_.assign(addresses.begin(), addresses.end());
    return;
  }
  if (!follow(addresses)) build();
  for (const Segment& segment : segments_) {
    if (!segment.executable) {
      program_.run(segment.first, segment.end, addresses, stream);
      continue;
    }
    check_driver(driver().cuGraphLaunch(segment.executable.get(), stream), "launch a CUDA graph");
    counters.graph_replays.fetch_add(1, std::memory_order_relaxed);
  }
}

bool Replay::follow(Program::Addresses addresses) {
  bool holds = !segments_.empty();
  stale_.clear();
  for (size_t base = 0; base < addresses.size(); ++base) {
    if (std::exchange(addresses_[base], addresses[base]) == addresses[base]) continue;
    // The arena moves only when another plan makes it grow.
    if (base > 0) changes_[base] = std::min(changes_[base] + 1, kRestless);
    for (size_t step : users_[base]) {
      if (!holds || executables_[step] == nullptr) continue;
      holds = program_.is_launch(step);
      stale_.push_back(step);
    }
  }
  if (!holds) return false;
  std::ranges::sort(stale_);
  stale_.erase(std::ranges::unique(stale_).begin(), stale_.end());
  try {
    for (size_t step : stale_)
      program_.update_node(step, addresses, executables_[step], nodes_[step].front());
    return true;
  } catch (const DeviceError& error) {
    report("plain launches from now on", error);
    uses_graphs_ = false;
    return false;
  }
}

void Replay::build() {
  const size_t count = program_.steps.size();
  segments_.clear();
  executables_.assign(count, nullptr);
  nodes_.assign(count, {});
  const auto stays_outside = [&](size_t step) {
    return !program_.is_launch(step) &&
           std::ranges::any_of(program_.steps[step].operands, [&](const Step::Operand& operand) {
             return changes_[operand.place.buffer] >= kRestless;
           });
  };
  Features plain = program_.features;
  plain.branches = plain.overlap = false;
  std::vector<Segment> segments;
  for (size_t first = 0; first < count; first = segments.back().end) {
    Segment& segment = segments.emplace_back(Segment{first, first + 1});
    if (stays_outside(first)) continue;
    while (segment.end < count && !stays_outside(segment.end)) ++segment.end;
    if (!uses_graphs_ || segment.end - first < kLeastSteps) continue;
    for (const Features& features : {program_.features, plain}) {
      try {
        capture(segment, features);
        break;
      } catch (const DeviceError& error) {
        report("a capture failed", error);
      }
    }
    if (should_dump("graphs") && segment.executable)
      dump("graphs", text("steps ", first, " to ", segment.end, " of ", count, " are a graph\n"));
  }
  segments_ = std::move(segments);
}

// The caller's stream may be the default one, which cannot be captured.
void Replay::capture(Segment& segment, const Features& features) {
  const Driver& api = driver();
  const SetupScope setup;
  const std::scoped_lock lock(gpu_.capture_mutex);
  Handle& stream = gpu_.capture_stream;
  if (stream == nullptr)
    check_driver(api.cuStreamCreate(&stream, kNonBlockingStream), "make a stream");
  check_driver(api.cuStreamBeginCapture_v2(stream, kRelaxedCapture), "begin a capture");
  std::exception_ptr failure;
  try {
    record(segment, features, stream);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  Handle made = nullptr;
  const Status ended = api.cuStreamEndCapture(stream, &made);
  Owned graph(made, api.cuGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check_driver(ended, "end a capture");
  check_driver(api.cuGraphInstantiateWithFlags(&made, graph.get(), 0), "instantiate a CUDA graph");
  segment.graph = std::move(graph);
  segment.executable = Owned(made, api.cuGraphExecDestroy);
  for (size_t step = segment.first; step < segment.end; ++step) executables_[step] = made;
}

void Replay::record(const Segment& segment, const Features& features, Handle stream) {
  const auto follow_nodes = [&](const std::set<Handle>& nodes) {
    std::vector<Handle> list(nodes.begin(), nodes.end());
    check_driver(driver().cuStreamUpdateCaptureDependencies_v2(stream, list.data(), nullptr,
                                                               list.size(), kSetDependencies),
                 "order a graph's nodes");
  };
  std::set<Handle> leaves;
  for (size_t step = segment.first; step < segment.end; ++step) {
    std::vector<size_t> earlier = program_.predecessors[step];
    if (!features.branches) earlier.assign(step > 0 ? 1 : 0, step - 1);
    std::erase_if(earlier, [&](size_t other) { return other < segment.first; });
    std::set<Handle> awaited;
    for (size_t other : earlier) awaited.insert(nodes_[other].begin(), nodes_[other].end());
    if (features.branches) follow_nodes(awaited);
    program_.run_step(
        step, addresses_, stream,
        features.overlap && !earlier.empty() &&
            std::ranges::all_of(earlier, [&](size_t other) { return program_.is_launch(other); }));

    int status = 0;
    const Handle* nodes = nullptr;
    const void* edges = nullptr;
    size_t count = 0;
    check_driver(driver().cuStreamGetCaptureInfo_v3(stream, &status, nullptr, nullptr, &nodes,
                                                    &edges, &count),
                 "find a graph's node");
    if (count != 1 && program_.is_launch(step)) throw DeviceError("a launch is not one node");
    nodes_[step].assign(nodes, nodes + count);
    for (Handle node : awaited) leaves.erase(node);
    leaves.insert(nodes, nodes + count);
  }
  if (features.branches) follow_nodes(leaves);
}

}  // namespace glow::cuda
