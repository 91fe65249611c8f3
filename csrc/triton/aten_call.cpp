// The steps of a launch plan that call an ATen op.
#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>

#include "plan.h"

namespace porosx::triton {
namespace {

c10::IValue enumerator(const std::string& name) {
  if (name == "strided") return at::kStrided;
  if (name == "contiguous_format") return at::MemoryFormat::Contiguous;
  if (name == "preserve_format") return at::MemoryFormat::Preserve;
  if (name == "channels_last") return at::MemoryFormat::ChannelsLast;
  if (name == "channels_last_3d") return at::MemoryFormat::ChannelsLast3d;
  return dtype_named(name);
}

struct Decoder {
  const Tensors& buffers;
  const Values& values;

  // As Python's bindings do, it takes a number for a tensor, and for a list of `repeats` numbers.
  c10::IValue operator()(const Json& json, c10::TypePtr type, int repeats = 1) const {
    if (json.is_null()) return {};
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (const auto list = type->cast<c10::ListType>()) {
      c10::impl::GenericList items(list->getElementType());
      for (const auto& item : json.is_list ? json.items : std::vector<Json>(repeats, json)) {
        items.push_back((*this)(item, list->getElementType()));
      }
      return items;
    }
    if (json.has("node") && json["node"].is_list) return View(json).in(buffers, values);
    if (json.has("torch")) return enumerator(json["torch"].text());
    if (json.has("device"))
      return json["device"].text() == "cpu" ? at::Device(at::kCPU) : buffers[0].device();
    if (std::holds_alternative<std::string>(json.scalar)) return json.text();
    const auto scalar = number(json);
    switch (type->kind()) {
      case c10::TypeKind::TensorType: return at::native::wrapped_scalar_tensor(scalar);
      case c10::TypeKind::FloatType: return scalar.toDouble();
      case c10::TypeKind::BoolType: return scalar.toBool();
      default: return scalar;
    }
  }

  at::Scalar number(const Json& json) const {
    if (json.has("float")) return std::stod(json["float"].text());
    if (const auto* flag = std::get_if<bool>(&json.scalar)) return *flag;
    if (!json.has("node")) return json.integer();
    const auto value = values.at(json["node"].integer());
    return value == std::trunc(value) ? at::Scalar(static_cast<std::int64_t>(value)) : at::Scalar(value);
  }
};

}  // namespace

void call_aten(const Step& step, const Tensors& buffers, const Values& values) {
  const auto& full = step.source["work"].text();  // Such as aten.add.Tensor.
  const auto first = full.find('.'), last = full.rfind('.');
  const auto name = full.substr(0, first) + "::" + full.substr(first + 1, last - first - 1);
  const auto overload = full.ends_with(".default") ? "" : full.substr(last + 1);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  const auto &args = step.source["args"], &kwargs = step.source["kwargs"];
  torch::jit::Stack stack, leaves;
  for (const auto& parameter : op.schema().arguments()) {
    const bool positional = stack.size() < args.items.size();
    if (positional || kwargs.has(parameter.name())) {
      const auto& given = positional ? args[stack.size()] : kwargs[parameter.name()];
      stack.push_back(Decoder{buffers, values}(given, parameter.type(), parameter.N().value_or(1)));
    } else {
      stack.push_back(parameter.default_value().value());
    }
  }
  op.callBoxed(stack);
  for (const auto& result : stack) {
    const auto items = result.isList() ? result.toListRef() : c10::ArrayRef(result);
    leaves.insert(leaves.end(), items.begin(), items.end());
  }
  for (std::size_t index = 0; index < step.results.size(); ++index) {
    if (step.results[index]) step.results[index]->in(buffers, values).copy_(leaves.at(index).toTensor());
  }
}

}  // namespace porosx::triton
