#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <set>

#include "tests/emulator/memory.h"
#include "tests/emulator/ptx.h"
#include "tests/emulator/stream.h"
#include "torch_glow/ir/error.h"

namespace glow::emulator {
namespace {

using namespace cuda;

constexpr Status kFault = 999, kUnsupported = 801;
constexpr int64_t kDeviceBytes = int64_t{16} << 30;

struct Context {
  int major = 0, multiprocessors = 0;
  std::atomic<int64_t> allocated_bytes = 0;
};
std::array contexts{Context{9, 132}, Context{8, 2}};
thread_local Context* current_context = nullptr;
thread_local std::string last_error;

struct Code {
  Module module;
  Context* context = nullptr;
};

struct Node {
  std::function<void()> work;
  std::vector<Handle> dependencies;
  Handle function = nullptr;
};

struct Graph {
  std::vector<std::shared_ptr<Node>> nodes;
  // What was allocated during the capture, as a private pool would keep it.
  std::vector<std::shared_ptr<std::byte>> pool;
};

struct ExecutableGraph {
  std::vector<std::pair<Handle, Node>> nodes;  // In the order in which they run.
};

struct Stream {
  std::unique_ptr<Graph> capture;
  std::vector<Handle> dependencies;
};

Stream* capturing(Handle handle) {
  auto* stream = static_cast<Stream*>(handle);
  return stream != nullptr && stream->capture ? stream : nullptr;
}

Controls& controls() { return *glow_emulator_controls(); }

std::function<void()> launch_of(Handle function, std::array<unsigned, 3> grid,
                                std::array<unsigned, 3> block, unsigned dynamic_bytes,
                                bool is_early, void** given) {
  const auto& [module, context] = *static_cast<const Code*>(function);
  ensure(context == current_context, "a kernel is launched in another context than its own");
  ensure(grid[0] >= 1 && grid[0] <= INT32_MAX && grid[1] * grid[2] * block[1] * block[2] == 1 &&
             block[0] >= kLanes && block[0] % kLanes == 0 &&
             block[0] <= std::min<int64_t>(module.most_threads, 1024) &&
             grid[0] % module.cluster == 0 && dynamic_bytes <= module.most_dynamic_bytes,
         "a launch of ", grid[0], " blocks of ", block[0], " is beyond the limits");
  std::vector<uint64_t> arguments(module.argument_bytes.size());
  for (size_t i = 0; i < arguments.size(); ++i)
    std::memcpy(&arguments[i], given[i], module.argument_bytes[i]);
  return [&code = module, run = Run{grid[0], block[0], dynamic_bytes, is_early, arguments}] {
    run_kernel(code, run);
  };
}

Status copy(void* to, const void* from, size_t bytes, Handle stream, bool to_device,
            bool from_device) {
  return guarded([&] {
    enqueue(stream, [=] {
      if (to_device) expect_allocated(to, bytes);
      if (from_device) expect_allocated(from, bytes);
      std::memcpy(to, from, bytes);
    });
  });
}

class EmulatedDevices final : public Devices {
 public:
  int current() const override { return glow_emulator_selection()->device; }
  void* stream(int /*device*/) const override { return glow_emulator_selection()->stream; }
  std::shared_ptr<std::byte> allocate(int device, int64_t bytes) const override {
    std::shared_ptr<std::byte> block = emulator::allocate(bytes);
    const auto count = [device](int64_t more) {
      controls().allocated_bytes += more;
      contexts.at(device).allocated_bytes += more;
    };
    count(bytes);
    std::shared_ptr<std::byte> memory(block.get(),
                                      [block, bytes, count](std::byte*) { count(-bytes); });
    if (Stream* recorded = capturing(stream(device))) recorded->capture->pool.push_back(memory);
    return memory;
  }
  void share(int /*device*/, const std::shared_ptr<std::byte>& memory) const override {
    expect_allocated(memory.get(), 1);
  }
};

}  // namespace

void enqueue(Handle handle, std::function<void()> work) {
  ensure(current_context != nullptr, "work is queued without a context");
  Stream* stream = capturing(handle);
  if (stream == nullptr) return work();
  stream->capture->nodes.push_back(
      std::make_shared<Node>(Node{std::move(work), stream->dependencies}));
  stream->dependencies = {stream->capture->nodes.back().get()};
}

Status guarded(const std::function<void()>& action) {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    std::cerr << "emulator: " << last_error << '\n';
    return kFault;
  }
}

const Devices* glow_devices() {
  static const Devices* const devices = new EmulatedDevices;
  return devices;
}

Controls* glow_emulator_controls() {
  static Controls instance;
  return &instance;
}

Selection* glow_emulator_selection() {
  static const char* const first = std::getenv("GLOW_EMULATED_DEVICE");
  thread_local Selection selection{first != nullptr ? std::stoi(first) : 0};
  return &selection;
}

GLOW_EXPORT Status cuInit(unsigned) { return 0; }
GLOW_EXPORT Status cuGetErrorString(Status status, const char** message) {
  *message = status == kFault ? last_error.c_str() : "operation not supported";
  return 0;
}
GLOW_EXPORT Status cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}
GLOW_EXPORT Status cuDeviceGet(int* device, int index) {
  return guarded([&] { contexts.at(*device = index); });
}
GLOW_EXPORT Status cuDeviceGetCount(int* count) {
  *count = contexts.size();
  return 0;
}
GLOW_EXPORT Status cuDeviceGetName(char* name, int bytes, int device) {
  std::snprintf(name, bytes, "Emulated sm_%d0", contexts.at(device).major);
  return 0;
}
GLOW_EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  return guarded([&] {
    ensure(current_context != nullptr, "memory is asked about without a context");
    *total = kDeviceBytes;
    *free = kDeviceBytes - current_context->allocated_bytes;
  });
}
GLOW_EXPORT Status cuDevicePrimaryCtxRelease_v2(int) { return 0; }
GLOW_EXPORT Status cuDeviceGetAttribute(int* value, int which, int device) {
  const auto& [major, multiprocessors, allocated_bytes] = contexts.at(device);
  *value = which == kCapabilityMajor ? major : which == kMultiprocessorCount ? multiprocessors : 0;
  return 0;
}
GLOW_EXPORT Status cuDevicePrimaryCtxRetain(Handle* context, int device) {
  *context = &contexts.at(device);
  return 0;
}
GLOW_EXPORT Status cuCtxGetCurrent(Handle* context) {
  *context = current_context;
  return 0;
}
GLOW_EXPORT Status cuCtxSetCurrent(Handle context) {
  current_context = static_cast<Context*>(context);
  return 0;
}

GLOW_EXPORT Status cuModuleLoadData(Handle* module, const void* image) {
  return guarded([&] {
    auto code =
        std::make_unique<Code>(Code{parse_ptx(static_cast<const char*>(image)), current_context});
    ensure(current_context != nullptr && code->module.must_wait == (current_context->major >= 9),
           "a module is for another device");
    *module = code.release();
  });
}
GLOW_EXPORT Status cuModuleUnload(Handle module) {
  delete static_cast<Code*>(module);
  return 0;
}
GLOW_EXPORT Status cuModuleGetFunction(Handle* function, Handle module, const char* name) {
  *function = module;
  return static_cast<Code*>(module)->module.name == name ? 0 : kUnsupported;
}

GLOW_EXPORT Status cuFuncSetAttribute(Handle function, int which, int value) {
  Module& module = static_cast<Code*>(function)->module;
  if (which == kSharedPercent) return 0;
  // The least that a device of compute capability 8.0 or more gives a block.
  if (which != kMostDynamicShared || module.shared_bytes + value > 99 << 10) return kUnsupported;
  module.most_dynamic_bytes = value;
  return 0;
}

GLOW_EXPORT Status cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** arguments,
                                    void**) {
  return guarded([&] {
    ++controls().launches;
    Stream* stream = capturing(config->stream);
    if (config->attribute_count > 0) {
      ++controls().early_launches;
      ensure(current_context->major >= 9, "this device has no early launches");
      ensure(stream == nullptr ||
                 std::ranges::all_of(
                     stream->dependencies,
                     [](Handle node) { return static_cast<Node*>(node)->function != nullptr; }),
             "an early launch follows something else than kernels");
    }
    enqueue(config->stream, launch_of(function, config->grid, config->block, config->shared_bytes,
                                      stream == nullptr && config->attribute_count > 0, arguments));
    if (stream != nullptr) stream->capture->nodes.back()->function = function;
  });
}

GLOW_EXPORT Status cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Handle stream) {
  ++controls().uploads;
  return copy(to, from, bytes, stream, true, false);
}
GLOW_EXPORT Status cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Handle stream) {
  return copy(to, from, bytes, stream, false, true);
}
GLOW_EXPORT Status cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Handle stream) {
  return copy(to, from, bytes, stream, true, true);
}

GLOW_EXPORT Status cuEventCreate(Handle* event, unsigned) {
  *event = new bool(false);
  return 0;
}
GLOW_EXPORT Status cuEventRecord(Handle event, Handle stream) {
  *static_cast<bool*>(event) = capturing(stream) == nullptr;
  return 0;
}
GLOW_EXPORT Status cuEventDestroy_v2(Handle event) {
  delete static_cast<bool*>(event);
  return 0;
}

// The streams are few, and never destroyed.
GLOW_EXPORT Status cuStreamCreate(Handle* stream, unsigned) {
  *stream = new Stream;
  return 0;
}
GLOW_EXPORT Status cuStreamSynchronize(Handle stream) {
  ++controls().synchronizations;
  return capturing(stream) == nullptr ? 0 : kUnsupported;
}
GLOW_EXPORT Status cuStreamWaitEvent(Handle stream, Handle event, unsigned) {
  ++controls().event_waits;
  return capturing(stream) == nullptr && *static_cast<bool*>(event) ? 0 : kUnsupported;
}
GLOW_EXPORT Status cuStreamIsCapturing(Handle stream, int* status) {
  *status = capturing(stream) != nullptr ? 1 : 0;
  return 0;
}
GLOW_EXPORT Status cuStreamBeginCapture_v2(Handle stream, int) {
  if (stream == nullptr || capturing(stream) != nullptr) return kUnsupported;
  *static_cast<Stream*>(stream) = {std::make_unique<Graph>()};
  return 0;
}
GLOW_EXPORT Status cuStreamEndCapture(Handle stream, Handle* graph) {
  if (capturing(stream) == nullptr) return kUnsupported;
  *graph = capturing(stream)->capture.release();
  return 0;
}
GLOW_EXPORT Status cuStreamGetCaptureInfo_v3(Handle stream, int* status, uint64_t*, Handle*,
                                             const Handle** nodes, const void**, size_t* count) {
  const std::vector<Handle>& dependencies = static_cast<Stream*>(stream)->dependencies;
  *nodes = dependencies.data();
  *count = dependencies.size();
  return cuStreamIsCapturing(stream, status);
}
GLOW_EXPORT Status cuStreamUpdateCaptureDependencies_v2(Handle stream, Handle* nodes, const void*,
                                                        size_t count, unsigned flags) {
  if (capturing(stream) == nullptr || flags != kSetDependencies || controls().refuse_branches)
    return kUnsupported;
  capturing(stream)->dependencies.assign(nodes, nodes + count);
  return 0;
}
GLOW_EXPORT Status cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  std::swap(current, *mode);
  return 0;
}

// Each node comes as early as its dependencies allow, the last ones first.
GLOW_EXPORT Status cuGraphInstantiateWithFlags(Handle* executable, Handle graph,
                                               unsigned long long) {
  if (controls().refuse_graphs) return kUnsupported;
  auto result = std::make_unique<ExecutableGraph>();
  const auto& nodes = static_cast<Graph*>(graph)->nodes;
  std::set<Handle> placed;
  while (placed.size() < nodes.size()) {
    const auto next = std::find_if(nodes.rbegin(), nodes.rend(), [&](const auto& node) {
      return !placed.contains(node.get()) &&
             std::ranges::all_of(node->dependencies,
                                 [&](Handle other) { return placed.contains(other); });
    });
    controls().reordered_nodes += *next != nodes[placed.size()] ? 1 : 0;
    placed.insert(next->get());
    result->nodes.emplace_back(next->get(), **next);
  }
  ++controls().graphs;
  ++controls().live_graphs;
  *executable = result.release();
  return 0;
}
GLOW_EXPORT Status cuGraphExecKernelNodeSetParams_v2(Handle executable, Handle node,
                                                     const KernelNode* parameters) {
  if (controls().refuse_updates) return kUnsupported;
  return guarded([&] {
    auto& nodes = static_cast<ExecutableGraph*>(executable)->nodes;
    const auto found = std::ranges::find(nodes, node, &std::pair<Handle, Node>::first);
    ensure(found != nodes.end() && found->second.function == parameters->function,
           "another kernel's node is updated");
    found->second.work = launch_of(parameters->function, parameters->grid, parameters->block,
                                   parameters->shared_bytes, false, parameters->arguments);
    ++controls().node_updates;
  });
}
GLOW_EXPORT Status cuGraphLaunch(Handle executable, Handle stream) {
  if (capturing(stream) != nullptr) return kUnsupported;
  return guarded([&] {
    for (const auto& entry : static_cast<ExecutableGraph*>(executable)->nodes) entry.second.work();
  });
}
GLOW_EXPORT Status cuGraphExecDestroy(Handle executable) {
  --controls().live_graphs;
  delete static_cast<ExecutableGraph*>(executable);
  return 0;
}
GLOW_EXPORT Status cuGraphDestroy(Handle graph) {
  delete static_cast<Graph*>(graph);
  return 0;
}

}  // namespace glow::emulator
