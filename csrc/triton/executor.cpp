// Launch plans on the caller's CUDA stream, as porosx/engines/triton/dynamic.py runs them.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "../engine.h"
#include "launches.h"

namespace porosx::triton {
namespace {

constexpr int kLevelsPerOctave = 2, kDefaultSharedBytes = 48 << 10, kAlignment = 16;
// So many shapes that recur so often get graphs with no surplus blocks.
constexpr std::size_t kMostExact = 8, kRecurs = 3, kMostCounted = 4096;

// The memory and the graphs of one stream. Every launch stays the same, so inputs and outputs are copied,
// unless the size table has their addresses.
class Session {
 public:
  Session(const Plan& plan, const std::vector<CUfunction>& functions, CUfunction copy, const Tensors& inputs,
          at::Device device)
      : plan_(plan), copy_(copy), overlap_(plan.data["target"][0].integer() >= Gpu::kHopper) {
    const auto allocate = [&](std::int64_t bytes) {
      return at::empty({(bytes / kAlignment + 1) * kAlignment}, at::TensorOptions(device).dtype(at::kByte));
    };
    buffers_.push_back(allocate(plan.data["arena_bytes"].integer()));
    for (const auto& input : plan.range ? Tensors{} : inputs) {
      buffers_.push_back(allocate(input.nbytes()));
      shapes_.push_back(input.sizes().vec());
    }
    buffers_.insert(buffers_.end(), plan.constants.begin(), plan.constants.end());
    const auto place = [&](const View& view) {  // Outside the arena it is all of its buffer, and dense.
      buffers_.resize(std::max(buffers_.size(), view.buffer + 1));
      if (buffers_[view.buffer].defined()) return;
      buffers_[view.buffer] =
          allocate(c10::multiply_integers(view.shape.at({})) * c10::elementSize(view.dtype));
    };
    if (!plan.range) std::ranges::for_each(plan.outputs, place);
    for (const auto& step : plan.steps) {
      for (const auto& result : step.results) {
        if (result && !plan.range) place(*result);
      }
    }
    const auto is_addressed = [&](const std::optional<View>& view) {
      return view && view->buffer >= buffers_.size();
    };
    addressed_ = plan.range && (std::ranges::any_of(plan.range->inputs, is_addressed) ||
                                std::ranges::any_of(plan.outputs, is_addressed));
    for (std::size_t index = 0; index < plan.steps.size(); ++index) {
      const auto& step = plan.steps[index];
      if (step.kernel < 0) continue;
      launches_.try_emplace(index, step, plan.data["kernels"][step.kernel], functions.at(step.kernel),
                            buffers_);
    }
  }

  Tensors run(const Tensors& inputs, CUstream stream) {
    const std::lock_guard lock(mutex_);
    evaluate(inputs);
    const auto extended = addressed_ ? with_addressed(inputs, values_) : Tensors{};
    const auto& buffers = addressed_ ? extended : buffers_;
    VaryingLaunches before, after, none;
    if (plan_.range) before.push_back(size_writer(buffers));
    const auto held = copy_in(inputs, before);
    Tensors outputs;
    for (const auto& view : plan_.outputs) {
      if (view.buffer >= buffers_.size()) {
        outputs.push_back(view.in(buffers, values_));
        continue;
      }
      // at::empty would spend longer in the dispatcher than in the allocator.
      const auto& output = outputs.emplace_back(
          at::detail::empty_generic(view.shape.at(values_), buffers_[0].storage().allocator(),
                                    c10::DispatchKeySet(c10::DispatchKey::CUDA), view.dtype, std::nullopt));
      add_copy(after, copy_, address(output), start_of(view, values_), output.nbytes());
    }
    CUstreamCaptureStatus capturing;
    POROSX_CUDA(cuStreamIsCapturing, stream, &capturing);
    const auto [work, headroom] = choose_work();
    for (auto& run : *work) {
      auto &first = &run == &work->front() ? before : none, &last = &run == &work->back() ? after : none;
      if (capturing != CU_STREAM_CAPTURE_STATUS_NONE) {
        for (auto& launch : first) launch(stream);
        for (const auto& [index, launch] : run.launches) (*launch)(values_, stream);
        for (auto& launch : last) launch(stream);
      } else if (!run.launches.empty() || !first.empty() || !last.empty()) {
        run.replay(values_, headroom, overlap_, first, last, stream);
      }
      if (run.call) call_aten(*run.call, buffers, values_);
    }
    return outputs;
  }

 private:
  // The plan's formulas, unless the shapes are those of the last call.
  void evaluate(const Tensors& inputs) {
    const auto has_shape = [](const auto& input, const auto& shape) { return input.sizes().equals(shape); };
    if (!shapes_.empty() && std::ranges::equal(inputs, shapes_, has_shape)) return;
    if (!plan_.range) {
      if (inputs.empty()) return;
      throw std::runtime_error("an input has another shape than the plan is for");
    }
    shapes_.clear();
    exact_now_ = nullptr;
    values_ = plan_.range->evaluate(inputs, volume_);
    for (const auto& input : inputs) shapes_.push_back(input.sizes().vec());
  }

  VaryingLaunch size_writer(const Tensors& buffers) const {
    const auto& writer = launches_.at(0);
    std::vector<std::int64_t> numbers(writer.numbers.begin(), writer.numbers.end());
    for (std::size_t at = 0; at < writer.terms.size(); ++at) numbers[1 + at] = writer.terms[at].at(values_);
    auto half = 1 + writer.terms.size() - 2 * (buffers.size() - buffers_.size());
    for (std::size_t at = buffers_.size(); at < buffers.size(); ++at) {
      numbers[half++] = address(buffers[at]);
      numbers[half++] = address(buffers[at]) >> 32;
    }
    return {writer.function, 1, 1, writer.threads, writer.shared_bytes, std::move(numbers)};
  }

  CUdeviceptr start_of(const View& view, const Values& values) const {
    return address(buffers_.at(view.buffer)) + view.offset.at(values);
  }

  // All buffers, with those of this call. An input that the plan updates is a copy, as the caller keeps it.
  Tensors with_addressed(const Tensors& inputs, const Values& values) const {
    auto buffers = buffers_;
    const auto is_new = [&](const View& view) {
      buffers.resize(std::max(buffers.size(), view.buffer + 1));
      return !buffers[view.buffer].defined();
    };
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const auto& view = plan_.range->inputs.at(index);
      if (!view || !is_new(*view)) continue;
      auto dense = checked(inputs[index]);
      const bool updated = std::ranges::count(plan_.outputs, view->buffer, &View::buffer);
      if (updated || dense.storage_offset() || address(dense) % kAlignment) dense = dense.clone();
      buffers[view->buffer] = dense.flatten().view(at::kByte);
    }
    for (const auto& view : plan_.outputs) {
      if (!is_new(view)) continue;
      const auto bytes = c10::multiply_integers(view.shape.at(values)) * c10::elementSize(view.dtype);
      buffers[view.buffer] = at::empty({std::int64_t(bytes)}, buffers_[0].options());
    }
    return buffers;
  }

  at::Tensor checked(const at::Tensor& input) const {
    if (input.device() != buffers_[0].device()) {
      throw std::runtime_error("an input is on another device than the plan is for");
    }
    if (input.is_contiguous() && !input.is_conj() && !input.is_neg()) return input;
    return input.resolve_conj().resolve_neg().contiguous();
  }

  // Returns the copies' sources, which must outlive their launch.
  Tensors copy_in(const Tensors& inputs, VaryingLaunches& launches) const {
    Tensors sources;
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const auto* view = plan_.range ? &plan_.range->inputs.at(index) : nullptr;
      if (view && (!*view || (*view)->buffer >= buffers_.size())) continue;
      const auto& dense = sources.emplace_back(checked(inputs[index]));
      const auto target = view ? start_of(**view, values_) : address(buffers_[1 + index]);
      add_copy(launches, copy_, target, address(dense), dense.nbytes());
    }
    return sources;
  }

  // The graphs for the current shapes, and by how much new ones must exceed those shapes' grids.
  std::pair<std::vector<Run>*, double> choose_work() {
    if (exact_now_) return {exact_now_, 1};
    const int level = std::ceil(kLevelsPerOctave * std::log2(volume_));
    if (calls_.size() == kMostCounted) calls_.clear();
    if (!plan_.range || exact_.contains(values_) ||
        (exact_.size() < kMostExact && ++calls_[values_] >= kRecurs)) {
      return {exact_now_ = &filled(exact_[values_], level), 1};
    }
    return {&filled(levels_[level], level), std::exp2(double(level) / kLevelsPerOctave) / volume_};
  }

  // With the tiles that were timed nearest to the level.
  std::vector<Run>& filled(std::vector<Run>& work, int level) {
    if (!work.empty()) return work;
    const auto volumes = plan_.range ? plan_.range->volumes : std::vector<std::int64_t>{1};
    const auto distance = [&](std::int64_t one) {
      return std::abs(std::log2(one) - (level - 0.5) / kLevelsPerOctave);
    };
    const auto tier = std::ranges::min_element(volumes, {}, distance) - volumes.begin();
    work.emplace_back();
    for (std::size_t index = plan_.range ? 1 : 0; index < plan_.steps.size(); ++index) {
      const auto& step = plan_.steps[index];
      if (!step.tiers.empty() && !std::ranges::count(step.tiers, tier)) continue;
      if (step.kernel >= 0) {
        work.back().launches.emplace_back(index, &launches_.at(index));
      } else {
        work.back().call = &step;
        work.emplace_back();
      }
    }
    return work;
  }

  const Plan& plan_;
  CUfunction copy_;
  bool overlap_, addressed_ = false;
  Values values_;
  double volume_ = 1;
  Tensors buffers_;
  std::vector<std::vector<std::int64_t>> shapes_;
  std::map<std::size_t, Launch> launches_;
  std::map<int, std::vector<Run>> levels_;
  std::map<Values, std::vector<Run>> exact_;
  std::map<Values, std::size_t> calls_;
  std::vector<Run>* exact_now_ = nullptr;
  std::mutex mutex_;
};

class Triton final : public Executable {
 public:
  Triton(std::string_view bytes, at::Device device)
      : plan_(bytes, device), device_(device), gpu_(device.index()) {
    if (const auto wanted = plan_.data["target"][0].integer(); wanted != gpu_.capability) {
      throw std::runtime_error(
          c10::str("its kernels are for sm_", wanted, ", and this GPU is sm_", gpu_.capability));
    }
    copy_ = load(kCopyKernels, "porosx_copy");
    for (const auto& cubin : plan_.cubins) {
      const auto& kernel = plan_.data["kernels"][functions_.size()];
      const auto function = functions_.emplace_back(load(cubin.data(), kernel[0].text().c_str()));
      if (const auto shared = kernel[3].integer(); shared > kDefaultSharedBytes) {
        POROSX_CUDA(cuFuncSetCacheConfig, function, CU_FUNC_CACHE_PREFER_SHARED);
        POROSX_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
      }
    }
  }

  // Its kernels and memory may still be in use on any stream.
  ~Triton() override { c10::impl::VirtualGuardImpl(device_.type()).synchronizeDevice(device_.index()); }

  Tensors run(const Tensors& inputs) override {
    const c10::DeviceGuard guard(device_);
    gpu_.make_current();
    const auto stream = current_stream(device_.index());
    std::unique_lock lock(mutex_);
    auto found = sessions_.find(stream);
    if (found == sessions_.end()) {
      const c10::InferenceMode writable(false);  // Later calls write to its buffers, in any mode.
      found = sessions_.try_emplace(stream, plan_, functions_, copy_, inputs, device_).first;
    }
    lock.unlock();
    return found->second.run(inputs, stream);
  }

 private:
  CUfunction load(const char* image, const char* name) {
    CUmodule module;
    POROSX_CUDA(cuModuleLoadData, &module, image);
    modules_.emplace_back(module, POROSX_DRIVER(cuModuleUnload));
    CUfunction function;
    POROSX_CUDA(cuModuleGetFunction, &function, module, name);
    return function;
  }

  Plan plan_;
  at::Device device_;
  Gpu gpu_;
  CUfunction copy_;
  std::vector<std::shared_ptr<CUmod_st>> modules_;
  std::vector<CUfunction> functions_;
  std::map<CUstream, Session> sessions_;
  std::mutex mutex_;
};

}  // namespace
}  // namespace porosx::triton

std::unique_ptr<porosx::Executable> porosx::load_triton(std::string_view plan, at::Device device) {
  const c10::DeviceGuard guard(device);
  return std::make_unique<triton::Triton>(plan, device);
}
