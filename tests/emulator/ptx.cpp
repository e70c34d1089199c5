#include "tests/emulator/ptx.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "tests/emulator/memory.h"
#include "torch_glow/ir/error.h"

namespace glow::emulator {
namespace {

using Kind = Instruction::Kind;
using Space = Instruction::Space;

std::vector<std::string> tokenize(std::string_view ptx) {
  const auto in_word = [](char c) {
    return std::isalnum(c) != 0 || std::strchr("_$%.", c) != nullptr;
  };
  std::vector<std::string> tokens;
  for (size_t i = 0; i < ptx.size();) {
    size_t end = i + 1;
    if (ptx.substr(i, 2) == "//") {
      end = std::min(ptx.find('\n', i), ptx.size());
    } else if (std::isspace(ptx[i]) == 0) {
      while ((in_word(ptx[i]) || ptx[i] == '-') && end < ptx.size() && in_word(ptx[end])) ++end;
      tokens.emplace_back(ptx.substr(i, end - i));
    }
    i = end;
  }
  return tokens;
}

std::optional<Type> type_named(std::string_view word) {
  if (word == "pred") return Type{'b', 1};
  if (word == "bf16") return Type{'B', 16};
  if (word == "tf32") return Type{'T', 32};
  if (word.size() < 2 || std::strchr("busf", word[0]) == nullptr || std::isdigit(word[1]) == 0)
    return std::nullopt;
  return Type{word[0], std::stoi(std::string(word.substr(1)))};
}

uint64_t number(const std::string& word) {
  const bool is_float =
      word.size() > 2 && word[0] == '0' && std::strchr("fFdD", word[1]) != nullptr;
  return is_float ? std::stoull(word.substr(2), nullptr, 16) : std::stoull(word, nullptr, 0);
}

class Parser {
 public:
  explicit Parser(std::string_view ptx) : tokens_(tokenize(ptx)) {}

  Module parse() {
    while (at_ < tokens_.size()) {
      const std::string word = next();
      if (word == ".target") module_.must_wait = next() >= "sm_90";
      if (word == ".global" || word == ".const") declare_global();
      if (word == ".shared") declare(Space::Shared);
      if (word == ".func" || word == ".entry") function(word == ".entry");
    }
    for (const auto& [instruction, label] : jumps_)
      module_.code[instruction].target = labels_.at(label);
    return std::move(module_);
  }

 private:
  struct Symbol {
    Space space = Space::Local;
    uint64_t address = 0;
    int64_t bytes = 0;
  };
  struct Function {
    std::vector<Symbol> results, parameters;
    std::vector<std::string> names;
  };

  const std::string& peek() const { return tokens_.at(at_); }
  const std::string& next() { return tokens_.at(at_++); }
  bool take(std::string_view word) { return peek() == word && (++at_, true); }

  struct Declaration {
    std::string name;
    int64_t element_bytes = 1, bytes = 0;
  };
  Declaration declaration() {
    Declaration result;
    while (peek()[0] == '.') {
      const std::string word = next();
      if (word.ends_with(".align")) next();
      if (const auto type = type_named(word.substr(1))) result.element_bytes = type->bits / 8;
    }
    result.name = next();
    result.bytes = result.element_bytes;
    if (take("[")) {
      result.bytes *= peek() == "]" ? 0 : std::stoll(next());
      next();
    }
    return result;
  }

  Symbol declare(Space space) {
    const auto [name, element_bytes, bytes] = declaration();
    int64_t address = 8 * std::ssize(module_.argument_bytes);
    if (space == Space::Argument) {
      module_.argument_bytes.push_back(bytes);
    } else {
      int64_t& used = space == Space::Shared ? module_.shared_bytes : module_.local_bytes;
      address = bytes == 0 ? kDynamicStart : (used + 15) / 16 * 16;
      if (bytes > 0) used = address + bytes;
    }
    last_name_ = name;
    return symbols_[name] = {space, static_cast<uint64_t>(address), bytes};
  }

  void declare_global() {
    const auto [name, element_bytes, bytes] = declaration();
    std::byte* data = module_.globals.emplace_back(allocate(bytes)).get();
    std::memset(data, 0, bytes);
    symbols_[name] = {Space::Global, std::bit_cast<uint64_t>(data), bytes};
    while (!take(";")) {
      const std::string word = next();
      if (std::strchr("={,}", word[0]) != nullptr) continue;
      const uint64_t value = number(word);
      std::memcpy(data, &value, element_bytes);
      data += element_bytes;
    }
  }

  // A function is never active twice, so its parameters and its frame have fixed places.
  void function(bool is_entry) {
    Function declared;
    const auto list = [&](std::vector<Symbol>& into) {
      if (!take("(")) return;
      while (!take(")")) {
        into.push_back(declare(is_entry ? Space::Argument : Space::Local));
        declared.names.push_back(last_name_);
        take(",");
      }
    };
    list(declared.results);
    scope_ = next();
    list(declared.parameters);
    // The definition keeps the places that a prototype gave.
    const Function& known = functions_.try_emplace(scope_, declared).first->second;
    for (size_t i = 0; i < declared.names.size(); ++i) {
      const size_t results = known.results.size();
      symbols_[declared.names[i]] = i < results ? known.results[i] : known.parameters[i - results];
    }
    while (!take("{")) {
      if (take(";")) return;
      const std::string word = next();
      if (word == ".maxntid") module_.most_threads = std::stoll(next());
      if (word == ".reqnctapercluster") module_.cluster = std::stoll(next());
    }
    labels_[scope_] = module_.code.size();
    if (is_entry) std::tie(module_.name, module_.entry) = std::pair(scope_, module_.code.size());
    for (int depth = 1; depth > 0;) {
      if (take("{")) {
        ++depth;
      } else if (take("}")) {
        --depth;
      } else {
        statement(is_entry);
      }
    }
  }

  void statement(bool in_entry) {
    if (tokens_.at(at_ + 1) == ":") {
      labels_[scope_ + next()] = module_.code.size();
    } else if (take(".shared")) {
      declare(Space::Shared);
    } else if (take(".local") || take(".param")) {
      declare(Space::Local);
    } else if (peek()[0] != '.' && peek() != ";") {
      instruction(in_entry);
    } else {
      while (peek() != ";") next();
    }
    next();
  }

  int constant(uint64_t bits) {
    const auto [entry, fresh] = module_.constants.try_emplace(bits, module_.registers);
    module_.registers += static_cast<int>(fresh);
    return entry->second;
  }

  int register_of(const std::string& word) {
    if (word == "%tid.x") return kThread;
    if (word == "%ctaid.x") return kBlock;
    if (std::isdigit(word[0]) != 0 || word[0] == '-') return constant(number(word));
    if (const auto found = symbols_.find(word); found != symbols_.end())
      return constant(found->second.address);
    ensure(word.find('.') == std::string::npos, "the emulator has no register ", word);
    const auto [entry, fresh] = registers_.try_emplace(scope_ + word, module_.registers);
    module_.registers += static_cast<int>(fresh);
    return entry->second;
  }

  std::vector<int> operand(Instruction& instruction) {
    std::vector<int> parts;
    if (take("{")) {
      for (; !take("}"); take(",")) parts.push_back(register_of(next()));
    } else if (take("[")) {
      if (instruction.has("param")) instruction.space = symbols_.at(peek()).space;
      parts = {register_of(next())};
      if (take("+")) instruction.offset = static_cast<int64_t>(number(next()));
      next();
    } else {
      parts = {register_of(next())};
      if (take("|")) parts.push_back(register_of(next()));
    }
    return parts;
  }

  void call(Instruction jump) {
    const auto list = [&] {
      std::vector<Symbol> symbols;
      if (!take("(")) return symbols;
      for (; !take(")"); take(",")) symbols.push_back(symbols_.at(next()));
      take(",");
      return symbols;
    };
    const auto copy = [&](const std::vector<Symbol>& to, const std::vector<Symbol>& from) {
      for (size_t i = 0; i < to.size(); ++i) {
        module_.code.push_back(
            {.kind = Kind::Copy,
             .operands = {{constant(to[i].address)}, {constant(from.at(i).address)}},
             .offset = to[i].bytes});
      }
    };
    const std::vector<Symbol> results = list();
    const std::string name = next();
    take(",");
    copy(functions_.at(name).parameters, list());
    if (name == "__assertfail") return module_.code.push_back({.kind = Kind::Trap, .text = name});
    jump.operands = {{register_of_return(name)}};
    jumps_.emplace_back(module_.code.size(), name);
    module_.code.push_back(std::move(jump));
    copy(results, functions_.at(name).results);
  }

  int register_of_return(const std::string& function) {
    const auto [entry, fresh] = registers_.try_emplace(function, module_.registers);
    module_.registers += static_cast<int>(fresh);
    return entry->second;
  }

  void instruction(bool in_entry) {
    static const std::map<std::string, Kind> kinds{{"ld", Kind::Load},
                                                   {"st", Kind::Store},
                                                   {"atom", Kind::Atomic},
                                                   {"bra", Kind::Branch},
                                                   {"call", Kind::Call},
                                                   {"ret", Kind::Return},
                                                   {"bar", Kind::Barrier},
                                                   {"shfl", Kind::Shuffle},
                                                   {"mma", Kind::Multiply},
                                                   {"griddepcontrol", Kind::Wait},
                                                   {"ldmatrix", Kind::LoadMatrices},
                                                   {"cp", Kind::CopyAsync},
                                                   {"barrier", Kind::Cluster},
                                                   {"mapa", Kind::MapToBlock},
                                                   {"prefetch", Kind::Prefetch}};
    static const std::map<std::string, Space> spaces{{"global", Space::Global},
                                                     {"const", Space::Global},
                                                     {"shared", Space::Shared},
                                                     {"local", Space::Local}};
    Instruction result;
    for (size_t i = at_; tokens_.at(i) != ";"; ++i) result.text += tokens_[i] + ' ';
    if (take("@")) {
      result.negated = take("!");
      result.predicate = register_of(next());
    }
    std::istringstream words(next());
    std::getline(words, result.name, '.');
    for (std::string word; std::getline(words, word, '.');) {
      if (const auto type = type_named(word)) result.types.push_back(*type);
      if (spaces.contains(word)) result.space = spaces.at(word);
      result.modifiers.push_back(word);
    }
    if (kinds.contains(result.name)) result.kind = kinds.at(result.name);
    if (result.kind == Kind::Call) return call(std::move(result));
    if (result.kind == Kind::Branch) jumps_.emplace_back(module_.code.size(), scope_ + next());
    for (; peek() != ";"; take(",")) result.operands.push_back(operand(result));
    if (result.kind == Kind::Return) {
      result.operands = {{register_of_return(scope_)}};
      if (in_entry) result.kind = Kind::Exit;
    }
    if (result.kind == Kind::Compute) result.operation = operation_for(result);
    module_.code.push_back(std::move(result));
  }

  std::vector<std::string> tokens_;
  size_t at_ = 0;
  Module module_;
  std::string scope_, last_name_;
  std::map<std::string, Symbol> symbols_;
  std::map<std::string, Function> functions_;
  std::map<std::string, int> registers_;
  std::map<std::string, size_t> labels_;
  std::vector<std::pair<size_t, std::string>> jumps_;
};

}  // namespace

bool Instruction::has(std::string_view modifier) const {
  return std::ranges::find(modifiers, modifier) != modifiers.end();
}

Module parse_ptx(std::string_view ptx) { return Parser(ptx).parse(); }

}  // namespace glow::emulator
