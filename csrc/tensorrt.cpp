// TensorRT plans on the caller's CUDA stream. This file compiles against TensorRT 10 and 11, but has never
// run.
#include <ATen/ops/empty.h>
#include <NvInferRuntime.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>

#include "engine.h"

namespace porosx {
namespace {

constexpr std::uintptr_t kAlignment = 256;

// TensorRT tells its logger why a call failed, and the caller only that it did.
thread_local std::string last_error;

struct Logger final : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kERROR) last_error = message;
  }
};

void require(bool success, const char* what) {
  if (!success) throw std::runtime_error(std::string("TensorRT could not ") + what + ": " + last_error);
}

at::ScalarType torch_type(nvinfer1::DataType type) {
  switch (type) {
    case nvinfer1::DataType::kFLOAT: return at::kFloat;
    case nvinfer1::DataType::kHALF: return at::kHalf;
    case nvinfer1::DataType::kBF16: return at::kBFloat16;
    case nvinfer1::DataType::kINT64: return at::kLong;
    case nvinfer1::DataType::kINT32: return at::kInt;
    case nvinfer1::DataType::kINT8: return at::kChar;
    case nvinfer1::DataType::kUINT8: return at::kByte;
    case nvinfer1::DataType::kBOOL: return at::kBool;
    default: throw std::runtime_error("it passes a tensor of a type that PyTorch lacks");
  }
}

// One execution context, so calls take turns.
class TensorRt final : public Executable {
 public:
  TensorRt(std::string_view plan, at::Device device) : device_(device) {
    static auto& logger = *new Logger;  // Never destroyed: engines may be released after statics are.
    const c10::cuda::CUDAGuard guard(device_);
    runtime_.reset(nvinfer1::createInferRuntime(logger));
    require(runtime_ != nullptr, "start");
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine_ != nullptr, "load the engine");
    context_.reset(engine_->createExecutionContext());
    require(context_ != nullptr, "create an execution context");
    for (int index = 0; index < engine_->getNbIOTensors(); ++index) {
      const char* name = engine_->getIOTensorName(index);
      (engine_->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT ? inputs_ : outputs_).push_back(name);
    }
    dummy_ = at::empty({1}, at::TensorOptions(device_));
  }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs) override {
    const std::lock_guard lock(mutex_);
    const c10::cuda::CUDAGuard guard(device_);
    std::vector<at::Tensor> dense, outputs;
    for (const char* name : inputs_) dense.push_back(bind_input(name, inputs.at(dense.size())));
    for (const char* name : outputs_) outputs.push_back(bind_output(name));
    // Its own stream keeps calls in order, and on the default one TensorRT would synchronise.
    const auto caller = c10::cuda::getCurrentCUDAStream();
    handover_.record(caller);
    handover_.block(stream_);
    require(context_->enqueueV3(stream_), "run the engine");
    handover_.record(stream_);
    handover_.block(caller);
    return outputs;
  }

 private:
  at::Tensor bind_input(const char* name, const at::Tensor& input) {
    nvinfer1::Dims shape{};
    if (input.scalar_type() != torch_type(engine_->getTensorDataType(name)) || input.dim() > shape.MAX_DIMS) {
      throw std::runtime_error(std::string(name) + " has another type or rank than the engine was built for");
    }
    shape.nbDims = static_cast<int32_t>(input.dim());
    std::ranges::copy(input.sizes(), shape.d);
    require(context_->setInputShape(name, shape), "use an input's shape");
    auto dense = input.to(engine_->isShapeInferenceIO(name) ? at::Device(at::kCPU) : device_)
                     .resolve_neg()
                     .contiguous();
    if (reinterpret_cast<std::uintptr_t>(dense.data_ptr()) % kAlignment) dense = dense.clone();
    return bind(name, dense);
  }

  at::Tensor bind_output(const char* name) {
    const auto shape = context_->getTensorShape(name);
    require(shape.nbDims >= 0, "work out an output's shape");
    const auto options = at::TensorOptions(device_).dtype(torch_type(engine_->getTensorDataType(name)));
    return bind(name, at::empty(c10::IntArrayRef(shape.d, shape.nbDims), options));
  }

  // TensorRT refuses a null address, which is what an empty tensor has.
  at::Tensor bind(const char* name, const at::Tensor& tensor) {
    require(context_->setTensorAddress(name, (tensor.numel() ? tensor : dummy_).data_ptr()), "bind a tensor");
    return tensor;
  }

  at::Device device_;
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  std::vector<const char*> inputs_, outputs_;
  at::Tensor dummy_;
  std::mutex mutex_;
  c10::cuda::CUDAStream stream_ = c10::cuda::getStreamFromPool(false, device_.index());
  c10::Event handover_{at::kCUDA};
};

}  // namespace

std::unique_ptr<Executable> load_tensorrt(std::string_view plan, at::Device device) {
  return std::make_unique<TensorRt>(plan, device);
}

}  // namespace porosx
