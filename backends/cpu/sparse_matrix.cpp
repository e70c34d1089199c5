#include "backends/cpu/sparse_matrix.h"

#include <array>
#include <numeric>

namespace glow::cpu {
namespace {

// Of a tile's rows, which stay in the first-level cache. With half of it or all, products are 2%
// slower on Zen 3. The limit keeps offsets within 16 bits.
int64_t block_bytes(const Target& target) {
  return std::min<int64_t>(target.l1_bytes * 3 / 4, 96 << 10);
}

// The weights of one block of one band, column by column.
class Part {
 public:
  Part(const Target& target, const SparseShape& shape)
      : shape_(shape),
        panel_(target.panel(DType::F32)),
        vector_bytes_(target.vector_bytes),
        room_(shape.block(0).size() + 1),
        weights_(SparseShape::kBand * room_) {}

  // Returns how many are not zero.
  int64_t collect(const float* panels, Range depth, Range columns) {
    counts_.fill(0);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      const float* from =
          panels + (column / panel_ * shape_.depth + depth.begin) * panel_ + column % panel_;
      Weight* into = &weights_[(column - columns.begin) * room_];
      int64_t count = 0;
      for (int64_t k = 0; k < depth.size(); ++k) {
        into[count] = {from[k * panel_], static_cast<uint16_t>((k + 1) * vector_bytes_)};
        count += from[k * panel_] != 0 ? 1 : 0;
      }
      counts_[column - columns.begin] = count;
    }
    return std::reduce(counts_.begin(), counts_.end());
  }

  void append_pairs(int64_t columns, std::vector<std::byte>& bytes) const {
    std::array<int64_t, SparseShape::kBand> all{};
    const std::span order(all.data(), round_up(columns, 2));
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t column) { return counts_[column]; });
    for (size_t i = 0; i < order.size(); i += 2) append_pair({order[i], order[i + 1]}, bytes);
  }

 private:
  struct Weight {
    float value = 0;
    uint16_t offset = 0;
  };

  // The second column is the longer.
  void append_pair(std::array<int64_t, 2> columns, std::vector<std::byte>& bytes) const {
    const int64_t entries = std::max<int64_t>(1, ceil_div(counts_[columns[1]], 2));
    const SparsePair pair{{static_cast<uint16_t>(columns[0] * vector_bytes_),
                           static_cast<uint16_t>(columns[1] * vector_bytes_)},
                          static_cast<uint32_t>(entries)};
    const size_t start = bytes.size();
    bytes.resize(start + sizeof(SparsePair) + entries * sizeof(SparseEntry));
    auto* entry = reinterpret_cast<SparseEntry*>(new (&bytes[start]) SparsePair(pair) + 1);
    for (int64_t side : {0, 1}) {
      const Weight* weights = &weights_[columns[side] * room_];
      for (int64_t i = 0; i < counts_[columns[side]]; ++i) {
        entry[i / 2].values[i % 2 * 2 + side] = weights[i].value;
        entry[i / 2].offsets[i % 2 * 2 + side] = weights[i].offset;
      }
    }
  }

  SparseShape shape_;
  int64_t panel_, vector_bytes_, room_;
  std::vector<Weight> weights_;
  std::array<int64_t, SparseShape::kBand> counts_{};
};

}  // namespace

SparseShape::SparseShape(const Target& target, int64_t depth, int64_t columns)
    : depth(depth),
      columns(columns),
      blocks(ceil_div(depth, block_bytes(target) / kSparseVectors / target.vector_bytes)),
      bands(ceil_div(columns, kBand)) {}

std::vector<std::byte> pack_sparse(const Target& target, const float* panels,
                                   SparseMatrix& matrix) {
  const SparseShape& shape = matrix.shape;
  Part part(target, shape);
  std::vector<std::byte> bytes;
  // Enough for all but the densest matrices that are packed. What is not written takes no memory.
  bytes.reserve(4 * shape.depth * shape.columns);
  for (int64_t block = 0; block < shape.blocks; ++block) {
    for (int64_t band = 0; band < shape.bands; ++band) {
      matrix.starts.push_back(std::ssize(bytes));
      matrix.nonzeros += part.collect(panels, shape.block(block), shape.band(band));
      part.append_pairs(shape.band(band).size(), bytes);
    }
  }
  return bytes;
}

}  // namespace glow::cpu
