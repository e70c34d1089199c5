// Draws a report: a frame for each group, a box for each kernel, and an arrow for each tensor.
#include <set>

#include "torch_glow/ir/error.h"
#include "torch_glow/report/outline.h"
#include "torch_glow/report/wording.h"

namespace glow {
namespace {

constexpr std::string_view kHeader = R"(digraph torch_glow {
graph [fontname="Helvetica", fontsize=13, labelloc=t, compound=true, nodesep=0.3, ranksep=0.18];
node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", color="#8a94a0", margin="0.12,0.04", height=0.2];
edge [color="#5c6670", arrowsize=0.6];
)";

// For Graphviz's HTML-like labels, in which it also expands escapes such as \N.
std::string escaped(std::string_view name) {
  std::string safe;
  for (const char letter : printable(name)) {
    const bool is_special = std::string_view("&<>\"[]").find(letter) != std::string_view::npos;
    if (letter == '\\') safe += letter;
    safe += is_special ? text("&#", static_cast<int>(letter), ';') : std::string(1, letter);
  }
  return safe;
}

std::string bold(std::string_view name) { return "<b>" + escaped(name) + "</b>"; }

std::string faint(std::string_view name) {
  return name.empty() ? ""
                      : R"(<font color="#4d5660" point-size="10">)" + escaped(name) + "</font>";
}

// A table, since Graphviz spaces lines of mixed fonts badly. Empty lines are left out.
std::string label(std::initializer_list<std::string> lines) {
  std::string rows;
  for (const std::string& line : lines)
    rows += line.empty() ? "" : "<tr><td>" + line + "</td></tr>";
  return R"(label=<<table border="0" cellspacing="0" cellpadding="1">)" + rows + "</table>>";
}

const char* colour_of(const ReportedKernel& kernel) {
  for (const char* product : {"conv", "matmul", "gradient", "attention", "recurrence"}) {
    if (kernel.method.find(product) != std::string::npos) return "#d6e6fa";
  }
  return kernel.operations == 0 ? "#eceff2" : "#dcf2dc";
}

// Its nodes are `name`_in, `name`_out and `name`_ with a kernel's number.
void draw(std::ostream& out, const Outline::Section& section, const std::string& name) {
  out << "subgraph cluster_" << name << " {\n"
      << label({bold(section.title), faint(section.totals)})
      << R"(; style=rounded; color="#5c6670"; margin=12;)" << '\n';
  for (const char* end : {"in", "out"}) {
    out << name << '_' << end << " [label=\"" << end
        << R"(puts", shape=plain, style="", fontcolor="#4d5660"];)" << '\n';
  }
  std::vector<std::string> boxes(section.kernels.size());
  for (const auto& [first, length, repeats] : section.stretches) {
    if (repeats > 1) {
      out << "subgraph cluster_" << name << '_' << first << " {\n"
          << label({bold(text(repeats, " times"))})
          << R"(; labeljust=l; style="rounded,dashed,filled"; fillcolor="#fafaf4"; margin=8;)"
          << '\n';
    }
    for (size_t i = 0; i < length * repeats; ++i)
      boxes[first + i] = text(name, '_', first + i % length);
    for (size_t i = first; i < first + length; ++i) {
      const ReportedKernel& kernel = section.kernels[i];
      const std::string place = place_of(kernel);
      out << boxes[i] << " ["
          << label({bold(operators_of(kernel)) + faint(place.empty() ? "" : "   " + place),
                    escaped(kernel.method + " → " + kernel.result)})
          << ", fillcolor=\"" << colour_of(kernel) << "\"];\n";
    }
    if (repeats > 1) out << "}\n";
  }
  std::set<std::pair<std::string, std::string>> drawn;
  const auto arrow = [&](const std::string& from, const std::string& to) {
    if (drawn.emplace(from, to).second) out << from << " -> " << to << ";\n";
  };
  if (section.kernels.empty()) arrow(name + "_in", name + "_out");
  for (const auto& [first, length, repeats] : section.stretches) {
    for (size_t i = first; i < first + length * repeats; ++i) {
      const ReportedKernel& kernel = section.kernels[i];
      if (kernel.reads_input) arrow(name + "_in", boxes[i]);
      if (kernel.writes_output) arrow(boxes[i], name + "_out");
      if (i >= first + length) continue;
      for (const size_t producer : kernel.producers) arrow(boxes.at(producer), boxes[i]);
    }
  }
  out << "}\n";
}

}  // namespace

std::string to_dot(const Report& report) {
  const Outline outline(report);
  std::ostringstream out;
  out << kHeader << label({escaped(outline.summary)}) << ";\n";
  for (size_t i = 0; i < outline.sections.size(); ++i) draw(out, outline.sections[i], text('g', i));

  // What passes between groups is not known, so these arrows only say which runs next.
  std::set<std::pair<size_t, size_t>> drawn;
  for (size_t i = 1; i < outline.order.size(); ++i) {
    const size_t from = outline.order[i - 1], to = outline.order[i];
    if (from >= to || !drawn.emplace(from, to).second) continue;
    out << 'g' << from << "_out -> g" << to << "_in [ltail=cluster_g" << from << ", lhead=cluster_g"
        << to << ", style=dashed, minlen=2];\n";
  }
  if (!outline.leftovers.empty()) {
    out << "subgraph cluster_left {\n"
        << label({bold("Left to PyTorch")}) << R"(; style=rounded; color="#c77b30";)" << '\n';
    for (size_t i = 0; const auto& [node, count] : outline.leftovers) {
      out << "left_" << i << " ["
          << label({bold(count > 1 ? text(count, " × ", node.kind) : node.kind),
                    escaped(node.reason), faint(node.module),
                    faint(node.source.substr(node.source.rfind('/') + 1))})
          << R"(, fillcolor="#fde8d0"];)" << '\n';
      if (i++ > 0) out << "left_" << i - 2 << " -> left_" << i - 1 << " [style=invis];\n";
    }
    out << "}\n";
  }
  out << "}\n";
  return out.str();
}

}  // namespace glow
