#include "backends/cuda/codegen/body_writer.h"
#include "backends/cuda/codegen/kernels.h"

namespace glow::cuda {

namespace {

BodyWriter open_reader(Source& source, const Target& target, std::string_view name,
                       const Reader& reader, int64_t width, std::string_view more) {
  const auto parameter = [&](size_t i) { return BodyWriter::name(reader.outer[i].variable); };
  source.line("const auto ", name, " = [&](I ", parameter(0), ", I ", parameter(1), ", I ",
              parameter(2), more, ") {");
  return {source, reader, target.slots, {reader.outer[2].variable, width}};
}

}  // namespace

void write_reader(Source& source, const Target& target, std::string_view name, const Reader& reader,
                  int64_t width) {
  const InstrId element = reader.size() - 1;
  BodyWriter writer = open_reader(source, target, name, reader, width, "");
  writer.compute(writer.missing({&element, 1}));
  source.line("Pack<", type_name(reader[element].dtype), ", ", width, "> out;");
  source.line(writer.each_lane(), " out.at[l] = ", writer.value(element), ';');
  source.line("return out;\n};");
}

void write_locator(Source& source, const Target& target, std::string_view name,
                   const Reader& reader, int64_t width) {
  const Instr& load = reader.instrs.back();
  ensure(load.kind == Instr::Kind::Load, "an operand of a product is not in memory");
  const InstrId guard = load.operands[0];
  BodyWriter writer = open_reader(source, target, name, reader, width, ", auto visit");
  std::vector<InstrId> uses;
  Instr::for_each_use(load, [&](InstrId use) { uses.push_back(use); });
  writer.compute(writer.missing(uses));
  const bool in_vectors = writer.is_vector(load.slot, load.index, load.dtype, guard);
  source.line(in_vectors ? "const int l = 0;" : writer.each_lane(), " visit(",
              writer.address(load, in_vectors), ", ",
              guard == kNoInstr ? "true" : writer.value(guard), ", l);\n};");
  source.line("constexpr bool ", name, "_in_vectors = ", in_vectors, ';');
}

void write_epilogue(Source& source, const Target& target, const Body& epilogue, int64_t width) {
  BodyWriter writer(source, epilogue, target.slots, {epilogue.outer[1].variable, width});
  source.line("const auto finish = [&](I ", BodyWriter::name(epilogue.outer[0].variable), ", I ",
              BodyWriter::name(epilogue.outer[1].variable), ") {");
  std::vector<bool> follows_sum(epilogue.size());
  std::vector<InstrId> loads;
  for (InstrId id = 0; id < epilogue.size(); ++id) {
    const Instr& instr = epilogue[id];
    Instr::for_each_use(
        instr, [&](InstrId use) { follows_sum[id] = follows_sum[id] || follows_sum[use]; });
    if (instr.kind == Instr::Kind::Load && !follows_sum[id]) loads.push_back(id);
    if (instr.kind != Instr::Kind::Sum) continue;
    follows_sum[id] = true;
    writer.define(id, width > 1 ? "sums.at[l]" : "sums.at[0]");
  }
  writer.compute(writer.missing(loads));
  source.line("return [=](const auto& sums) {");
  writer.compute_and_store();
  source.line("};\n};");
}

}  // namespace glow::cuda
