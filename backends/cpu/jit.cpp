#include "backends/cpu/jit.h"

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <llvm/Analysis/TargetTransformInfo.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/Orc/CompileUtils.h>
#include <llvm/ExecutionEngine/Orc/ExecutionUtils.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/ErrorHandling.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include <array>
#include <atomic>
#include <deque>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "backends/cpu/codegen/function_builder.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/disk_cache.h"
#include "torch_glow/runtime/guarded_blocks.h"
#include "torch_glow/runtime/mutex.h"
#include "torch_glow/runtime/stack.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::cpu {
namespace {

// Functions that stay loaded without a user, at about 12 KB each.
constexpr size_t kKeptFunctions = 512;

// Address space that must be free before LLVM is entered.
constexpr int64_t kRoomForLlvm = 32 << 20;

constexpr const char* kEntry = "kernel";

// libgcc has the half-precision conversions of processors that lack them.
constexpr std::array kLibraries{"libm.so.6", "libmvec.so.1", "libgcc_s.so.1", "libc.so.6"};

void check(llvm::Error error) {
  if (error) fail("LLVM: ", llvm::toString(std::move(error)));
}

template <typename T>
T check(llvm::Expected<T> value) {
  check(value.takeError());
  return std::forward<T>(*value);
}

llvm::orc::JITTargetMachineBuilder machine_builder(const Target& target) {
  llvm::orc::JITTargetMachineBuilder builder{llvm::Triple(
      target.foreign_triple.empty() ? llvm::sys::getProcessTriple() : target.foreign_triple)};
  builder.setCPU(target.cpu).setFeatures(target.features).setRelocationModel(llvm::Reloc::PIC_);
  builder.setCodeModel(llvm::CodeModel::Small).setCodeGenOptLevel(llvm::CodeGenOptLevel::Default);
  return builder;
}

// LLVM would end the process instead, as when it finds no instruction for an operation.
struct LlvmGaveUp : InternalError {
  explicit LlvmGaveUp(const char* reason)
      : InternalError(text("torch_glow has a bug, please report it: LLVM: ", reason)) {}
};

// LLVM is built without exceptions, so one that passes through it leaves objects half made and
// locks taken. If `action` runs out of memory or LLVM gives up, what `owner` holds is never touched
// again.
template <typename T, typename Action>
auto abandon_on_failure(std::unique_ptr<T>& owner, Action action) {
  try {
    return action();
  } catch (const std::bad_alloc&) {
    std::ignore = owner.release();
    throw;
  } catch (const LlvmGaveUp&) {
    std::ignore = owner.release();
    throw;
  }
}

// Its own globals cannot be abandoned, so LLVM is not entered when memory is about to run out.
void require_room() { const GuardedBlocks trial(kRoomForLlvm, 1, GuardedBlocks::Edge::Start); }

class Linker {
 public:
  // Every object has the same entry, so each is linked in a scope of its own.
  llvm::orc::ExecutorAddr link(const std::string& object, llvm::orc::JITDylib*& scope) {
    const std::lock_guard lock(mutex_);
    return abandon_on_failure(jit_, [&] {
      if (!jit_) start();
      scope = &jit_->getExecutionSession().createBareJITDylib(std::to_string(next_name_++));
      scope->addToLinkOrder(jit_->getMainJITDylib());
      check(jit_->addObjectFile(*scope, llvm::MemoryBuffer::getMemBufferCopy(object)));
      return check(jit_->lookup(*scope, kEntry));
    });
  }

  void unload(llvm::orc::JITDylib* scope) noexcept {
    if (scope == nullptr) return;
    const std::lock_guard lock(mutex_);
    llvm::orc::ExecutionSession& session = scope->getExecutionSession();
    if (!jit_ || &jit_->getExecutionSession() != &session) return;
    try {
      abandon_on_failure(jit_, [&] { llvm::consumeError(session.removeJITDylib(*scope)); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the code stays loaded.
    }
  }

 private:
  void start() {
    jit_ = check(llvm::orc::LLJITBuilder()
                     .setJITTargetMachineBuilder(machine_builder(host_target()))
                     .setPlatformSetUp(llvm::orc::setUpInactivePlatform)
                     .create());
    for (const char* name : kLibraries) {
      auto symbols = llvm::orc::DynamicLibrarySearchGenerator::Load(name, '\0');
      if (symbols) jit_->getMainJITDylib().addGenerator(std::move(*symbols));
      llvm::consumeError(symbols.takeError());
    }
  }

  Mutex mutex_;
  std::unique_ptr<llvm::orc::LLJIT> jit_;
  int64_t next_name_ = 0;
};

// The process's linker and cache. It is never destroyed: a daemon thread may outlive `main`.
class Library {
 public:
  static Library& instance() {
    static Library& library = *new Library();
    return library;
  }

  std::shared_ptr<Code> find_or_add(const std::string& key,
                                    const std::function<std::shared_ptr<Code>()>& make) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Code> code = by_key_[key].lock();
    if (code) return code;
    by_key_[key] = code = kept_.emplace_back(make());
    if (kept_.size() > kKeptFunctions) kept_.pop_front();
    if (by_key_.size() > sweep_at_) {
      std::erase_if(by_key_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = 2 * by_key_.size();
    }
    return code;
  }

  // Making a TargetMachine and its subtarget takes as long as compiling a small function.
  std::unique_ptr<llvm::TargetMachine> borrow_machine(const Target& target) {
    const std::lock_guard lock(mutex_);
    auto& idle = machines_[target.cpu + target.features];
    if (idle.empty()) return check(machine_builder(target).createTargetMachine());
    std::unique_ptr<llvm::TargetMachine> machine = std::move(idle.back());
    idle.pop_back();
    return machine;
  }

  void give_back(const Target& target, std::unique_ptr<llvm::TargetMachine> machine) {
    const std::lock_guard lock(mutex_);
    machines_[target.cpu + target.features].push_back(std::move(machine));
  }

  Linker linker;

 private:
  Library() {
    require_room();
    llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
    llvm::install_fatal_error_handler(
        [](void*, const char* reason, bool) { throw LlvmGaveUp(reason); });
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
  }

  Mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<Code>> by_key_;
  size_t sweep_at_ = kKeptFunctions;
  std::deque<std::shared_ptr<Code>> kept_;
  std::unordered_map<std::string, std::vector<std::unique_ptr<llvm::TargetMachine>>> machines_;
};

// All of LLVM's objects for one function.
struct Unit {
  std::unique_ptr<llvm::TargetMachine> machine;
  llvm::LLVMContext context;
  llvm::Module module{kEntry, context};
  std::optional<llvm::legacy::PassManager> passes;
};

// The generators emit vector code in its final shape, so it only has to be tidied.
void tidy(Unit& unit) {
  llvm::legacy::PassManager& passes = unit.passes.emplace();
  passes.add(llvm::createTargetTransformInfoWrapperPass(unit.machine->getTargetIRAnalysis()));
  passes.add(llvm::createSROAPass());
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createCFGSimplificationPass());
  passes.add(llvm::createLICMPass());
  passes.add(llvm::createDeadCodeEliminationPass());
  passes.run(unit.module);
  unit.passes.reset();
}

std::string printed(const llvm::Module& module) {
  std::string listing;
  llvm::raw_string_ostream(listing) << module;
  return listing;
}

std::string assembly(llvm::Module& module, llvm::TargetMachine& machine) {
  llvm::SmallString<0> listing;
  llvm::raw_svector_ostream out(listing);
  llvm::legacy::PassManager passes;
  machine.addPassesToEmitFile(passes, out, nullptr, llvm::CodeGenFileType::AssemblyFile);
  passes.run(module);
  return listing.str().str();
}

std::string generate(Unit& unit, const Target& target, const Jit::Generator& generator) {
  Library& library = Library::instance();
  auto& [machine, context, module, passes] = unit;
  machine = library.borrow_machine(target);
  module.setDataLayout(machine->createDataLayout());
  FunctionBuilder function(module, kEntry, target);
  generator(function);
  function.ir.CreateRetVoid();
  std::string problems;
  if (llvm::raw_string_ostream out(problems); llvm::verifyModule(module, &out)) fail(problems);
  tidy(unit);
  if (should_dump("llvm")) dump("llvm", printed(module));
  if (should_dump("assembly")) dump("assembly", assembly(*llvm::CloneModule(module), *machine));

  const auto object = check(llvm::orc::SimpleCompiler(*machine)(module));
  library.give_back(target, std::move(machine));
  return object->getBuffer().str();
}

// All that code depends on, but for the function itself and our own build. The C library's version
// decides which vector functions there are to call.
std::string description_of(const Target& target) {
  // Does not compile once Target has a member that is missing here.
  const auto& [cpu, features, vector_bytes, vector_registers, l2_bytes, spare_adders, triple,
               integer_dot, l1_bytes, bf16_dot, bf16_tiles] = target;
  return text("LLVM ", LLVM_VERSION_STRING, " glibc ", gnu_get_libc_version(), ' ', cpu, ' ',
              features, ' ', vector_bytes, ' ', vector_registers, ' ', l2_bytes, spare_adders,
              triple, static_cast<int>(integer_dot), ' ', l1_bytes, ' ', bf16_dot, bf16_tiles,
              '\n');
}

}  // namespace

struct Code::Source {
  Source(Target target, std::string key, Jit::Generator generator)
      : target(std::move(target)), key(std::move(key)), generator(std::move(generator)) {}

  Target target;
  std::string key;
  Jit::Generator generator;
  Mutex mutex;
  std::atomic<bool> compiled = false;
  llvm::orc::JITDylib* loaded = nullptr;
};

Code::Code(std::unique_ptr<Source> source) : source_(std::move(source)) {}

Code::~Code() { Library::instance().linker.unload(source_->loaded); }

bool Code::is_compiled() const { return source_->compiled; }

void Code::compile() {
  const std::lock_guard lock(source_->mutex);
  if (source_->compiled) return;
  const DiskCache disk;
  const std::string key = description_of(source_->target) + source_->key;
  const bool dumps = should_dump("llvm") || should_dump("assembly");
  std::optional<std::string> object = dumps ? std::nullopt : disk.load(key);
  require_room();
  if (!object) {
    auto unit = std::make_unique<Unit>();
    with_stack(kCompilerStackBytes / 2, [&] {
      object = abandon_on_failure(
          unit, [&] { return generate(*unit, source_->target, source_->generator); });
    });
    ++counters.kernels_compiled;
    disk.store(key, *object);
  }
  if (source_->target.foreign_triple.empty()) {
    Linker& linker = Library::instance().linker;
    linker.unload(std::exchange(source_->loaded, nullptr));
    entry_ = linker.link(*object, source_->loaded).toPtr<void(const void*)>();
  }
  source_->generator = nullptr;
  source_->compiled = true;
}

Jit::Jit(Target target)
    : target(std::move(target)),
      target_key_(text(std::hash<std::string>()(description_of(this->target)), ' ')) {}

std::shared_ptr<const Code> Jit::request(const std::string& key, Generator generator) {
  std::shared_ptr<Code> code = Library::instance().find_or_add(target_key_ + key, [&] {
    return std::make_shared<Code>(
        std::make_unique<Code::Source>(target, key, std::move(generator)));
  });
  if (!code->is_compiled() && std::ranges::count(pending_, code) == 0) pending_.push_back(code);
  return code;
}

void Jit::compile(const Host& host) {
  const std::vector<std::shared_ptr<Code>> functions = std::exchange(pending_, {});
  run_tasks(host, host.thread_count(), functions.size(),
            [&](size_t i) { functions[i]->compile(); });
}

bool has_library_function(const std::string& name) {
  return std::ranges::any_of(kLibraries, [&](const char* library) {
    // The linker has not loaded it yet when a process generates its first functions.
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NODELETE);
    if (handle == nullptr) return false;
    const bool found = dlsym(handle, name.c_str()) != nullptr;
    dlclose(handle);
    return found;
  });
}

}  // namespace glow::cpu
