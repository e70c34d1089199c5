#include "torch_glow/aten/rules.h"

#include <algorithm>

namespace glow::aten {
namespace {

std::vector<std::string> words(std::string_view list) {
  std::vector<std::string> words;
  std::istringstream in{std::string(list)};
  for (std::string word; in >> word;) words.push_back(word);
  return words;
}

std::string key(std::string_view op, std::string_view overload) {
  std::string key = op.find(':') == std::string_view::npos ? "aten::" : "";
  return key.append(op).append(".").append(overload.empty() ? "default" : overload);
}

bool same_elements(const Geometry& a, const Geometry& b) {
  return a.shape == b.shape && a.strides == b.strides && a.offset == b.offset;
}

Returns in_place(const Site& call, const Rule& rule, bool elementwise) {
  const Ref self = call.self();
  for (Ref other : call.other_tensors()) {
    decline_unless(!self.shares_storage(other) || !may_overlap(self.geometry(), other.geometry()) ||
                       (elementwise && same_elements(self.geometry(), other.geometry())),
                   "it reads memory that it also writes");
  }
  const Ref result{self.table, std::get<Tensor>(rule(call).values.at(0).held)};
  if (result == self) return self;
  decline_unless(result.shape() == self.shape() && can_cast(result.dtype(), self.dtype()),
                 "a result of ", result.value().node().type, " cannot be written to ",
                 TensorType{self.dtype(), self.shape()});
  self.write(result.to(self.dtype()));
  return self;
}

using Table = std::unordered_map<std::string, Rule>;

void insert(Table& table, const std::string& op, std::string_view overloads, const Rule& rule) {
  for (const std::string& overload : words(overloads)) {
    ensure(table.emplace(key(op, overload), rule).second, key(op, overload), " has two rules");
  }
}

const Rule* look_up(const Table& table, std::string_view op, std::string_view overload) {
  const auto found = table.find(key(op, overload));
  return found == table.end() ? nullptr : &found->second;
}

}  // namespace

Returns::Returns(Ref tensor) : values{{tensor.handle}} {}

Returns::Returns(std::initializer_list<Ref> tensors) {
  for (Ref tensor : tensors) values.emplace_back().held = tensor.handle;
}

Returns::Returns(Scalar number)
    : values{std::visit([](auto held) { return Argument{held}; }, number)} {}

Returns::Returns(Argument value) { values.push_back(std::move(value)); }

Returns Returns::list(const std::vector<Ref>& tensors) {
  std::vector<Argument> items;
  items.reserve(tensors.size());
  for (Ref tensor : tensors) items.emplace_back().held = tensor.handle;
  return Returns(Argument{std::move(items)});
}

Rules::Rules() {
#define GLOW_ADD(family) add_##family##_rules(*this);
  GLOW_RULE_FAMILIES(GLOW_ADD)
#undef GLOW_ADD
}

void Rules::add(std::string_view ops, std::string_view overloads, const Rule& rule) {
  for (const std::string& op : words(ops)) insert(rules_, op, overloads, rule);
}

void Rules::add_in_place(std::string_view ops, std::string_view overloads, const Rule& rule,
                         bool elementwise) {
  for (const std::string& op : words(ops)) {
    add(op.starts_with("__") ? "__i" + op.substr(2) : op + "_", overloads,
        [rule, elementwise](const Site& call) { return in_place(call, rule, elementwise); });
  }
}

void Rules::add_with_in_place(std::string_view ops, std::string_view overloads, const Rule& rule) {
  add(ops, overloads, rule);
  add_in_place(ops, overloads, rule, false);
}

void Rules::add_elementwise(std::string_view ops, std::string_view overloads, const Rule& rule) {
  add(ops, overloads, rule);
  add_in_place(ops, overloads, rule, true);
}

void Rules::add_quantized(std::string_view ops, std::string_view overloads, const Rule& rule) {
  const Rule writing = [rule](const Site& call) { return in_place(call, rule, true); };
  for (const std::string& op : words(ops))
    insert(quantized_rules_, op, overloads, op.ends_with('_') ? writing : rule);
}

const Rules& Rules::all() {
  // Never destroyed, since a daemon thread may still lower a group while the process exits.
  static const Rules& rules = *new Rules;
  return rules;
}

const Rule* Rules::find(std::string_view op, std::string_view overload) {
  return look_up(all().rules_, op, overload);
}

const Rule* Rules::find_quantized(std::string_view op, std::string_view overload) {
  return look_up(all().quantized_rules_, op, overload);
}

}  // namespace glow::aten
