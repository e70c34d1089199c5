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
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/Transforms/Scalar.h>
#include <llvm/Transforms/Utils/Cloning.h>

#include <array>
#include <atomic>
#include <deque>
#include <unordered_map>
#include <utility>

#include "backends/cpu/codegen/function_builder.h"
#include "torch_glow/ir/error.h"
#include "torch_glow/ir/printer.h"
#include "torch_glow/runtime/counters.h"
#include "torch_glow/runtime/disk_cache.h"
#include "torch_glow/runtime/mutex.h"
#include "torch_glow/runtime/tasks.h"

namespace glow::cpu {
namespace {

// Functions that stay loaded without a user, at about 12 KB each.
constexpr size_t kKeptFunctions = 512;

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

  // Every object has the same entry, so each is linked in a scope of its own.
  llvm::orc::JITDylib& new_scope() {
    auto& scope = linker_->getExecutionSession().createBareJITDylib(std::to_string(next_name_++));
    scope.addToLinkOrder(linker_->getMainJITDylib());
    return scope;
  }

  llvm::orc::ExecutorAddr link(llvm::orc::JITDylib& scope, const std::string& object) {
    check(linker_->addObjectFile(scope, llvm::MemoryBuffer::getMemBufferCopy(object)));
    return check(linker_->lookup(scope, kEntry));
  }

 private:
  Library() {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    linker_ = check(llvm::orc::LLJITBuilder()
                        .setJITTargetMachineBuilder(machine_builder(host_target()))
                        .setPlatformSetUp(llvm::orc::setUpInactivePlatform)
                        .create());
    for (const char* name : kLibraries) {
      auto symbols = llvm::orc::DynamicLibrarySearchGenerator::Load(name, '\0');
      if (symbols) linker_->getMainJITDylib().addGenerator(std::move(*symbols));
      llvm::consumeError(symbols.takeError());
    }
  }

  std::unique_ptr<llvm::orc::LLJIT> linker_;
  std::atomic<int64_t> next_name_ = 0;
  Mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<Code>> by_key_;
  size_t sweep_at_ = kKeptFunctions;
  std::deque<std::shared_ptr<Code>> kept_;
  std::unordered_map<std::string, std::vector<std::unique_ptr<llvm::TargetMachine>>> machines_;
};

// Keeps a fork from finding the linker's own locks taken.
Mutex& unloading = *new Mutex;

void unload(llvm::orc::JITDylib* scope) {
  if (scope == nullptr) return;
  const std::lock_guard lock(unloading);
  llvm::consumeError(scope->getExecutionSession().removeJITDylib(*scope));
}

// The generators emit vector code in its final shape, so it only has to be tidied.
void tidy(llvm::Module& module, llvm::TargetMachine& machine) {
  llvm::legacy::PassManager passes;
  passes.add(llvm::createTargetTransformInfoWrapperPass(machine.getTargetIRAnalysis()));
  passes.add(llvm::createSROAPass());
  passes.add(llvm::createEarlyCSEPass());
  passes.add(llvm::createCFGSimplificationPass());
  passes.add(llvm::createLICMPass());
  passes.add(llvm::createDeadCodeEliminationPass());
  passes.run(module);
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

std::string generate(const Target& target, const Jit::Generator& generator) {
  Library& library = Library::instance();
  std::unique_ptr<llvm::TargetMachine> machine = library.borrow_machine(target);
  llvm::LLVMContext context;
  llvm::Module module(kEntry, context);
  module.setDataLayout(machine->createDataLayout());
  FunctionBuilder function(module, kEntry, target);
  generator(function);
  function.ir.CreateRetVoid();
  std::string problems;
  if (llvm::raw_string_ostream out(problems); llvm::verifyModule(module, &out)) fail(problems);
  tidy(module, *machine);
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
               integer_dot, l1_bytes] = target;
  return text("LLVM ", LLVM_VERSION_STRING, " glibc ", gnu_get_libc_version(), ' ', cpu, ' ',
              features, ' ', vector_bytes, ' ', vector_registers, ' ', l2_bytes, spare_adders,
              triple, static_cast<int>(integer_dot), ' ', l1_bytes, '\n');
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

Code::~Code() { unload(source_->loaded); }

bool Code::is_compiled() const { return source_->compiled; }

void Code::compile() {
  const std::lock_guard lock(source_->mutex);
  if (source_->compiled) return;
  const DiskCache disk;
  const std::string key = description_of(source_->target) + source_->key;
  const bool dumps = should_dump("llvm") || should_dump("assembly");
  std::optional<std::string> object = dumps ? std::nullopt : disk.load(key);
  if (!object) {
    object = generate(source_->target, source_->generator);
    ++counters.kernels_compiled;
    disk.store(key, *object);
  }
  if (source_->target.foreign_triple.empty()) {
    Library& library = Library::instance();
    unload(std::exchange(source_->loaded, &library.new_scope()));
    entry_ = library.link(*source_->loaded, *object).toPtr<void(const void*)>();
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
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) return false;
    const bool found = dlsym(handle, name.c_str()) != nullptr;
    dlclose(handle);
    return found;
  });
}

}  // namespace glow::cpu
