#pragma once

#include "backends/cuda/codegen/body_writer.h"

namespace glow::cuda {

// Part of a loop's counter: the variable gains `step` for each of `count` values.
struct Digit {
  InstrId variable = kNoInstr;
  int64_t count = 1, step = 1;
};

// The loops from innermost to outermost, with one count for all the lanes of a thread.
std::vector<Digit> digits_of(const std::vector<Loop>& loops, Lanes lanes);
int64_t count_of(const std::vector<Digit>& digits);

// Declares the digits' variables from `position`, an unsigned expression below their count.
void declare_variables(Source& source, const std::vector<Digit>& digits, std::string position);

}  // namespace glow::cuda
