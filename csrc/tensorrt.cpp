// Plans of TensorRT or TensorRT-RTX, whichever's SDK this is built with, in order with the caller's stream.
#include <ATen/ops/empty.h>
#include <NvInferRuntime.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "driver.h"
#include "engine.h"

namespace porosx {
namespace {

constexpr std::uintptr_t kAlignment = 256;

// TensorRT-RTX fails now and then when another thread launches, or makes a context, meanwhile.
std::mutex turns;

// TensorRT tells its logger why a call failed, and the caller only that it did.
thread_local std::string last_error;

struct Logger final : nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kERROR) last_error = message;
  }
};

void require(bool success, const char* what) {
  const auto error = std::exchange(last_error, {});  // It may log that a kernel failed, and return true.
  if (success && error.empty()) return;
  throw std::runtime_error(std::string("TensorRT could not ") + what + ": " + error);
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

// Replaces each edge that lets a kernel start early, which is one with data, by a plain edge.
void remove_overlap(CUgraph graph) {
  std::size_t count = 0;
  POROSX_CUDA(cuGraphGetEdges_v2, graph, nullptr, nullptr, nullptr, &count);
  std::vector<CUgraphNode> starts(count), ends(count);
  std::vector<CUgraphEdgeData> data(count);
  if (count) POROSX_CUDA(cuGraphGetEdges_v2, graph, starts.data(), ends.data(), data.data(), &count);
  for (std::size_t at = 0; at < count; ++at) {
    if (!data[at].type && !data[at].from_port) continue;
    POROSX_CUDA(cuGraphRemoveDependencies_v2, graph, &starts[at], &ends[at], &data[at], 1);
    POROSX_CUDA(cuGraphAddDependencies_v2, graph, &starts[at], &ends[at], nullptr, 1);
  }
}

// One execution context. Its own stream keeps calls in order, and on the default one it would synchronise.
class TensorRt final : public Executable {
 public:
  TensorRt(std::string_view plan, at::Device device) : device_(device), gpu_(device.index()) {
    static auto& logger = *new Logger;  // Never destroyed: engines may be released after statics are.
    const std::lock_guard lock(turns);
    runtime_.reset(nvinfer1::createInferRuntime(logger));
    require(runtime_ != nullptr, "start");
    engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    require(engine_ != nullptr, "load the engine");
#ifdef TRT_MAJOR_RTX
    // As in porosx/engines/tensorrt: no kernel is swapped later, and none reads its input too soon.
    config_.reset(engine_->createRuntimeConfig());
    require(config_ != nullptr, "configure the engine");
    config_->setDynamicShapesKernelSpecializationStrategy(
        nvinfer1::DynamicShapesKernelSpecializationStrategy::kNONE);
    context_.reset(engine_->createExecutionContext(config_.get()));
    serial_ = gpu_.capability >= Gpu::kHopper;
#else
    context_.reset(engine_->createExecutionContext());
#endif
    require(context_ != nullptr, "create an execution context");
    for (int index = 0; index < engine_->getNbIOTensors(); ++index) {
      const char* name = engine_->getIOTensorName(index);
      (engine_->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT ? inputs_ : outputs_).push_back(name);
    }
    dummy_ = at::empty({1}, at::TensorOptions(device_));
    CUstream stream;
    POROSX_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    stream_.reset(stream, POROSX_DRIVER(cuStreamDestroy));
    CUevent event;
    POROSX_CUDA(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    handover_.reset(event, POROSX_DRIVER(cuEventDestroy));
  }

  // Its memory may still be in use.
  ~TensorRt() override { POROSX_DRIVER(cuStreamSynchronize)(stream_.get()); }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs) override {
    const std::lock_guard lock(turns);
    const c10::DeviceGuard guard(device_);
    gpu_.make_current();
    std::vector<at::Tensor> dense, outputs;
    for (const char* name : inputs_) dense.push_back(bind_input(name, inputs.at(dense.size())));
    for (const char* name : outputs_) outputs.push_back(bind_output(name));
    if (std::ranges::none_of(outputs, &at::Tensor::numel)) return outputs;
    const auto caller = current_stream(device_.index());
    follow(stream_.get(), caller);
    try {
      serial_ ? enqueue_serially() : enqueue();
    } catch (...) {  // The tensors are about to be freed.
      follow(caller, stream_.get());
      throw;
    }
    follow(caller, stream_.get());
    return outputs;
  }

 private:
  void follow(CUstream later, CUstream earlier) {
    POROSX_CUDA(cuEventRecord, handover_.get(), earlier);
    POROSX_CUDA(cuStreamWaitEvent, later, handover_.get(), 0);
  }

  void enqueue() { require(context_->enqueueV3(stream_.get()), "run the engine"); }

  // Only a graph can be kept from overlapping its kernels. It is recorded again when a tensor has moved.
  void enqueue_serially() {
    if (reshaped_) enqueue();  // A new shape cannot be recorded.
    if (reshaped_ || moved_) {
      POROSX_CUDA(cuStreamBeginCapture, stream_.get(), CU_STREAM_CAPTURE_MODE_RELAXED);
      const bool enqueued = context_->enqueueV3(stream_.get());
      CUgraph raw;
      POROSX_CUDA(cuStreamEndCapture, stream_.get(), &raw);
      const std::shared_ptr<CUgraph_st> recorded(raw, POROSX_DRIVER(cuGraphDestroy));
      require(enqueued, "record the engine");
      remove_overlap(raw);
      CUgraphExecUpdateResultInfo why;
      if (reshaped_ || POROSX_DRIVER(cuGraphExecUpdate)(graph_.get(), raw, &why) != CUDA_SUCCESS) {
        CUgraphExec made;
        POROSX_CUDA(cuGraphInstantiateWithFlags, &made, raw, 0);
        graph_.reset(made, POROSX_DRIVER(cuGraphExecDestroy));
      }
      reshaped_ = moved_ = false;
    }
    POROSX_CUDA(cuGraphLaunch, graph_.get(), stream_.get());
  }

  at::Tensor bind_input(const char* name, const at::Tensor& input) {
    nvinfer1::Dims shape{};
    if (input.scalar_type() != torch_type(engine_->getTensorDataType(name)) || input.dim() > shape.MAX_DIMS) {
      throw std::runtime_error(std::string(name) + " has another type or rank than the engine was built for");
    }
    if (const auto now = context_->getTensorShape(name);
        now.nbDims < 0 || !input.sizes().equals(c10::IntArrayRef(now.d, now.nbDims))) {
      reshaped_ = true;
      shape.nbDims = static_cast<int32_t>(input.dim());
      std::ranges::copy(input.sizes(), shape.d);
      require(context_->setInputShape(name, shape), "use an input's shape");
    }
    const bool is_sizes = engine_->isShapeInferenceIO(name);
    reshaped_ |= is_sizes;
    auto dense = input.to(is_sizes ? at::Device(at::kCPU) : device_).resolve_neg().contiguous();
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
    void* const address = (tensor.numel() ? tensor : dummy_).data_ptr();
    moved_ |= address != context_->getTensorAddress(name);
    require(context_->setTensorAddress(name, address), "bind a tensor");
    return tensor;
  }

  at::Device device_;
  Gpu gpu_;
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
#ifdef TRT_MAJOR_RTX
  std::unique_ptr<nvinfer1::IRuntimeConfig> config_;
#endif
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  std::vector<const char*> inputs_, outputs_;
  at::Tensor dummy_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> handover_;
  std::shared_ptr<CUgraphExec_st> graph_;
  bool serial_ = false, reshaped_ = true, moved_ = true;  // The last two since `graph_` was recorded.
};

}  // namespace

std::unique_ptr<Executable> load_tensorrt(std::string_view plan, at::Device device) {
  const c10::DeviceGuard guard(device);
  return std::make_unique<TensorRt>(plan, device);
}

}  // namespace porosx
