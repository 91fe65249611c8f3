#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>
#include <string_view>
#include <vector>

namespace porosx {

// A loaded plan, safe to run from many threads. Loading and running throw to say why they cannot.
class Executable {
 public:
  virtual ~Executable() = default;

  // Takes tensors of any strides, writes to none, and returns new contiguous ones.
  virtual std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs) = 0;
};

// `vetted` says that the compiler chose the plan's ops for OpenVINO, rather than for ONNX Runtime.
// The plan's input `weight_N` stands for `weights[N]`.
std::unique_ptr<Executable> load_openvino(std::string_view plan, const std::vector<at::Tensor>& weights,
                                          bool vetted);

std::unique_ptr<Executable> load_tensorrt(std::string_view plan, at::Device device);

std::unique_ptr<Executable> load_triton(std::string_view plan, at::Device device);

}  // namespace porosx
