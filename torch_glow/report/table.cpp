#include "torch_glow/report/table.h"

#include <algorithm>

#include "torch_glow/ir/error.h"

namespace glow {
namespace {

using Row = std::vector<std::string>;

size_t width_of(const std::string& cell) {
  return std::ranges::count_if(cell, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// The headings and the rows, each after a cell that brackets what repeats.
std::vector<Row> grid_of(const Table& table) {
  std::vector<Row> grid(1, Row(1));
  for (const Table::Column& column : table.columns) grid[0].push_back(column.heading);
  for (const Table::Block& block : table.blocks) {
    for (size_t i = 0; i < block.rows.size(); ++i) {
      const char* bracket = block.rows.size() == 1       ? "  "
                            : i == 0                     ? " /"
                            : i + 1 == block.rows.size() ? " \\"
                                                         : " |";
      Row& row = grid.emplace_back(1);
      if (block.repeats > 1) row[0] = (i == 0 ? text(block.repeats, " x") : "") + bracket;
      row.insert(row.end(), block.rows[i].begin(), block.rows[i].end());
    }
  }
  return grid;
}

std::string lines_of(const Table& table) {
  const std::vector<Row> grid = grid_of(table);
  std::vector<size_t> widths(grid[0].size());
  for (const Row& row : grid) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  std::string lines;
  for (const Row& row : grid) {
    lines += "\n ";
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string gap(widths[i] - width_of(row[i]), ' ');
      lines += i == 0 || table.columns[i - 1].is_number ? gap + row[i] : row[i] + gap;
      lines += i == 0 ? " " : "  ";
    }
    lines.erase(lines.find_last_not_of(' ') + 1);
  }
  return lines;
}

}  // namespace

std::string to_text(const std::vector<Table>& tables) {
  std::string all;
  for (const Table& table : tables)
    all +=
        (all.empty() ? "" : "\n\n") + table.title + (table.blocks.empty() ? "" : lines_of(table));
  return all;
}

}  // namespace glow
