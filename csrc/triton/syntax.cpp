#include "syntax.h"

#include <torch/csrc/jit/frontend/parser.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>

namespace porosx::triton {
namespace {

namespace jit = torch::jit;
using Function = decltype(Formula::evaluate);
using Binary = double (*)(double, double);

jit::Expr parse(const std::string& text) {
  return jit::Parser(std::make_shared<jit::Source>(text)).parseExp();
}

Json json_of(const jit::Expr& tree) {
  Json json;
  if (tree.kind() == jit::TK_CONST) {
    json.scalar = jit::Const(tree).asIntegral();
  } else if (tree.kind() == jit::TK_STRINGLITERAL) {
    json.scalar = jit::StringLiteral(tree).text();
  } else if (tree.kind() == jit::TK_LIST_LITERAL) {
    json.is_list = true;
    for (const auto& item : jit::ListLiteral(tree).inputs()) json.items.push_back(json_of(item));
  } else if (tree.kind() == jit::TK_DICT_LITERAL) {
    const jit::DictLiteral object(tree);
    for (const auto& key : object.key_inputs()) json.keys.push_back(jit::StringLiteral(key).text());
    for (const auto& item : object.value_inputs()) json.items.push_back(json_of(item));
  } else if (const auto word = jit::Var(tree).name().name(); word != "null") {
    json.scalar = word == "true";
  }
  return json;
}

// A function of one argument ignores `b`, and one of more is folded over them.
#define RULE(name, result) \
  {name, []([[maybe_unused]] double a, [[maybe_unused]] double b) -> double { return result; }}
const std::map<int, Binary> kOperators = {
    RULE('+', a + b),
    RULE('-', a - b),
    RULE('*', a* b),
    RULE('/', a / b),
    RULE('%', a - b * std::floor(a / b)),
    RULE(jit::TK_FLOOR_DIV, std::floor(a / b)),
    RULE(jit::TK_POW, std::pow(a, b)),
    RULE(jit::TK_UNARY_MINUS, -a),
    RULE(jit::TK_NOT, !a),
    RULE(jit::TK_AND, a&& b),
    RULE(jit::TK_OR, a || b),
    RULE(jit::TK_EQ, a == b),
    RULE(jit::TK_NE, a != b),
    RULE('<', a < b),
    RULE('>', a > b),
    RULE(jit::TK_LE, a <= b),
    RULE(jit::TK_GE, a >= b),
};
const std::map<std::string, Binary> kFunctions = {
    RULE("abs", std::abs(a)),
    RULE("min", std::min(a, b)),
    RULE("max", std::max(a, b)),
    RULE("int", std::trunc(a)),
    RULE("float", a),
    RULE("round", std::nearbyint(a)),
    RULE("floor", std::floor(a)),
    RULE("ceil", std::ceil(a)),
    RULE("trunc", std::trunc(a)),
    RULE("sqrt", std::sqrt(a)),
};
#undef RULE

Function function_of(const jit::TreeRef& tree, const std::vector<std::string>& symbols, std::uint64_t& used) {
  const auto inner = [&](const jit::TreeRef& part) { return function_of(part, symbols, used); };
  const auto applied = [&](Binary rule, const jit::TreeList& parts) {
    auto result = inner(parts.front());
    if (parts.size() == 1) return Function([=](const Values& at) { return rule(result(at), 0); });
    for (std::size_t index = 1; index < parts.size(); ++index) {
      result = [rule, a = result, b = inner(parts[index])](const Values& at) { return rule(a(at), b(at)); };
    }
    return result;
  };
  switch (tree->kind()) {
    case jit::TK_CONST:
      return [number = jit::Const(tree).asFloatingPoint()](const Values&) { return number; };
    case jit::TK_VAR: {
      const std::size_t index = std::ranges::find(symbols, jit::Var(tree).name().name()) - symbols.begin();
      used |= std::uint64_t{1} << index;
      return [index](const Values& at) { return at.at(index); };
    }
    case jit::TK_IF_EXPR: {
      const jit::TernaryIf choice(tree);
      return [test = inner(choice.cond()), yes = inner(choice.true_expr()),
              no = inner(choice.false_expr())](const Values& at) { return test(at) ? yes(at) : no(at); };
    }
    case jit::TK_APPLY: {
      const auto callee = jit::Apply(tree).callee();
      const auto name = callee.kind() == '.' ? jit::Select(callee).selector() : jit::Var(callee).name();
      return applied(kFunctions.at(name.name()), jit::Apply(tree).inputs().tree()->trees());
    }
    default: return applied(kOperators.at(tree->kind()), tree->trees());
  }
}

}  // namespace

bool Json::has(const std::string& key) const { return std::ranges::count(keys, key); }

const Json& Json::operator[](const std::string& key) const {
  if (!has(key)) throw std::runtime_error("it is no launch plan of this porosx, as it lacks " + key);
  return items[std::ranges::find(keys, key) - keys.begin()];
}

std::vector<std::int64_t> Json::integers() const {
  std::vector<std::int64_t> found;
  for (const auto& item : items) found.push_back(item.integer());
  return found;
}

Json parse_json(const std::string& text) { return json_of(parse(text)); }

Formula parse_formula(const std::string& text, const std::vector<std::string>& symbols) {
  Formula formula;
  formula.evaluate = function_of(parse(text), symbols, formula.symbols);
  return formula;
}

}  // namespace porosx::triton
