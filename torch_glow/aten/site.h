// One call, as its rule sees it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "torch_glow/aten/tensors.h"

namespace glow::aten {

// Arguments are read by their names in the schema, so that one rule serves all overloads. An
// argument that is None or that the overload lacks is absent; reading one of the wrong kind
// declines.
class Site {
 public:
  using Name = std::string_view;

  Site(const Call& call, TensorTable& table, const Environment& environment)
      : call_(call), table_(table), environment_(environment) {}

  // Without the namespace or the underscore of an in-place form.
  Name op() const;
  bool in_place() const { return !call_.op.ends_with(op()); }
  Name overload() const { return call_.overload; }
  // The N of a name such as conv2d.
  int64_t spatial_rank() const;
  const Environment& environment() const { return environment_; }
  bool on_cpu() const { return environment_.device.type == "cpu"; }
  const Call& whole() const { return call_; }
  // Another call among the same tensors, which must outlive the result.
  Site at(const Call& call) const { return {call, table_, environment_}; }
  Ref ref(const Argument& tensor) const { return {&table_, std::get<Tensor>(tensor.held)}; }
  Builder& builder() const { return table_.builder(); }

  bool has(Name name) const { return find(name) != nullptr; }
  bool is_tensor(Name name) const;
  // A number counts as a wrapped 0-dim tensor.
  Ref tensor(Name name) const;
  // The argument at a position, for operators whose schemas disagree on its name.
  Ref tensor_at(size_t position) const { return tensor(call_.names.at(position)); }
  Ref self() const { return tensor_at(0); }
  std::optional<Ref> optional_tensor(Name name) const;
  std::vector<Ref> tensors(Name name) const;
  std::vector<std::optional<Ref>> optional_tensors(Name name) const;
  // Every tensor but the first argument, those in lists too.
  std::vector<Ref> other_tensors() const;

  // A packed object, or each in a list of them.
  Site record(Name name) const { return records(name).at(0); }
  std::vector<Site> records(Name name) const;

  // A tensor whose one element is known counts as a number.
  Scalar scalar(Name name, std::optional<Scalar> otherwise = std::nullopt) const;
  // A number or a 0-dim tensor to fill with. As in eager, `dtype` has to be able to hold it.
  Value filler(Name name, DType dtype) const;
  int64_t integer(Name name, std::optional<int64_t> otherwise = std::nullopt) const;
  double real(Name name, std::optional<double> otherwise = std::nullopt) const;
  bool flag(Name name, bool otherwise = false) const;
  std::string string(Name name, Name otherwise = "") const;
  // Empty if absent. A single number counts as a list of one.
  std::vector<int64_t> integers(Name name) const;
  std::vector<double> reals(Name name) const;
  // `count` integers, of which one may stand for all.
  Shape per_axis(Name name, int64_t count, std::optional<int64_t> otherwise = std::nullopt) const;

  DType dtype(DType otherwise) const;
  MemoryFormat memory_format(MemoryFormat otherwise) const;
  // Declines a device, layout or pinning other than that of the group's tensors.
  void expect_local() const;

  DType result_type(const std::vector<Ref>& operands) const;
  // The default dtype in place of an integer or Bool.
  DType to_float(DType dtype) const { return is_float(dtype) ? dtype : environment_.default_dtype; }

  // New tensors that hold `value` rounded to `dtype`.
  Ref fresh(Value value, DType dtype, Strides strides) const;
  Ref fresh(Value value, DType dtype, MemoryFormat format = MemoryFormat::Contiguous) const;
  // With the dtype of `model`, and its strides but for gaps.
  Ref fresh_like(Value value, Ref model) const;
  // With the operands' broadcast shape, and the strides that follow from theirs once they are
  // converted to `common`.
  Ref elementwise(Value value, DType dtype, const std::vector<Ref>& operands,
                  std::optional<DType> common = std::nullopt) const;
  // Stands for a result that only the backward pass needs. Any use of it declines.
  Ref withheld() const { return {&table_, {}}; }

 private:
  const Argument* find(Name name) const;
  const Argument& get(Name name) const;
  std::span<const Argument> list(Name name) const;
  Scalar number(const Argument& argument, Name name) const;

  const Call& call_;
  TensorTable& table_;
  const Environment& environment_;
};

// Counts a negative axis from the end. A 0-dim tensor has the axis 0, as in eager.
int64_t wrap_axis(int64_t axis, int64_t rank);
// Declines an axis that is named twice.
Axes wrap_axes(Axes axes, int64_t rank);

}  // namespace glow::aten
