// Classify a grey image with a model that porosx.save wrote: classify model.porosx [SIZE]
#include <ATen/ops/full.h>
#include <porosx/runtime.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: classify FILE [SIZE]");
  const int size = argc > 2 ? std::stoi(argv[2]) : 224;

  porosx::check_file(argv[1]);
  torch::jit::Module model = torch::jit::load(argv[1]);

  const at::Device device = model.attr("anchor").toTensor().device();
  const at::Tensor image = at::full({1, 3, size, size}, 0.5, device);
  const at::Tensor scores = model.forward({image}).toTensor();

  const auto [probability, index] = scores[0].softmax(0).max(0);
  std::cout << "class " << index.item<int64_t>() << ", probability " << probability.item<float>() << '\n'
            << "engine calls: " << porosx::stats().engine_calls << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
