// Eager's tensors on top of the pure IR. Each is a chain of views of a storage, and a write
// replaces the storage's value, so that every alias sees it.
#pragma once

#include <deque>
#include <span>

#include "torch_glow/aten/strides.h"
#include "torch_glow/ir/builder.h"

namespace glow::aten {

class TensorTable;
struct Quantization;

// A tensor as rules see it. References to its metadata last as long as the table.
struct Ref {
  TensorTable* table = nullptr;
  Tensor handle;

  DType dtype() const;
  const Geometry& geometry() const;
  const Shape& shape() const { return geometry().shape; }
  const Strides& strides() const { return geometry().strides; }
  int64_t rank() const { return std::ssize(shape()); }
  int64_t extent(int64_t axis) const;
  bool empty() const { return numel(shape()) == 0; }
  // Whether it stands for a Python number.
  bool wrapped() const;
  // A quantized tensor's elements are its codes. All views of a storage have the same parameters.
  const std::optional<Quantization>& quantization() const;
  void set_quantization(const Quantization& parameters) const;

  // The elements as they are now.
  Value value() const;
  // Converted to `dtype`.
  Value to(DType dtype) const;
  // Converted to `dtype` and then widened to its compute type.
  Value computed(DType dtype) const;
  Value computed() const { return computed(dtype()); }

  // A view whose strides and offset follow from the Reindex.
  Ref view(const op::Reindex& reindex) const;
  Ref view(const op::Reindex& reindex, Strides strides) const;
  // The same elements in row-major order.
  Ref view(Shape shape, Strides strides) const;
  // Replaces the elements with a value of the same type.
  void write(Value value) const;
  bool shares_storage(Ref other) const;
  // Whether its offset is eager's storage offset. That of an input is not known.
  bool knows_offset() const;
  void forget_offset() const;

  bool operator==(const Ref&) const = default;
};

// The scale is F64 and the zero point I64, as PyTorch keeps them. They are 0-dim, or else vectors
// along `axis`, and nothing writes to them.
struct Quantization {
  Ref scale, zero_point;
  std::optional<int64_t> axis;
};

class TensorTable {
 public:
  Builder& builder() { return builder_; }

  Ref input(int64_t index, TensorType type, Strides strides, Binding binding);
  // A read-only 0-dim tensor.
  Ref known(Scalar value, DType dtype, bool wrapped);
  // A tensor with a storage of its own.
  Ref fresh(Value value, Strides strides);

  Lowered finish(std::span<const Tensor> results);

 private:
  friend struct Ref;

  struct Storage {
    Tensor base;
    Value value;
    int64_t version = 0;
    std::optional<int64_t> input;
    bool read_only = false, knows_offset = true;
    std::optional<Quantization> quantization;
  };

  struct Entry {
    size_t storage = 0;
    Geometry geometry;
    bool wrapped = false;
    // For a view: the tensor that it was taken from, and a Reshape or a Reindex.
    std::optional<Tensor> parent;
    Op step;
    // The elements as of one version of the storage.
    Value value;
    int64_t version = 0;
  };

  Entry& entry(Tensor tensor);
  Storage& storage(Tensor tensor) { return storages_[entry(tensor).storage]; }
  Ref add_view(Tensor parent, Op step, Geometry geometry);
  Value read(Tensor tensor);
  void write(Tensor tensor, Value value);
  std::optional<Value> splice(Tensor tensor, Value value);
  Value replay(Tensor tensor, Value base);

  Builder builder_;
  std::deque<Storage> storages_;
  std::deque<Entry> entries_;
};

}  // namespace glow::aten
