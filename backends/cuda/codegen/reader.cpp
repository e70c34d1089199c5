#include "backends/cuda/codegen/body_writer.h"
#include "backends/cuda/codegen/kernels.h"

namespace glow::cuda {

void write_reader(Source& source, const Target& target, std::string_view name, const Reader& reader,
                  int64_t width) {
  const InstrId element = reader.size() - 1;
  const auto parameter = [&](size_t i) { return BodyWriter::name(reader.outer[i].variable); };
  BodyWriter writer(source, reader, target.slots, {reader.outer[2].variable, width});
  source.line("const auto ", name, " = [&](I ", parameter(0), ", I ", parameter(1), ", I ",
              parameter(2), ") {");
  writer.compute(writer.missing({&element, 1}));
  source.line("Pack<", type_name(reader[element].dtype), ", ", width, "> out;");
  source.line(writer.each_lane(), " out.at[l] = ", writer.value(element), ';');
  source.line("return out;\n};");
}

void write_epilogue(Source& source, const Target& target, const Body& epilogue, int64_t width) {
  BodyWriter writer(source, epilogue, target.slots, {epilogue.outer[1].variable, width});
  source.line("const auto finish = [&](I ", BodyWriter::name(epilogue.outer[0].variable), ", I ",
              BodyWriter::name(epilogue.outer[1].variable), ", const auto& sums) {");
  for (InstrId id = 0; id < epilogue.size(); ++id) {
    if (epilogue[id].kind == Instr::Kind::Sum)
      writer.define(id, width > 1 ? "sums.at[l]" : "sums.at[0]");
  }
  writer.compute_and_store();
  source.line("};");
}

}  // namespace glow::cuda
