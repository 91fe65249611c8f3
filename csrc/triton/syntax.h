// JSON, and formulas of sizes. Both are Python expressions, which TorchScript's parser reads.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

namespace porosx::triton {

struct Json {
  std::variant<std::monostate, bool, std::int64_t, std::string> scalar;
  std::vector<Json> items;  // Of a list or an object.
  std::vector<std::string> keys;
  bool is_list = false;

  bool is_null() const { return !scalar.index() && !is_list && keys.empty(); }
  bool has(const std::string& key) const;
  const Json& operator[](const std::string& key) const;
  const Json& operator[](int index) const { return items.at(index); }
  std::int64_t integer() const { return std::get<std::int64_t>(scalar); }
  const std::string& text() const { return std::get<std::string>(scalar); }
  std::vector<std::int64_t> integers() const;
};

Json parse_json(const std::string& text);

// Doubles hold any size exactly.
using Values = std::vector<double>;

struct Formula {
  std::function<double(const Values& symbols)> evaluate;
  std::uint64_t symbols = 0;  // A bit for each that it uses.
};

Formula parse_formula(const std::string& text, const std::vector<std::string>& symbols);

}  // namespace porosx::triton
