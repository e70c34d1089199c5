// The table of rules. Each file under rules/ adds one family of operators to it.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "torch_glow/aten/known.h"
#include "torch_glow/aten/promotion.h"
#include "torch_glow/aten/site.h"
#include "torch_glow/ir/error.h"

namespace glow::aten {

// One value for each that the schema returns.
struct Returns {
  Returns(Ref tensor);
  Returns(std::initializer_list<Ref> tensors);
  Returns(Scalar number);
  explicit Returns(Argument value);
  // A single result that is a list.
  static Returns list(const std::vector<Ref>& tensors);

  std::vector<Argument> values;
};

// Declines whatever eager would reject, and gives the results eager's dtypes, strides and aliasing.
using Rule = std::function<Returns(const Site&)>;

// `ops` and `overloads` are lists with spaces between the names, and a rule serves every pairing of
// them. The namespace is aten:: unless one is given, and "default" is the overload without a name.
class Rules {
 public:
  void add(std::string_view ops, std::string_view overloads, const Rule& rule);
  // Also derives each in-place form, which writes the result to the first argument. No other
  // argument may overlap that.
  void add_with_in_place(std::string_view ops, std::string_view overloads, const Rule& rule);
  // Likewise, but an argument may also be the very elements that are written.
  void add_elementwise(std::string_view ops, std::string_view overloads, const Rule& rule);

  // A call with a quantized tensor is served by these rules alone. A name that ends in an
  // underscore is the elementwise in-place form.
  void add_quantized(std::string_view ops, std::string_view overloads, const Rule& rule);

  static const Rule* find(std::string_view op, std::string_view overload);
  static const Rule* find_quantized(std::string_view op, std::string_view overload);

 private:
  Rules();
  static const Rules& all();
  void add_in_place(std::string_view ops, std::string_view overloads, const Rule& rule,
                    bool elementwise);

  std::unordered_map<std::string, Rule> rules_, quantized_rules_;
};

// clang-format off
#define GLOW_RULE_FAMILIES(X)                                                                \
  X(activation) X(arithmetic) X(attention) X(batch_norm) X(convolution) X(copy) X(einsum)    \
  X(embedding) X(factory) X(fake_quantize) X(foreach) X(gather) X(gradient) X(logic) X(loss) \
  X(normalization) X(pooling) X(pooling_gradient) X(product) X(quantized_conversion)         \
  X(quantized_embedding) X(quantized_movement) X(quantized_pointwise) X(quantized_product)   \
  X(quantized_recurrent) X(rearrangement) X(recurrent) X(reduction) X(resampling) X(scatter) \
  X(size) X(unary) X(view)
// clang-format on

#define GLOW_DECLARE(family) void add_##family##_rules(Rules& rules);
GLOW_RULE_FAMILIES(GLOW_DECLARE)
#undef GLOW_DECLARE

}  // namespace glow::aten
