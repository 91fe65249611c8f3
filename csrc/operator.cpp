// porosx::run, the one operator that a saved file calls. An empty result makes the file's own code run the
// segment in PyTorch.
#include <c10/core/GradMode.h>
#include <porosx/runtime.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>

#include "engine.h"

namespace porosx {
namespace {

using Tensors = std::vector<at::Tensor>;

std::atomic<std::int64_t> engine_calls, fallback_calls;

struct Segment {
  explicit Segment(const at::Tensor& plan) : storage(plan.storage().getWeakStorageImpl()) {}

  // Being weak, it frees the plan's bytes with the module, but keeps their owner's address from being reused.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::once_flag loaded, refused;
  std::unique_ptr<Executable> executable;
};

// A plan is the same storage on every call. Engines of modules that are gone are released when another loads.
std::shared_ptr<Segment> segment_of(const at::Tensor& plan) {
  static std::mutex mutex;
  // Never destroyed: at exit the engines' own libraries may already have shut down.
  static auto& segments = *new std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Segment>>;
  const std::lock_guard lock(mutex);
  const auto* key = plan.storage().unsafeGetStorageImpl();
  if (const auto found = segments.find(key); found != segments.end()) return found->second;
  std::erase_if(segments, [](const auto& entry) { return entry.second->storage.expired(); });
  return segments[key] = std::make_shared<Segment>(plan);
}

void warn_once(const std::string& engine, const std::exception& error) {
  static std::mutex mutex;
  static std::unordered_set<std::string> given;
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const auto* reason = from_torch ? from_torch->what_without_backtrace() : error.what();
  const auto message = "porosx: a segment compiled for " + engine + " runs in PyTorch: " + reason;
  const std::lock_guard lock(mutex);
  if (given.insert(message).second) TORCH_WARN(message);
}

[[maybe_unused]] at::Device gpu_of(at::TensorList inputs) {
  for (const auto& input : inputs) {
    if (input.is_cuda()) return input.device();
  }
  throw std::runtime_error("its inputs are not on a GPU");
}

std::unique_ptr<Executable> load([[maybe_unused]] const std::string& engine, const at::Tensor& plan,
                                 [[maybe_unused]] at::TensorList inputs,
                                 [[maybe_unused]] const Tensors& weights) {
  const auto host = plan.cpu().contiguous();
  [[maybe_unused]] const std::string_view bytes(static_cast<const char*>(host.const_data_ptr()),
                                                host.nbytes());
#ifdef POROSX_OPENVINO
  if (engine == "openvino" || engine == "onnxruntime") {
    return load_openvino(bytes, weights, engine == "openvino");
  }
#endif
#ifdef POROSX_TENSORRT
  if (engine == "tensorrt") return load_tensorrt(bytes, gpu_of(inputs));
#endif
#ifdef POROSX_TRITON
  if (engine == "triton") return load_triton(bytes, gpu_of(inputs));
#endif
  throw std::runtime_error("no engine for it is built into libporosx_runtime");
}

Tensors run(const std::string& engine, const at::Tensor& plan, at::TensorList inputs,
            const std::optional<c10::List<at::Tensor>>& weights) {
  const c10::NoGradGuard no_grad;
  const auto segment = segment_of(plan);
  std::call_once(segment->loaded, [&] {
    try {
      segment->executable = load(engine, plan, inputs, weights ? weights->vec() : Tensors{});
    } catch (const std::exception& error) {
      warn_once(engine, error);
    }
  });
  if (segment->executable) {
    try {
      auto outputs = segment->executable->run(inputs.vec());
      ++engine_calls;
      return outputs;
    } catch (const std::exception& error) {
      std::call_once(segment->refused, [&] { warn_once(engine, error); });
    }
  }
  ++fallback_calls;
  return {};
}

}  // namespace

Stats stats() { return {engine_calls, fallback_calls}; }

TORCH_LIBRARY(porosx, library) {
  library.def("run(str engine, Tensor plan, Tensor[] inputs, Tensor[]? weights=None) -> Tensor[]", run);
}

}  // namespace porosx
