// Nothing but this one function may be compiled here: an inline function shared with other files
// could be linked from this one, with instructions that the processor lacks.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstdint>

namespace glow::cpu {

uint64_t hash_avx2(const void* bytes, size_t size) { return XXH3_64bits(bytes, size); }

}  // namespace glow::cpu
