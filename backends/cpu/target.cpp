#include "backends/cpu/target.h"

#include <llvm/ADT/StringMap.h>
#include <llvm/TargetParser/Host.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <set>

namespace glow::cpu {
namespace {

// Those that the processor has and the kernel supports.
llvm::StringMap<bool> host_features() {
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
#ifdef __aarch64__
  // LLVM never lists the first two. Before version 22 it takes SVE for granted by the processor's
  // name, although a virtual machine may have turned it off.
  features["dotprod"] = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#ifdef HWCAP2_I8MM
  features["i8mm"] = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#endif
  features["sve"] = (getauxval(AT_HWCAP) & HWCAP_SVE) != 0;
#endif
  return features;
}

}  // namespace

Target host_target_without(const std::vector<std::string_view>& prefixes) {
  Target target{llvm::sys::getHostCPUName().str()};
  llvm::StringMap<bool> features = host_features();
  std::set<std::string> sorted;
  for (auto& feature : features) {
    for (std::string_view prefix : prefixes) feature.second &= !feature.first().starts_with(prefix);
    sorted.insert((feature.second ? "+" : "-") + feature.first().str());
  }
  for (const std::string& feature : sorted)
    target.features += (target.features.empty() ? "" : ",") + feature;

  if (features.lookup("avx")) target.vector_bytes = 32;
  if (features.lookup("avx512bw")) target.vector_bytes = 64;
  if (features.lookup("avx512bw") || features.lookup("neon")) target.vector_registers = 32;
  if (const int64_t l1 = sysconf(_SC_LEVEL1_DCACHE_SIZE); l1 > 0) target.l1_bytes = l1;
  if (const int64_t l2 = sysconf(_SC_LEVEL2_CACHE_SIZE); l2 > 0) target.l2_bytes = l2;
  target.spare_adders = target.cpu.starts_with("znver") && target.cpu >= "znver3";
  const bool wide = target.vector_bytes == 64;
  if (features.lookup(target.vector_bytes == 16 ? "ssse3" : "avx2"))
    target.integer_dot = IntegerDot::Pairs;
  if (features.lookup(wide ? "avx512vnni" : "avxvnni")) target.integer_dot = IntegerDot::Vnni;
  if (features.lookup("dotprod")) target.integer_dot = IntegerDot::ArmSigned;
  if (features.lookup("i8mm")) target.integer_dot = IntegerDot::ArmMixed;
  target.bf16_dot = wide && features.lookup("avx512bf16");
  target.bf16_tiles = features.lookup("amx-bf16");
  return target;
}

const Target& host_target() {
  // Never destroyed: a daemon thread may still run while the process exits.
  static const Target& target = *new Target(host_target_without({}));
  return target;
}

}  // namespace glow::cpu
