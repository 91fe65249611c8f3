// ONNX plans on OpenVINO's CPU device.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <cstring>
#include <mutex>
#include <openvino/op/constant.hpp>
#include <openvino/op/cum_sum.hpp>
#include <openvino/op/util/arithmetic_reduction.hpp>
#include <openvino/op/util/binary_elementwise_arithmetic.hpp>
#include <openvino/op/util/shape_of_base.hpp>
#include <openvino/runtime/core.hpp>
#include <stdexcept>
#include <unordered_set>

#include "engine.h"

namespace porosx {
namespace {

at::ScalarType torch_type(ov::element::Type type) {
  switch (type) {
    case ov::element::f32: return at::kFloat;
    case ov::element::f16: return at::kHalf;
    case ov::element::bf16: return at::kBFloat16;
    case ov::element::i64: return at::kLong;
    case ov::element::i32: return at::kInt;
    case ov::element::i16: return at::kShort;
    case ov::element::i8: return at::kChar;
    case ov::element::u8: return at::kByte;
    case ov::element::boolean: return at::kBool;
    default: throw std::runtime_error("it passes a tensor of type " + type.get_type_name());
  }
}

bool is_arithmetic(const ov::Node* op) {
  return ov::is_type<ov::op::util::BinaryElementwiseArithmetic>(op) ||
         ov::is_type<ov::op::util::ArithmeticReduction>(op) || ov::is_type<ov::op::v0::CumSum>(op);
}

// OpenVINO computes in 32 bits whatever the model says. That is harmless for sizes, but not for data.
void refuse_wide_arithmetic(const ov::Model& model) {
  std::unordered_set<const ov::Node*> data;
  for (const auto& parameter : model.get_parameters()) data.insert(parameter.get());
  for (const auto& op : model.get_ordered_ops()) {
    if (ov::is_type<ov::op::util::ShapeOfBase>(op)) continue;
    for (const auto& input : op->input_values()) {
      if (!data.contains(input.get_node())) continue;
      data.insert(op.get());
      const auto type = input.get_element_type();
      if (type == ov::element::f64 || (type == ov::element::i64 && is_arithmetic(op.get()))) {
        throw std::runtime_error("it has 64-bit arithmetic, which OpenVINO does in 32 bits");
      }
    }
  }
}

void refuse_wide_values(const at::Tensor& dense) {
  if (dense.scalar_type() != at::kLong) return;
  for (const auto value : c10::IntArrayRef(dense.const_data_ptr<int64_t>(), dense.numel())) {
    if (value != static_cast<int32_t>(value)) {
      throw std::runtime_error("an int64 input has values beyond the 32 bits that OpenVINO computes in");
    }
  }
}

class OpenVino final : public Executable {
 public:
  OpenVino(std::string_view plan, const std::vector<at::Tensor>& weights, bool vetted) {
    if (plan.starts_with("PK")) throw std::runtime_error("its ONNX model is larger than 2 GiB");
    static auto& core = *new ov::Core;  // Never destroyed: models may be released after statics are.
    const auto model = core.read_model(std::string(plan), ov::Tensor());
    bind(*model, weights);
    if (!vetted) refuse_wide_arithmetic(*model);
    model_ = core.compile_model(
        model, "CPU",
        // Left alone, OpenVINO takes bf16 wherever the processor has it.
        ov::hint::inference_precision(ov::element::f32), ov::hint::dynamic_quantization_group_size(0),
        ov::hint::performance_mode(ov::hint::PerformanceMode::LATENCY), ov::hint::enable_cpu_pinning(false),
        ov::inference_num_threads(at::get_num_threads()));
  }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs) override {
    auto request = lease();
    std::vector<at::Tensor> dense;
    for (const auto& port : model_.inputs()) {
      const auto& tensor = dense.emplace_back(inputs.at(dense.size()).resolve_neg().contiguous());
      const auto type = port.get_element_type();
      if (!tensor.is_cpu() || tensor.scalar_type() != torch_type(type)) {
        throw std::runtime_error("it was built for " + type.get_type_name() + " on the CPU, not " +
                                 tensor.toString());
      }
      refuse_wide_values(tensor);
      const ov::Shape shape(tensor.sizes().begin(), tensor.sizes().end());
      request.set_tensor(
          port, tensor.numel() ? ov::Tensor(type, shape, tensor.data_ptr()) : ov::Tensor(type, shape));
    }
    request.infer();

    std::vector<at::Tensor> outputs;
    for (size_t index = 0; index < model_.outputs().size(); ++index) {
      auto result = request.get_output_tensor(index);
      const auto sizes = result.get_shape();
      const std::vector<int64_t> shape(sizes.begin(), sizes.end());
      const auto& copy = outputs.emplace_back(at::empty(shape, torch_type(result.get_element_type())));
      if (copy.numel()) std::memcpy(copy.data_ptr(), result.data(), copy.nbytes());
    }
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(request));
    return outputs;
  }

 private:
  // Makes constants of the inputs that are weights, in the tensors' own memory.
  void bind(ov::Model& model, const std::vector<at::Tensor>& weights) {
    constexpr std::string_view prefix = "weight_";
    if (weights.empty()) return;  // An ONNX file's own inputs may have any name.
    for (const auto& parameter : ov::ParameterVector(model.get_parameters())) {
      const auto& name = parameter->get_friendly_name();
      if (!name.starts_with(prefix)) continue;
      const auto& given = weights.at(std::stoul(name.substr(prefix.size())));
      const auto& tensor = weights_.emplace_back(given.cpu().resolve_neg().contiguous());
      const ov::Tensor shared(parameter->get_element_type(), parameter->get_shape(), tensor.data_ptr());
      if (shared.get_byte_size() != tensor.nbytes()) throw std::runtime_error(name + " has another size");
      const auto constant = std::make_shared<ov::op::v0::Constant>(shared);
      for (auto user : parameter->output(0).get_target_inputs()) user.replace_source_output(constant);
      model.remove_parameter(parameter);
    }
    model.validate_nodes_and_infer_types();
  }

  ov::InferRequest lease() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return model_.create_infer_request();
    auto request = std::move(idle_.back());
    idle_.pop_back();
    return request;
  }

  std::vector<at::Tensor> weights_;
  ov::CompiledModel model_;
  std::mutex mutex_;
  std::vector<ov::InferRequest> idle_;
};

}  // namespace

std::unique_ptr<Executable> load_openvino(std::string_view plan, const std::vector<at::Tensor>& weights,
                                          bool vetted) {
  return std::make_unique<OpenVino>(plan, weights, vetted);
}

}  // namespace porosx
