// What the text of a report or a profile shows, for a terminal and for a notebook alike.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace glow {

// Every string is `printable`.
struct Table {
  struct Column {
    std::string heading;
    bool is_number = false;
  };
  // Rows that stand for so many turns through them.
  struct Block {
    int64_t repeats = 1;
    std::vector<std::vector<std::string>> rows;
  };

  std::string title;
  std::vector<Column> columns;
  std::vector<Block> blocks;
};

// With no newline at its end.
std::string to_text(const std::vector<Table>& tables);
std::string to_json(const std::vector<Table>& tables);

}  // namespace glow
