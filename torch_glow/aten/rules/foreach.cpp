// The operators on lists of tensors that optimizers call: the rule for one tensor, once for each.
#include "torch_glow/aten/rules.h"

namespace glow::aten {
namespace {

struct Form {
  std::string_view ops, overloads;
  // Where the rule for one tensor is registered, and its names for the arguments after the first.
  std::string_view overload;
  std::vector<std::string_view> names;
  std::string_view rule;  // The operator for one tensor, if it has another name.
};

Returns for_each(const Site& call, const std::string& op, const Form& form) {
  const std::vector<Argument>& arguments = call.whole().arguments;
  const auto list_in = [](const Argument& argument) {
    return std::get_if<std::vector<Argument>>(&argument.held);
  };
  // Only a power has a number in front.
  const size_t count = call.tensors(list_in(arguments[0]) ? "self" : "exponent").size();
  if (call.overload() == "Tensor") {
    decline_unless(call.tensor_at(1).rank() == 0, "expected a 0-dim tensor");
  }
  const Rule& rule = *Rules::find(op, form.overload);
  Call one{op, form.overload, {}, {"self"}};
  one.names.insert(one.names.end(), form.names.begin(), form.names.end());
  one.names.resize(arguments.size());
  std::vector<Ref> results;
  for (size_t i = 0; i < count; ++i) {
    one.arguments.clear();
    for (const Argument& argument : arguments) {
      const auto* list = list_in(argument);
      decline_unless(!list || list->size() == count, "the lists differ in length");
      one.arguments.push_back(list ? (*list)[i] : argument);
    }
    results.push_back(call.ref(rule(call.at(one)).values.at(0)));
  }
  return Returns::list(results);
}

}  // namespace

void add_foreach_rules(Rules& rules) {
  const std::vector<Form> forms{
      {"abs neg reciprocal rsqrt sign sqrt", "default", "", {}},
      {"add sub mul div", "List Scalar ScalarList Tensor", "Tensor", {"other", "alpha"}},
      {"maximum minimum", "List", "", {"other"}},
      {"clamp_min", "List Scalar ScalarList", "", {"min"}},
      {"clamp_max", "List Scalar ScalarList", "", {"max"}},
      {"pow", "List Scalar ScalarList ScalarAndTensor", "Scalar", {"exponent"}},
      {"addcmul addcdiv", "Scalar ScalarList", "", {"tensor1", "tensor2", "value"}},
      {"lerp", "List Scalar ScalarList", "Scalar", {"end", "weight"}},
      {"norm", "Scalar", "", {"ord", "dtype"}, "linalg_vector_norm"},
      {"copy", "default", "", {"src", "non_blocking"}},
  };
  for (const Form& form : forms) {
    std::istringstream ops{std::string(form.ops)};
    for (std::string op; ops >> op;) {
      const std::string single = text("aten::", form.rule.empty() ? op : form.rule);
      rules.add("_foreach_" + op, form.overloads,
                [form, single](const Site& call) { return for_each(call, single, form); });
    }
  }
}

}  // namespace glow::aten
