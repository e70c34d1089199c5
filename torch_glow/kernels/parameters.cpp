#include "torch_glow/kernels/parameters.h"

#include <cstdlib>

#include "torch_glow/kernels/loop_order.h"

namespace glow {
namespace {

constexpr int64_t kFirstParameter = 0x7ffd'0000'0000'0000;
constexpr int64_t kMostParameters = 1 << 20;
// A group whose kernels take more forms than this starts its history again.
constexpr size_t kMostRecords = 4096;

// Within one plan, so many kernels of one form get code of their own.
constexpr size_t kMostSpecialised = 12;

// From this plan on, a group is taken to meet ever new shapes.
constexpr int64_t kRestlessPlans = 3;

enum class Role : uint8_t { Extent, Stride, Divisor, Constant };

bool is_size(Role role) { return role == Role::Extent || role == Role::Stride; }

template <typename Visit>
void for_each_number(Body& body, Visit visit) {
  using Kind = Instr::Kind;
  const auto visit_index = [&](Index& index) {
    if (index.offset != 0) visit(index.offset, Role::Extent);
    for (auto& term : index.terms) {
      if (std::abs(term.coefficient) != 1) visit(term.coefficient, Role::Stride);
    }
  };
  for (auto* loops : {&body.outer, &body.inner}) {
    for (Loop& loop : *loops) visit(loop.extent, Role::Extent);
  }
  for (Instr& instr : body.instrs) {
    visit_index(instr.index);
    if (instr.kind == Kind::Within) visit(instr.number, Role::Extent);
    if (instr.kind == Kind::Quotient) visit(instr.number, Role::Divisor);
    if (instr.kind == Kind::Constant) visit(instr.number, Role::Constant);
  }
  for (Store& store : body.stores) visit_index(store.index);
}

// `varies` is asked about each number in turn.
template <typename Varies>
GeneralBody with_parameters(const Body& body, Varies varies) {
  GeneralBody general{body, {}};
  for_each_number(general.body, [&](int64_t& number, Role role) {
    // A constant that happens to look like a parameter has to become one.
    if (!varies(number, role) && !parameter_of(number)) return;
    general.parameters.push_back(number);
    number = kFirstParameter + std::ssize(general.parameters) - 1;
  });
  return general;
}

}  // namespace

std::optional<int64_t> parameter_of(int64_t number) {
  if (number < kFirstParameter || number >= kFirstParameter + kMostParameters) return std::nullopt;
  return number - kFirstParameter;
}

std::string key_of(const Body& body) {
  // The bindings below do not compile once a struct has a member that is missing here.
  const auto& [outer, inner, instrs, stores] = body;
  std::string key;
  key.reserve(40 * instrs.size());
  const auto add = [&](const auto&... parts) {
    (key.append(reinterpret_cast<const char*>(&parts), sizeof(parts)), ...);
  };
  const auto add_index = [&](const Index& index) {
    add(static_cast<int32_t>(index.terms.size()), index.offset);
    for (const auto& [value, coefficient] : index.terms) add(value, coefficient);
  };
  add(outer.size(), inner.size(), instrs.size(), stores.size());
  for (const auto* loops : {&outer, &inner}) {
    for (const auto& [variable, extent] : *loops) add(variable, extent);
  }
  for (const auto& [kind, dtype, op, operands, index, number, slot] : instrs) {
    // A variable's place tells it from the others just as well.
    add(kind, dtype, op, operands, kind == Instr::Kind::Variable ? 0 : number, slot);
    add_index(index);
  }
  for (const auto& [slot, index, value] : stores) {
    add(slot, value);
    add_index(index);
  }
  return key;
}

GeneralBody generalize_sizes(const Body& body) {
  return with_parameters(body, [](int64_t, Role role) { return role != Role::Constant; });
}

void NumberHistory::start_plan() {
  ++plans_;
  occurrences_.clear();
}

std::vector<bool> NumberHistory::varying(const std::string& form,
                                         const std::vector<int64_t>& numbers,
                                         const std::vector<bool>& likely) {
  if (records_.size() > kMostRecords) {
    records_.clear();
    occurrences_.clear();
  }
  std::vector<Record>& records = records_[form];
  const size_t occurrence = occurrences_[form]++;
  bool is_news = occurrence == records.size();
  if (is_news) records.push_back({numbers, std::vector<bool>(numbers.size())});
  Record& record = records[occurrence];
  for (size_t i = 0; i < numbers.size(); ++i) {
    const int64_t number = numbers[i];
    if (record.varies[i] || (number == record.first[i] &&
                             (occurrence < kMostSpecialised || number == records[0].first[i])))
      continue;
    record.varies[i] = is_news = true;
  }
  if (is_news && plans_ >= kRestlessPlans) {
    for (size_t i = 0; i < numbers.size(); ++i) record.varies[i] = record.varies[i] || likely[i];
  }
  return record.varies;
}

GeneralBody NumberHistory::generalize(const Body& body, bool all_sizes) {
  std::vector<bool> likely;
  const GeneralBody form = with_parameters(body, [&](int64_t number, Role role) {
    likely.push_back(role == Role::Extent ||
                     (role == Role::Stride && std::abs(number) > kMostShuffledStride));
    return true;
  });
  const std::vector<bool> varies = varying(key_of(form.body), form.parameters, likely);
  size_t i = 0;
  return with_parameters(
      body, [&](int64_t, Role role) { return varies[i++] || (all_sizes && is_size(role)); });
}

}  // namespace glow
