// A team of threads runs through a segment of a line, and carries its total from trip to trip.
#include "backends/cuda/codegen/kernels.h"
#include "backends/cuda/codegen/primitives.h"

namespace glow::cuda {
namespace {

constexpr int64_t kThreads = 128;

}  // namespace

DType scan_accumulator(DType dtype) { return is_float(dtype) ? DType::F64 : dtype; }

Source scan_kernel(const Lines& lines, ScalarOp combine, int64_t segments, int32_t totals,
                   const Body* result, const Target& target) {
  const Instr& element = lines.elements.instrs.back();
  const DType sum = scan_accumulator(element.dtype);
  // Where neighbouring lines are neighbours in memory, a thread takes one by itself.
  const bool is_strided = std::abs(element.index.coefficient(lines.elements.outer[2].variable)) > 1;
  const int64_t team = (is_strided && lines.count >= kWarp) || lines.length < 8 ? 1 : kWarp;

  Source source;
  source.threads = kThreads;
  source.blocks = ceil_div(lines.count * segments * team, kThreads);
  source.reach(2 * lines.length + kWarp);
  write_reader(source, target, "element", lines.elements, 1);
  if (result != nullptr) write_epilogue(source, target, *result, 1);
  source.line("typedef ", type_name(sum), " Sum;\nconstexpr int TEAM = ", team, ';');
  source.line("const auto fold = [](Sum a, Sum b) { return ", combined(combine, sum, "a", "b"),
              "; };");
  source.line("const Sum neutral = ", source.constant(identity(combine, sum), sum), ';');
  source.line("const I lines = ", source.size(lines.count), ';');
  source.line("const I length = ", source.size(lines.length), ';');
  source.line("const I span = ", source.size(ceil_div(lines.length, segments)), ';');
  source.line("const I place = ((U)block * ", kThreads, " + threadIdx.x) / TEAM;");
  source.line("if (place >= ", source.size(lines.count * segments), R"() return;
const int member = threadIdx.x % TEAM;
const I line = place % lines, segment = place / lines, end = least<I>(length, (segment + 1) * span);
Sum carried = neutral;
// Gives the fold of all that came before `x`, and of `x`.
const auto advance = [&](Sum x) {
  UNROLL for (int mask = 1; mask < TEAM; mask *= 2) {
    const Sum before = __shfl_up_sync(~0u, x, mask);
    if (member >= mask) x = fold(before, x);
  }
  x = fold(carried, x);
  carried = TEAM > 1 ? (Sum)__shfl_sync(~0u, x, TEAM - 1) : x;
  return x;
};)");
  const std::string partial = segments > 1 ? source.pointer(totals, {sum, result == nullptr}) : "";
  if (segments > 1 && result != nullptr) {
    source.line("for (I start = 0; start < segment; start += TEAM)\n  advance(start + member < ",
                "segment ? ", partial, "[(start + member) * lines + line] : neutral);");
  }
  source.line(R"(_Pragma("unroll 4") for (I start = segment * span; start < end; start += TEAM) {
  const I i = start + member;
  const Sum x = advance(i < end ? (Sum)element(line, 0, i).at[0] : neutral);)");
  if (result != nullptr) {
    const std::string_view type = type_name(element.dtype);
    source.line("  if (i < end) finish(line, i)(Pack<", type, ", 1>{{(", type, ")x}});\n}");
  } else {
    source.line("}\nif (member == 0) ", partial, "[place] = carried;");
  }
  return source;
}

}  // namespace glow::cuda
