#include "torch_glow/runtime/build_id.h"

#include <link.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "torch_glow/ir/types.h"

namespace glow {
namespace {

std::string_view id_among_notes(const char* note, const char* end, int64_t alignment) {
  constexpr std::string_view kOwner{ELF_NOTE_GNU, sizeof(ELF_NOTE_GNU)};
  constexpr int64_t kHeaderBytes = sizeof(ElfW(Nhdr));
  while (end - note >= kHeaderBytes) {
    const auto& header = *reinterpret_cast<const ElfW(Nhdr)*>(note);
    const std::string_view owner(note + kHeaderBytes, header.n_namesz);
    const char* content = note + round_up(kHeaderBytes + header.n_namesz, alignment);
    if (header.n_type == NT_GNU_BUILD_ID && owner == kOwner) return {content, header.n_descsz};
    note = content + round_up(header.n_descsz, alignment);
  }
  return {};
}

int read_if_ours(dl_phdr_info* object, size_t /*size*/, void* result) {
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const uintptr_t here = reinterpret_cast<uintptr_t>(&read_if_ours) - object->dlpi_addr;
  const auto holds_this_code = [&](const auto& segment) {
    return segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_this_code)) return 0;
  auto& id = *static_cast<std::string_view*>(result);
  for (const auto& segment : segments) {
    if (segment.p_type != PT_NOTE || !id.empty()) continue;
    const auto* notes = std::bit_cast<const char*>(object->dlpi_addr + segment.p_vaddr);
    id = id_among_notes(notes, notes + segment.p_memsz, segment.p_align == 8 ? 8 : 4);
  }
  return 1;
}

}  // namespace

std::string_view build_id() {
  static const std::string_view id = [] {
    std::string_view found;
    dl_iterate_phdr(read_if_ours, &found);
    return found;
  }();
  return id;
}

}  // namespace glow
