#include "library/plain_pickle.h"

#include <cstdint>
#include <stdexcept>
#include <unordered_map>
#include <utility>

namespace torch_glow {
namespace {

using namespace std::string_view_literals;

// The opcodes that have an argument or that matter here, by their names in Python's pickletools.
enum Opcode : char {
  BININT = 'J',
  BININT1 = 'K',
  BININT2 = 'M',
  BINFLOAT = 'G',
  BINUNICODE = 'X',
  BINGET = 'h',
  LONG_BINGET = 'j',
  BINPUT = 'q',
  LONG_BINPUT = 'r',
  BUILD = 'b',
  EMPTY_DICT = '}',
  EMPTY_TUPLE = ')',
  GLOBAL = 'c',
  REDUCE = 'R',
  STOP = '.',
  LONG1 = '\x8a',
};

constexpr auto kProtocol = "\x80\x02"sv;
constexpr auto kOrderedDict = "ccollections\nOrderedDict\n"sv;
constexpr auto kMetadata = "X\x09\0\0\0_metadata"sv;

uint64_t little_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[i]);
  return value;
}

size_t instruction_size(std::string_view rest) {
  switch (rest.empty() ? char{STOP} : rest[0]) {
    case BININT1:
    case BINGET:
    case BINPUT: return 2;
    case BININT2: return 3;
    case BININT:
    case LONG_BINGET:
    case LONG_BINPUT: return 5;
    case BINFLOAT: return 9;
    case LONG1: return 2 + little_endian(rest.substr(1, 1));
    case BINUNICODE: return 5 + little_endian(rest.substr(1, 4));
    case GLOBAL: return std::min(rest.find('\n', rest.find('\n') + 1), rest.size()) + 1;
    default: return 1;
  }
}

std::string eight_byte_integer(std::string_view digits) {
  if (digits.size() > 8) throw std::runtime_error("it holds an integer of over 64 bits");
  std::string instruction = std::string{LONG1, 8}.append(digits);
  instruction.resize(10, !digits.empty() && (digits.back() & 0x80) != 0 ? '\xff' : '\0');
  return instruction;
}

}  // namespace

std::string plain_pickle(std::string_view pickle) {
  if (!pickle.starts_with(kProtocol)) {
    throw std::runtime_error(
        "LibTorch reads only pickle_protocol=2, which is torch.save's default");
  }
  pickle.remove_prefix(kProtocol.size());
  std::string plain(kProtocol);
  // Strings and the class, by their places in the memo. What is dropped may have put them there.
  std::unordered_map<uint64_t, std::string_view> names;
  std::string_view previous;  // The last instruction that was not a PUT.
  size_t previous_start = 0;
  size_t metadata_start = 0;  // 0 outside it.
  while (!previous.starts_with(STOP)) {
    const size_t size = instruction_size(pickle);
    if (size > pickle.size()) throw std::runtime_error("its pickle is cut short");
    std::string_view next = pickle.substr(0, size);
    pickle.remove_prefix(size);

    if (next[0] == BINPUT || next[0] == LONG_BINPUT) {
      if (previous == kOrderedDict || previous.starts_with(BINUNICODE)) {
        names[little_endian(next.substr(1))] = previous;
      }
      plain += next;
      continue;
    }
    if (next[0] == BINGET || next[0] == LONG_BINGET) {
      const auto name = names.find(little_endian(next.substr(1)));
      if (name != names.end()) next = name->second;
    }
    if (next == kMetadata && previous.starts_with(EMPTY_DICT)) metadata_start = previous_start;

    const size_t start = plain.size();
    if (previous == kOrderedDict && next[0] == EMPTY_TUPLE && pickle.starts_with(REDUCE)) {
      pickle.remove_prefix(1);
      plain.resize(previous_start);
      plain += char{EMPTY_DICT};
    } else if (next[0] == BUILD && metadata_start != 0) {
      plain.resize(std::exchange(metadata_start, 0));
    } else if (next[0] == LONG1) {
      plain += eight_byte_integer(next.substr(2));
    } else {
      plain += next;
    }
    previous = next;
    previous_start = start;
  }
  return plain;
}

}  // namespace torch_glow
