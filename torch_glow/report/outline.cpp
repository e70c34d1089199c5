#include "torch_glow/report/outline.h"

#include <algorithm>

#include "torch_glow/ir/error.h"
#include "torch_glow/report/wording.h"

namespace glow {
namespace {

// The most kernels of a layer that is looked for. The Interpreter has 130 for one of BERT's.
constexpr size_t kLongestTurn = 512;

// Numbers keys in the order in which they first come.
class Numbering {
 public:
  size_t of(const std::string& key) { return numbers_.emplace(key, numbers_.size()).first->second; }

 private:
  std::unordered_map<std::string, size_t> numbers_;
};

// Where a last turn is cut short, the turns can as well start later. They then start where the path
// of the module changes most, which is between two layers.
size_t best_start(const Outline::Stretch& stretch, size_t slack,
                  const std::vector<ReportedKernel>& kernels) {
  const auto shared_letters = [&](size_t start) {
    const std::string& last = kernels[start + stretch.length - 1].module;
    return std::ranges::mismatch(last, kernels[start + stretch.length].module).in1 - last.begin();
  };
  size_t best = stretch.first;
  for (size_t start = best + 1; start <= stretch.first + slack; ++start) {
    if (shared_letters(start) < shared_letters(best)) best = start;
  }
  return best;
}

// At each place, takes the repetition that hides the most.
std::vector<Outline::Stretch> find_stretches(const std::vector<size_t>& items,
                                             const std::vector<ReportedKernel>& kernels) {
  const auto hidden = [](const Outline::Stretch& each) { return each.length * (each.repeats - 1); };
  std::vector<Outline::Stretch> stretches;
  for (size_t first = 0; first < items.size();) {
    const std::span rest = std::span(items).subspan(first);
    Outline::Stretch best{first};
    size_t slack = 0;
    for (size_t length = 1; length <= std::min(kLongestTurn, rest.size() / 2); ++length) {
      const size_t reach = std::ranges::mismatch(rest.subspan(length), rest).in1 - rest.begin();
      const Outline::Stretch stretch{first, length, reach / length};
      if (hidden(stretch) > hidden(best))
        std::tie(best, slack) = std::pair(stretch, reach % length);
    }
    best.first = best_start(best, slack, kernels);
    while (first < best.first) stretches.push_back({first++});
    stretches.push_back(best);
    first += best.length * best.repeats;
  }
  return stretches;
}

std::string totals_of(const CompiledGroup& group) {
  double operations = 0, bytes = 0;
  for (const ReportedKernel& kernel : group.kernels) {
    operations += static_cast<double>(kernel.operations);
    bytes += static_cast<double>(kernel.bytes);
  }
  return text(counted(group.tensor_operators, "operator"), " in ",
              counted(std::ssize(group.kernels), "kernel"), ", ", scaled(operations, "FLOP"), ", ",
              scaled(bytes, "B"));
}

Outline::Section section_of(const Report& report, const std::vector<size_t>& members,
                            const std::vector<size_t>& likenesses) {
  const CompiledGroup& group = report.groups[members[0]];
  Outline::Section section{text("Group ", members[0] + 1), totals_of(group), group.kernels,
                           find_stretches(likenesses, group.kernels)};
  if (members.size() > 1) section.title += text(" and ", members.size() - 1, " like it");
  section.title += ", on " + group.backend;
  if (group.calls > 1) section.title += text(", called ", group.calls, " times");
  for (const auto& [first, length, repeats] : section.stretches) {
    for (size_t i = first; i < first + length; ++i) {
      std::vector<std::string> modules;
      for (const size_t member : members) {
        for (size_t turn = 0; turn < repeats; ++turn)
          modules.push_back(report.groups[member].kernels[i + turn * length].module);
      }
      section.kernels[i].module = merged(modules);
    }
  }
  return section;
}

std::vector<Outline::Leftovers> tally(const std::vector<Leftover>& leftovers) {
  Numbering numbering;
  std::vector<Outline::Leftovers> rows;
  std::vector<std::vector<std::string>> modules;
  for (const Leftover& node : leftovers) {
    const size_t row = numbering.of(
        text(node.kind, '\n', node.reason, '\n', node.source, '\n', without_numbers(node.module)));
    if (row == rows.size()) rows.push_back({node});
    modules.resize(rows.size());
    modules[row].push_back(node.module);
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    rows[row].example.module = merged(modules[row]);
    rows[row].count = std::ssize(modules[row]);
  }
  return rows;
}

Table table_of(const Outline::Section& section) {
  Table table{section.title + ": " + section.totals,
              {{"Operators"}, {"Kernel"}, {"Result"}, {"Where"}}};
  for (const auto& [first, length, repeats] : section.stretches) {
    Table::Block& block = table.blocks.emplace_back(Table::Block{static_cast<int64_t>(repeats)});
    for (const ReportedKernel& kernel : std::span(section.kernels).subspan(first, length)) {
      block.rows.push_back({printable(operators_of(kernel)), kernel.method, kernel.result,
                            printable(place_of(kernel))});
    }
  }
  return table;
}

}  // namespace

Outline::Outline(const Report& report) : leftovers(tally(report.leftovers)) {
  Numbering kernel_numbers, group_numbers;
  std::vector<std::vector<size_t>> members, likenesses;
  int64_t kernel_count = 0;
  for (const CompiledGroup& group : report.groups) {
    std::vector<size_t> own;
    std::string key = text(group.backend, ' ', group.tensor_operators, ' ', group.calls);
    for (const ReportedKernel& kernel : group.kernels)
      key += ' ' + std::to_string(own.emplace_back(kernel_numbers.of(likeness_of(kernel))));
    const size_t section = group_numbers.of(key);
    if (section == likenesses.size()) likenesses.push_back(std::move(own));
    members.resize(likenesses.size());
    members[section].push_back(order.size());
    order.push_back(section);
    kernel_count += std::ssize(group.kernels);
  }
  for (size_t i = 0; i < members.size(); ++i)
    sections.push_back(section_of(report, members[i], likenesses[i]));
  const int64_t fused = report.fused_operators();
  summary =
      text(fused, " of ", fused + std::ssize(report.leftovers), " tensor operators fused (",
           percentage(report.fused_fraction()), ") into ",
           counted(std::ssize(report.groups), "group"), " with ", counted(kernel_count, "kernel"));
}

std::vector<Table> tables_of(const Report& report) {
  const Outline outline(report);
  std::vector<Table> tables{{outline.summary}};
  for (const Outline::Section& section : outline.sections) tables.push_back(table_of(section));
  if (outline.leftovers.empty()) return tables;
  Table& left = tables.emplace_back(Table{"Left to PyTorch:", {{"Operator"}, {"Why"}}});
  for (const auto& [node, count] : outline.leftovers) {
    const std::string why = text(node.reason, node.source.empty() ? "" : " (" + node.source + ")",
                                 node.module.empty() ? "" : " in " + node.module);
    left.blocks.push_back({count, {{printable(node.kind), printable(why)}}});
  }
  return tables;
}

std::string to_text(const Report& report) { return to_text(tables_of(report)); }

}  // namespace glow
