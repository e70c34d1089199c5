#include "backends/cuda/jit.h"

#include <array>
#include <list>
#include <unordered_map>
#include <vector>

#include "backends/cuda/codegen/prelude.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/disk_cache.h"
#include "torch_glow/runtime/stack.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::cuda {
namespace {

// So many functions stay loaded without a user.
constexpr size_t kMostCached = 1024;
// NVRTC expects a stack that can grow. It overflows 64 KB on the smallest kernels.
constexpr int64_t kNvrtcStackBytes = 4 * kCompilerStackBytes;

class LoadedFunctions {
 public:
  std::shared_ptr<const Function> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return entries_.front().second;
  }

  void add(std::string key, std::shared_ptr<const Function> function) {
    const std::scoped_lock lock(mutex_);
    if (index_.contains(key)) return;
    entries_.emplace_front(std::move(key), std::move(function));
    index_.emplace(entries_.front().first, entries_.begin());
    if (entries_.size() <= kMostCached) return;
    index_.erase(entries_.back().first);
    entries_.pop_back();
  }

 private:
  using Entries = std::list<std::pair<std::string, std::shared_ptr<const Function>>>;
  std::mutex mutex_;
  Entries entries_;  // The most recently used first.
  std::unordered_map<std::string_view, Entries::iterator> index_;
};

LoadedFunctions& loaded_functions() {
  static LoadedFunctions& functions = *new LoadedFunctions;
  return functions;
}

std::string run_nvrtc(const std::string& source, const std::string& target) {
  const Nvrtc& api = nvrtc();
  // Products and sums round apart unless the IR joins them. NVRTC 13.0 takes a generic lambda for
  // host code unless it is told otherwise. Left to itself, it also lifts the whole process's limit
  // on stacks while it works, and a child that is started meanwhile inherits that.
  const std::array options{target.c_str(), "--std=c++17", "--fmad=false", "-default-device",
                           "-modify-stack-limit=false"};
  Handle program = nullptr;
  check_library(api.nvrtcCreateProgram(&program, source.c_str(), "glow.cu", 0, nullptr, nullptr),
                "start NVRTC");
  const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api.nvrtcDestroyProgram);
  const auto read = [&](auto get_size, auto get) {
    size_t size = 0;
    check_library(get_size(program, &size), "read NVRTC's result");
    std::string bytes(size, '\0');
    check_library(get(program, bytes.data()), "read NVRTC's result");
    return bytes;
  };
  if (const Status status = api.nvrtcCompileProgram(program, options.size(), options.data())) {
    if (status == kNvrtcOutOfMemory) throw std::bad_alloc();
    std::string log = read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
    std::erase(log, '\0');
    decline_unless(status != kNvrtcInvalidOption && status != kNvrtcLacksBuiltins,
                   "this NVRTC cannot compile for the GPU: ", log);
    fail("NVRTC refuses a kernel:\n", log, '\n', source);
  }
  return read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
}

// Each kernel is a unit of its own, so that the disk cache serves any plan that has it.
std::string machine_code(const std::string& definition, int architecture) {
  const std::string source = with_prelude(definition);
  const std::string target = text("--gpu-architecture=sm_", architecture);
  int major = 0, minor = 0;
  nvrtc().nvrtcVersion(&major, &minor);
  const std::string key = text("nvrtc ", major, '.', minor, ' ', target, '\n', source);
  const DiskCache disk;
  if (auto stored = disk.load(key)) return std::move(*stored);
  std::string code;
  with_stack(kNvrtcStackBytes, [&] { code = run_nvrtc(source, target); });
  ++counters.kernels_compiled;
  disk.store(key, code);
  return code;
}

void load(const Gpu& gpu, const std::string& code, Function& function) {
  Handle module = nullptr;
  check_driver(driver().cuModuleLoadData(&module, code.data()), "load a kernel");
  function.module.reset(module, [&gpu](Handle loaded) {
    const ContextScope scope(gpu);
    const SetupScope setup;
    driver().cuModuleUnload(loaded);
  });
  check_driver(driver().cuModuleGetFunction(&function.handle, module, kKernelName),
               "find a kernel");
  const auto set = [&](int attribute, int value) {
    check_driver(driver().cuFuncSetAttribute(function.handle, attribute, value),
                 "give a kernel its shared memory");
  };
  if (function.dynamic_bytes > 0) set(kMostDynamicShared, function.dynamic_bytes);
  if (function.prefers_shared) set(kSharedPercent, 100);
}

}  // namespace

std::shared_ptr<const Function> Jit::request(const KernelText& kernel) {
  const std::string& definition = kernel.definition;
  if (auto known = loaded_functions().find(text(gpu_.index, definition))) return known;
  std::shared_ptr<Function>& function = pending_[definition];
  if (!function) function = std::make_shared<Function>();
  function->prefers_shared = kernel.prefers_shared;
  function->dynamic_bytes = static_cast<int>(kernel.dynamic_bytes);
  return function;
}

void Jit::compile(const Host& host) {
  const std::vector<std::pair<std::string, std::shared_ptr<Function>>> jobs(pending_.begin(),
                                                                            pending_.end());
  pending_.clear();
  for (const auto& job : jobs) {
    if (should_dump("cuda")) dump("cuda", job.first);
  }
  std::vector<std::string> code(jobs.size());
  run_tasks(host, host.thread_count(), jobs.size(),
            [&](size_t i) { code[i] = machine_code(jobs[i].first, gpu_.architecture); });
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto& [definition, function] = jobs[i];
    load(gpu_, code[i], *function);
    loaded_functions().add(text(gpu_.index, definition), function);
  }
}

}  // namespace glow::cuda
