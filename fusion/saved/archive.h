// The object inside a lowered ScriptModule: all its graphs and weights, none of which ever change.
#pragma once

#include <torch/custom_class.h>

#include <deque>

#include "fusion/saved/variant.h"

namespace glow::fusion {

// It is made from a record with the fields `graphs`, from a GraphStore, and `methods`. A method's
// record has its `name`, its `parameters`' names, its `examples` by parameter, and its `variants`.
class Archive : public torch::CustomClassHolder {
 public:
  // A file that older code would misread needs a new one.
  static constexpr int64_t kFormat = 1;

  explicit Archive(const Record& contents);

  const Record& contents() const { return contents_; }

  // Runs the first of the method's variants that holds for these arguments.
  IValue call(int64_t method, const IValue& arguments, const IValue& state) const;

  // Throws if this process cannot follow some variant's settings.
  void check_settings() const;

 private:
  struct Method {
    std::vector<std::string> parameters;
    std::deque<Variant> variants;
    // The one to try first. It stays 0 where the order decides which settings apply.
    mutable std::atomic<size_t> recent = 0;
  };

  Record contents_;
  std::deque<Method> methods_;
};

}  // namespace glow::fusion
