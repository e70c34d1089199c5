// Machine code, shared by all the plans in the process that ask for the same function, and
// kept on disk for later processes.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/target.h"
#include "torch_glow/runtime/host.h"

namespace glow::cpu {

class FunctionBuilder;

// One function, which takes a pointer to its arguments. It is unloaded when its last user is gone
// and it is no longer among the newest.
class Code {
 public:
  struct Source;

  explicit Code(std::unique_ptr<Source> source);
  ~Code();

  void operator()(const void* arguments) const { entry_(arguments); }
  // Does nothing the second time.
  void compile();
  bool is_compiled() const;

 private:
  void (*entry_)(const void*) = nullptr;
  std::unique_ptr<Source> source_;
};

template <typename Arguments>
class Function {
 public:
  Function() = default;
  explicit Function(std::shared_ptr<const Code> code) : code_(std::move(code)) {}
  void operator()(const Arguments& arguments) const { (*code_)(&arguments); }
  explicit operator bool() const { return code_ != nullptr; }

 private:
  std::shared_ptr<const Code> code_;
};

// Collects a plan's functions, so that the new ones are compiled side by side.
class Jit {
 public:
  using Generator = std::function<void(FunctionBuilder&)>;

  explicit Jit(Target target);

  // `key` holds all that the generated code depends on, but for the target. The function may be
  // called once `compile` has returned.
  std::shared_ptr<const Code> request(const std::string& key, Generator generator);
  void compile(const Host& host);

  const Target target;

 private:
  std::string target_key_;
  std::vector<std::shared_ptr<Code>> pending_;
};

// Whether generated code can call a function of this name in the C, maths or vector maths library.
bool has_library_function(const std::string& name);

}  // namespace glow::cpu
