// The strides that eager PyTorch gives its results. They are metadata: they decide what aliases
// what and how outputs are laid out, and never how a backend holds an intermediate.
#pragma once

#include <optional>
#include <vector>

#include "torch_glow/aten/lowering.h"

namespace glow::aten {

using Geometry = Result::View;

// In the order of c10::MemoryFormat.
enum class MemoryFormat : uint8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };

// Declines Preserve, and a channels-last format of another rank.
Strides strides_in(MemoryFormat format, const Shape& shape);
bool is_contiguous(const Geometry& x, MemoryFormat format = MemoryFormat::Contiguous);
// The format that the order of the strides resembles, gaps or not.
MemoryFormat suggested_format(const Geometry& x);

// Strides for `shape` in the suggested format of `x`. Eager sees one spatial axis as a row of two.
Strides image_strides(Geometry x, const Shape& shape);

// Without gaps or overlap, in some order of the axes.
bool is_dense(const Geometry& x);
// The strides of a copy in the Preserve format.
Strides preserved_strides(const Geometry& x);
Strides strides_for_copy(const Geometry& x, MemoryFormat format);
// The strides of an elementwise result of `shape`, in which earlier operands have the first say.
Strides elementwise_strides(const Shape& shape, const std::vector<Geometry>& operands);
// The strides that show the same memory in `shape`, if there are any.
std::optional<Strides> view_strides(const Geometry& x, const Shape& shape);

// These two err towards true.
bool may_overlap_itself(const Geometry& x);
bool may_overlap(const Geometry& a, const Geometry& b);

}  // namespace glow::aten
