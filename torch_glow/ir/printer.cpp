#include "torch_glow/ir/printer.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <iostream>

#include "torch_glow/ir/error.h"

namespace glow {
namespace {

struct OpPrinter {
  std::ostream& out;

  void operator()(const op::Input& op) const {
    constexpr std::array kBindings{"input ", "live_weight ", "frozen_weight "};
    out << kBindings[static_cast<size_t>(op.binding)] << op.index
        << " strides=" << Listed{op.strides};
  }
  void operator()(const op::Constant& op) const {
    out << "constant ";
    for (std::byte byte : op.bytes) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      out << kDigits[std::to_integer<size_t>(byte) / 16]
          << kDigits[std::to_integer<size_t>(byte) % 16];
    }
  }
  void operator()(const op::Fill& op) const {
    out << "fill " << to_string(op.value, op.type.dtype);
  }
  void operator()(const op::Iota&) const { out << "iota"; }
  void operator()(const op::Map& op) const { out << info(op.op).name; }
  void operator()(const op::Reshape&) const { out << "reshape"; }
  void operator()(const op::Reindex& op) const {
    out << "reindex [";
    for (int64_t source = 0; source < std::ssize(op.start); ++source) {
      out << (source > 0 ? ", " : "") << op.start[source];
      for (const auto& term : op.terms) {
        if (term.source == source) out << '+' << term.step << "*i" << term.axis;
      }
    }
    out << ']';
  }
  void operator()(const op::Pad& op) const {
    out << "pad " << Listed{op.before} << ' ' << Listed{op.after};
  }
  void operator()(const op::Concat& op) const { out << "concat axis=" << op.axis; }
  void operator()(const op::Gather& op) const { out << "gather " << Listed{op.axes}; }
  void operator()(const op::Scatter& op) const {
    out << "scatter " << (op.combine ? info(*op.combine).name : "set") << ' ' << Listed{op.axes};
  }
  void operator()(const op::Reduce& op) const {
    out << "reduce " << info(op.combine).name << ' ' << Listed{op.axes};
  }
  void operator()(const op::Scan& op) const {
    out << "scan " << info(op.combine).name << " axis=" << op.axis
        << (op.positions ? " positions" : "");
    if (op.dtype) out << " to " << *op.dtype;
  }
  void operator()(const op::ArgSort& op) const {
    out << "argsort axis=" << op.axis << (op.descending ? " descending" : "");
  }
  void operator()(const op::BagSum& op) const {
    out << "bag_sum" << (op.narrow ? " narrow" : "") << (op.rounds ? " rounds" : "")
        << (op.clips ? " clips" : "");
    if (op.dtype != DType::F32) out << " to " << op.dtype;
  }
  void operator()(const op::MatMul&) const { out << "matmul"; }
  void operator()(const op::Conv& op) const {
    out << "conv stride=" << Listed{op.stride} << " dilation=" << Listed{op.dilation}
        << " pad=" << Listed{op.pad_before} << Listed{op.pad_after};
    if (!op.tile.empty()) out << " winograd=" << Listed{op.tile};
  }
  void operator()(const op::WeightGradient& op) const {
    out << "weight_gradient groups=" << op.groups << " window=" << Listed{op.window} << " of ";
    (*this)(op.conv);
  }
  void operator()(const op::Attention& op) const {
    out << "attention scale=" << to_string(Literal::of(op.scale, DType::F64), DType::F64)
        << (op.causal ? " causal" : "");
  }
  void operator()(const op::Recurrence& op) const {
    constexpr std::array kCells{"tanh", "relu", "gru", "lstm"};
    out << "recurrence " << kCells[static_cast<size_t>(op.cell)];
  }
  void operator()(const op::Layout& op) const { out << "layout " << Listed{op.order}; }
};

}  // namespace

std::string to_string(Literal value, DType dtype) {
  if (!is_float(dtype)) return std::to_string(value.bits);
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value.as_double()).ptr};
}

std::string to_string(const Op& op) {
  std::ostringstream out;
  std::visit(OpPrinter{out}, op);
  return out.str();
}

std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    out << '%' << id << ": " << graph[id].type << " = " << to_string(graph[id].op);
    for (NodeId operand : graph[id].operands) out << " %" << operand;
    out << '\n';
  }
  for (NodeId check : graph.checks) out << "check %" << check << '\n';
  for (const Output& output : graph.outputs) {
    out << "output %" << output.node << " strides=" << Listed{output.strides} << '\n';
  }
  return out;
}

bool should_dump(std::string_view stage) {
  const char* stages = std::getenv("TORCH_GLOW_DUMP");
  if (stages == nullptr) return false;
  std::string list = text(',', stages, ',');
  std::erase(list, ' ');
  return list.find(text(',', stage, ',')) != std::string::npos ||
         list.find(",all,") != std::string::npos;
}

void dump(std::string_view stage, std::string_view contents) {
  std::cerr << text("== ", stage, " ==\n", contents, '\n');
}

}  // namespace glow
