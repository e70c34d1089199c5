// A group of an FX graph: a straight list of ATen calls, with no TorchScript in it.
#pragma once

#include "fusion/body.h"
#include "fusion/fx/overrides.h"

namespace glow::fusion::fx {

// The group's values are numbered: the frozen tensors, the varying sources, and then one for each
// node. An aten::Tensor among a node's arguments stands for the value with that number.
struct Node {
  // Without an operator, the node takes an item of another's results: its arguments are that node
  // and the item's place.
  std::string op, overload;
  std::vector<aten::Argument> arguments;
  std::vector<std::string> names;
  std::string kind, source, module;  // The operator that the user called, and where.
};

struct Part {
  Sources sources;
  std::vector<Node> nodes;
  std::vector<int32_t> outputs;
  Overrides overrides;
};

// A body but for its fallbacks, which only the FX graph's owner can run.
class PartBody : public Body {
 public:
  explicit PartBody(Part part);

  SharedSettings settings() const override;
  std::variant<Translation, Refusal> translate(const Operands& operands, const Settings& settings,
                                               Tape* tape) const override;
  std::vector<Operator> operators() const override;

 private:
  bool is_untracked(size_t value, bool shares_input) const;

  std::vector<Node> nodes_;
  std::vector<int32_t> outputs_;
  Overrides overrides_;
  std::vector<Symbol> kinds_;  // Of the nodes that have an operator.
};

}  // namespace glow::fusion::fx
