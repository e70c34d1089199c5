// A report with each thing that repeats shown once. Its tables and its picture are made from this.
#pragma once

#include "torch_glow/report/report.h"
#include "torch_glow/report/table.h"

namespace glow {

struct Outline {
  // The kernels from `first` on are `repeats` turns through `length` that are alike.
  struct Stretch {
    size_t first = 0, length = 1, repeats = 1;
  };
  // Groups that are alike.
  struct Section {
    std::string title, totals;
    // The first group's. The module of one in a first turn stands for all its likes'.
    std::vector<ReportedKernel> kernels;
    std::vector<Stretch> stretches;
  };
  struct Leftovers {
    Leftover example;
    int64_t count = 0;
  };

  explicit Outline(const Report& report);

  std::string summary;
  std::vector<Section> sections;
  std::vector<size_t> order;  // The section of each group.
  std::vector<Leftovers> leftovers;
};

std::vector<Table> tables_of(const Report& report);

}  // namespace glow
