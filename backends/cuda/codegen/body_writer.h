#pragma once

#include <optional>
#include <span>

#include "backends/cuda/codegen/source.h"
#include "torch_glow/kernels/schedule.h"

namespace glow::cuda {

// Neighbouring points of one loop, which a thread takes together. The first is a multiple of
// `width`.
struct Lanes {
  InstrId variable = kNoInstr;
  int64_t width = 1;
};

// The widest lanes that divide a loop, and that make at least one access a vector of up to 16
// bytes.
Lanes lanes_for(const Body& body, std::span<const Place> slots, const Loop& loop);

// Writes a body's instructions as statements. The caller declares each loop's variable under its
// `name`, as the first lane's value. A value that differs between lanes is an array, indexed by
// `l`. A load whose guard is false gives 0.
class BodyWriter {
 public:
  BodyWriter(Source& source, const Body& body, std::span<const Place> slots, Lanes lanes);

  static std::string name(InstrId id) { return text('v', id); }
  // The value in lane `l`.
  std::string value(InstrId id) const;
  bool is_lanewise(InstrId id) const { return lanewise_[id]; }
  // Whether a load or a store takes all its lanes in one access.
  bool is_vector(int32_t slot, const Index& index, DType dtype, InstrId guard = kNoInstr) const;

  // Where a load reads in lane `l`, or with `in_vectors` in the first lane.
  std::string address(const Instr& load, bool in_vectors);

  // Takes a value as given from here on, and not as one to compute.
  void define(InstrId id, std::string expression) { expressions_[id] = std::move(expression); }
  void forget(InstrId id) { expressions_[id].clear(); }
  bool is_defined(InstrId id) const { return !expressions_[id].empty(); }
  // Those that `wanted` and `stores` need and that are not defined, in order.
  std::vector<InstrId> missing(std::span<const InstrId> wanted,
                               std::span<const Store* const> stores = {}) const;

  void compute(std::span<const InstrId> ids);
  // With `combine`, the value is folded into memory atomically.
  void store(const Store& store, std::optional<ScalarOp> combine = std::nullopt);
  // All the body's stores, and what they need.
  void compute_and_store(std::optional<ScalarOp> combine = std::nullopt);

  // The head of a loop over `l`.
  std::string each_lane() const;

 private:
  bool stays_within_lanes(const Instr& instr) const;
  std::string spell(const Index& index, bool first_lane);
  std::string expression(InstrId id);

  Source& source_;
  const Body& body_;
  std::span<const Place> slots_;
  Lanes lanes_;
  std::vector<bool> lanewise_;
  std::vector<std::string> expressions_;
};

}  // namespace glow::cuda
