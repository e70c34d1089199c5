// Each thread finds the rank of one element, and writes its position there. Ties go by position, so
// no two elements compare equal.
#include "backends/cuda/codegen/kernels.h"

namespace glow::cuda {
namespace {

constexpr int64_t kThreads = 256;

Source start(const Lines& lines, bool descending, const Target& target) {
  Source source;
  source.threads = kThreads;
  source.blocks = ceil_div(lines.count * lines.length, kThreads);
  source.reach(4 * lines.length + kSortedRun);
  write_reader(source, target, "element", lines.elements, 1);
  source.line("const I length = ", source.size(lines.length), ';');
  source.line("const U point = (U)block * ", kThreads, " + threadIdx.x;");
  source.line("if (point >= (U)", source.size(lines.count * lines.length), R"() return;
const I line = point / length, own = point % length;
const auto below = [](auto a, auto b) { return a < b || (b != b && a == a); };
const auto precedes = [&](I i, I j) {
  const auto a = element(line, 0, i).at[0], b = element(line, 0, j).at[0];
  const bool less = below(a, b), more = below(b, a);
  return less || more ? )",
              descending ? "more" : "less", " : i < j;\n};");
  return source;
}

}  // namespace

Source sort_runs_kernel(const Lines& lines, bool descending, int32_t to, const Target& target) {
  Source source = start(lines, descending, target);
  source.line("constexpr int RUN = ", kSortedRun, R"(;
const I first = own / RUN * RUN, end = least<I>(first + RUN, length);
I rank = first;
for (I other = first; other < end; ++other) rank += precedes(other, own);)");
  source.line(source.pointer(to, {DType::I64, true}), "[line * length + rank] = own;");
  return source;
}

Source merge_runs_kernel(const Lines& lines, bool descending, int64_t run, int32_t from, int32_t to,
                         const Target& target) {
  Source source = start(lines, descending, target);
  source.line("const I run = ", source.argument(run), ';');
  source.line("const i64* order = ", source.pointer(from, {DType::I64}), R"( + line * length;
const I position = order[own], number = own / run, other = least<I>((number ^ 1) * run, length);
I low = other, high = least<I>(other + run, length);
while (low < high) {
  const I middle = low + (high - low) / 2;
  if (precedes(order[middle], position)) low = middle + 1; else high = middle;
})");
  source.line(source.pointer(to, {DType::I64, true}),
              "[line * length + own - number % 2 * run + (low - other)] = position;");
  return source;
}

}  // namespace glow::cuda
