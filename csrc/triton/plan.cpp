#include "plan.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <stdexcept>

namespace porosx::triton {

at::ScalarType dtype_named(const std::string& name) {
  for (int type = 0; type < static_cast<int>(at::ScalarType::Undefined); ++type) {
    if (c10::getDtypeNames(static_cast<at::ScalarType>(type)).first == name) return at::ScalarType(type);
  }
  throw std::runtime_error("it has a tensor of type " + name);
}

Number::Number(const Json& json)
    : is_formula(json.has("node")), number((is_formula ? json["node"] : json).integer()) {}

at::DimVector Numbers::at(const Values& values) const {
  at::DimVector found;
  for (const auto& number : *this) found.push_back(number.at(values));
  return found;
}

View::View(const Json& json)
    : buffer(json["node"][0].integer()),
      offset(json["node"][1]),
      shape(json["node"][2]),
      strides(json["node"][3]),
      dtype(dtype_named(json["node"][4].text())),
      mapped(std::get<bool>(json["node"][5].scalar)) {}

std::optional<View> View::unless_null(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional<View>(json);
}

at::Tensor View::in(const Tensors& buffers, const Values& values) const {
  const std::int64_t start = offset.at(values) / c10::elementSize(dtype);
  return buffers.at(buffer).view(dtype).as_strided(shape.at(values), strides.at(values), start);
}

Step::Step(const Json& json)
    : source(json),
      kernel(std::holds_alternative<std::string>(json["work"].scalar) ? -1 : json["work"].integer()),
      programs(json["programs"]),
      stream(json["stream"].integer()),
      waits(json["waits"].integers()),
      tiers(json["tiers"].integers()) {
  for (const auto& result : json["results"].items) results.push_back(View::unless_null(result));
}

ShapeDomain::ShapeDomain(const Json& json) : volumes(json[4].integers()) {
  const auto& names = json[0].keys;
  for (const auto& text : json[1].items) formulas_.push_back(parse_formula(text.text(), names));
  for (const auto& shape : json[2].items) shapes_.emplace_back(shape);
  for (const auto& input : json[3].items) inputs.push_back(View::unless_null(input));
  const auto measured = json.items.size() > 5 ? json[5].items : std::vector<Json>{};
  for (int symbol = 0; symbol < std::ssize(names); ++symbol) {
    const bool counts = measured.empty() || std::ranges::count(measured, names[symbol], &Json::text);
    Reader reader{json[0][symbol][0].integer(), json[0][symbol][1].integer(), counts, {}, {}};
    bool bare = false;
    for (std::size_t input = 0; input < shapes_.size(); ++input) {
      for (std::size_t axis = 0; axis < shapes_[input].size() && !bare; ++axis) {
        const auto& size = shapes_[input][axis];
        if (!size.is_formula || formulas_.at(size.number).symbols != std::uint64_t{1} << symbol) continue;
        if ((bare = json[1][size.number].text() == names[symbol])) reader.axes.clear();
        reader.axes.emplace_back(input, axis);
      }
    }
    for (auto value = reader.low; value <= reader.high && !bare; ++value) {
      std::vector<std::int64_t> sizes;
      for (const auto& [input, axis] : reader.axes) {
        sizes.push_back(formulas_[shapes_[input][axis].number].evaluate(Values(names.size(), value)));
      }
      reader.table[sizes] = value;
    }
    readers_.push_back(std::move(reader));
  }
}

Values ShapeDomain::evaluate(const Tensors& given, double& volume) const {
  const auto require = [](bool inside) {
    if (!inside) throw std::runtime_error("the shapes of its inputs are outside the plan's range");
  };
  Values point, values;
  volume = 1;
  for (const auto& reader : readers_) {
    std::vector<std::int64_t> sizes;
    for (const auto& [input, axis] : reader.axes) sizes.push_back(given.at(input).size(axis));
    require(reader.table.empty() || reader.table.contains(sizes));
    point.push_back(reader.table.empty() ? sizes.at(0) : reader.table.at(sizes));
    volume *= reader.measured ? point.back() : 1;
    require(reader.low <= point.back() && point.back() <= reader.high);
  }
  values.reserve(formulas_.size());
  for (const auto& formula : formulas_) values.push_back(formula.evaluate(point));
  for (std::size_t input = 0; input < shapes_.size(); ++input) {
    require(given.at(input).sizes() == at::IntArrayRef(shapes_[input].at(values)));
  }
  return values;
}

// A line of JSON, and then the bytes of each cubin and each constant that has any.
Plan::Plan(std::string_view bytes, at::Device device) {
  const auto header = bytes.substr(0, bytes.find('\n'));
  if (!header.starts_with("[{\"target\"")) throw std::runtime_error("it is no launch plan of this porosx");
  auto whole = parse_json(std::string(header));
  data = std::move(whole.items.at(0));
  auto rest = bytes.substr(header.size() + 1);
  for (const auto& layout : whole[1].items) {
    const auto piece = rest.substr(0, layout.is_null() ? 0 : layout[3].integer());
    rest.remove_prefix(piece.size());
    if (cubins.size() < data["kernels"].items.size()) {
      cubins.emplace_back(piece);
    } else {
      const auto size = std::ssize(piece);
      const auto host = at::from_blob(const_cast<char*>(piece.data()), {size}, at::kByte);
      constants.push_back(at::empty({size}, at::TensorOptions(device).dtype(at::kByte)).copy_(host));
    }
  }
  for (const auto& step : data["steps"].items) steps.emplace_back(step);
  for (const auto& output : data["outputs"].items) outputs.emplace_back(output);
  if (!data["range"].is_null()) range.emplace(data["range"]);
}

}  // namespace porosx::triton
