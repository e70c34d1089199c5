#include "backends/cuda/codegen/prelude.h"

namespace glow::cuda {
namespace {

// Half types are held as their bits.
constexpr const char* kPrelude = R"cuda(
typedef unsigned char u8;
typedef signed char i8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
#define D __device__ __forceinline__
#define UNROLL _Pragma("unroll")

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

template <class To, class From> D To bitcast(From x) {
  static_assert(sizeof(To) == sizeof(From), "");
  union { From from; To to; } both;
  both.from = x;
  return both.to;
}

D float from_f16(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
D u16 to_f16(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
D float from_bf16(u16 x) { return __uint_as_float((u32)x << 16); }
D u16 to_bf16(float x) { u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
template <class T> D i32 to_i32(T x) { return x > -(T)0x1p31 && x < (T)0x1p31 ? (i32)x : -0x7fffffff - 1; }
template <class T> D i64 to_i64(T x) { return x > -(T)0x1p63 && x < (T)0x1p63 ? (i64)x : -0x7fffffffffffffffLL - 1; }

template <class T> D T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> D T greatest(T a, T b) { return a > b || a != a ? a : b; }
D float least(float a, float b) { float y; asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
D float greatest(float a, float b) { float y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }

// Dividing a zero takes the slow path. No quotient of its stand-in overflows unless `b` is zero.
D float divide(float a, float b) { const float q = (a == 0 ? 0x1p-30f : a) / b; return a == 0 ? a * q : q; }

// The value of the lane whose number differs from this one's by `mask`.
template <class T> D T exchange(T x, int mask) {
  if constexpr (sizeof(T) < 4) return (T)__shfl_xor_sync(~0u, (int)x, mask);
  else return __shfl_xor_sync(~0u, x, mask);
}

template <class Bits, class T, class Change> D void update(T* place, Change change) {
  Bits seen = *(volatile Bits*)place, expected;
  do {
    expected = seen;
    seen = atomicCAS((Bits*)place, expected, bitcast<Bits>(change(bitcast<T>(expected))));
  } while (seen != expected);
}

// Every block comes here, so a kernel that has ended has also seen the end of those before it.
D void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
)cuda";

// What the kernels that multiply share.
constexpr const char* kProducts = R"cuda(
extern __shared__ __align__(16) u8 dynamic_shared[];
template <int N> struct Int { static constexpr int value = N; };

D u32 in_shared(const void* place) { return (u32)__cvta_generic_to_shared(place); }
D void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING> D void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
D void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" :: "l"(from)); }

// Copies the 16 bytes that `read` locates, with zeros for those that are not there.
template <bool WHOLE, bool REREAD, class T, class Read> D void copy_vector(T* to, Read read) {
  if constexpr (WHOLE || sizeof(T) >= 4) {
    read([&](const T* from, bool is_there, int l) {
      constexpr int BYTES = WHOLE ? 16 : sizeof(T);
      const int bytes = is_there ? BYTES : 0;
      if constexpr (WHOLE && !REREAD) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(in_shared(to)), "l"(from), "r"(bytes));
      else asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" :: "r"(in_shared(to + l)), "l"(from), "n"(BYTES), "r"(bytes));
    });
  } else {
    Pack<T, 8> all;
    read([&](const T* from, bool is_there, int l) { all.at[l] = is_there ? *from : 0; });
    *(Pack<T, 8>*)to = all;
  }
}

template <bool TRANSPOSED> D void load_matrices(u32* to, const void* row) {
#define LOAD(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(in_shared(row)))
  if constexpr (TRANSPOSED) LOAD(".trans");
  else LOAD("");
}

#define MULTIPLY(name, shape, type) D void name(float* c, const u32* a, const u32* b) { \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 " \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); }
MULTIPLY(multiply_f16, "m16n8k16", "f16")
MULTIPLY(multiply_bf16, "m16n8k16", "bf16")
MULTIPLY(multiply_tf32, "m16n8k8", "tf32")

// Tensor cores drop a float's last 13 bits, so adding about half of them rounds. Done this way it is
// one instruction, keeps NaNs, and lets no finite float overflow.
D u32 rounded(u32 x) { return __float_as_uint(__fmaf_rz(__uint_as_float(x), 0x1.63p-12f, __uint_as_float(x))); }
D u32 left_over(u32 x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(rounded(x) & ~0x1fffu)); }
template <int N, class Change> D Pack<u32, N> changed(const u32* words, Change change) {
  Pack<u32, N> out;
  UNROLL for (int i = 0; i < N; ++i) out.at[i] = change(words[i]);
  return out;
}
D void multiply_rounded(float* c, const u32* a, const u32* b) {
  multiply_tf32(c, changed<4>(a, rounded).at, changed<2>(b, rounded).at);
}

// An operand that is not split has to be exact in TF32. Tensor cores round their sums towards zero,
// so the large terms are added up outside them.
template <bool SPLIT_B> D void multiply_split(float* large, float* small, const u32* a, const u32* b) {
  const auto high_a = changed<4>(a, rounded);
  const auto high_b = changed<2>(b, [](u32 x) { return SPLIT_B ? rounded(x) : x; });
  multiply_tf32(small, changed<4>(a, left_over).at, high_b.at);
  if (SPLIT_B) multiply_tf32(small, high_a.at, changed<2>(b, left_over).at);
  float terms[4] = {};
  multiply_tf32(terms, high_a.at, high_b.at);
  UNROLL for (int i = 0; i < 4; ++i) large[i] += terms[i];
}
// What is left over of an infinity is NaN.
D float joined(float large, float small) { return isinf(large) ? large : large + small; }

template <bool ORDERS_MEMORY> D void meet_cluster() {
  if constexpr (ORDERS_MEMORY) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  else asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}
template <class T> D const T* in_block(const T* place, u32 rank) {
  u64 other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(place), "r"(rank));
  return (const T*)other;
}
)cuda";

}  // namespace

std::string_view tensor_product(DType dtype) {
  return dtype == DType::F32   ? "multiply_rounded"
         : dtype == DType::F16 ? "multiply_f16"
                               : "multiply_bf16";
}

std::string with_prelude(const std::string& definition) {
  return std::string(kPrelude) + kProducts + definition;
}

}  // namespace glow::cuda
