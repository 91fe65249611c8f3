// The Triton engine's launch plan, as porosx/engines/triton/plan.py defines it.
#pragma once

#include <ATen/core/TensorBody.h>

#include <map>
#include <optional>
#include <string_view>

#include "syntax.h"

namespace porosx::triton {

using Tensors = std::vector<at::Tensor>;

// A constant, or one of the plan's formulas.
struct Number {
  explicit Number(const Json& json);
  std::int64_t at(const Values& values) const { return is_formula ? values[number] : number; }

  bool is_formula;
  std::int64_t number;
};

struct Numbers : std::vector<Number> {
  explicit Numbers(const Json& json) : vector(json.items.begin(), json.items.end()) {}
  at::DimVector at(const Values& values) const;
};

struct View {
  explicit View(const Json& json);
  static std::optional<View> unless_null(const Json& json);
  // Buffers are tensors of bytes.
  at::Tensor in(const Tensors& buffers, const Values& values) const;

  std::size_t buffer;
  Number offset;
  Numbers shape, strides;
  at::ScalarType dtype;
  bool mapped;
};

struct Step {
  explicit Step(const Json& json);

  const Json& source;
  int kernel;  // Or -1 for a call of an ATen op.
  Number programs;
  std::int64_t stream;
  std::vector<std::int64_t> waits, tiers;
  std::vector<std::optional<View>> results;
};

// From the inputs' shapes to the values of a dynamic plan's formulas.
class ShapeDomain {
 public:
  explicit ShapeDomain(const Json& json);
  // Also gives the product of the measured symbols. Throws outside the range.
  Values evaluate(const Tensors& given, double& volume) const;

  std::vector<std::optional<View>> inputs;  // Where each is read.
  std::vector<std::int64_t> volumes;

 private:
  // The axes that depend on a symbol alone, and for their sizes a value of it that gives them.
  struct Reader {
    std::int64_t low, high;
    bool measured;
    std::vector<std::pair<std::size_t, std::size_t>> axes;
    std::map<std::vector<std::int64_t>, std::int64_t> table;
  };

  std::vector<Formula> formulas_;
  std::vector<Numbers> shapes_;
  std::vector<Reader> readers_;
};

struct Plan {
  Plan(std::string_view bytes, at::Device device);
  Plan(const Plan&) = delete;

  Json data;
  std::vector<std::string> cubins;
  Tensors constants;
  std::vector<Step> steps;
  std::vector<View> outputs;
  std::optional<ShapeDomain> range;
};

at::ScalarType dtype_named(const std::string& name);

// Runs a step that calls an ATen op, and copies its results to their places.
void call_aten(const Step& step, const Tensors& buffers, const Values& values);

}  // namespace porosx::triton
