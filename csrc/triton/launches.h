// A plan's launches, bound to one stream's memory, and the CUDA graphs that are made of them.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <memory>

#include "../driver.h"
#include "copies.h"
#include "plan.h"

namespace porosx::triton {

inline CUdeviceptr address(const at::Tensor& tensor) {
  return reinterpret_cast<CUdeviceptr>(tensor.const_data_ptr());
}

// A step's kernel with its arguments.
struct Launch {
  Launch(const Step& step, const Json& kernel, CUfunction function, const Tensors& buffers)
      : step(step), function(function), threads(kernel[2].integer()), shared_bytes(kernel[3].integer()) {
    for (const auto& argument : step.source["args"].items) {
      if (!argument.has("node") || !argument["node"].is_list) {
        add(terms.emplace_back(argument).number);
        continue;
      }
      const View view(argument);
      const auto start = address(buffers.at(view.buffer)) + view.offset.number;
      view.mapped ? add_map(view, start, kernel[5][maps.size()]) : add(start);
    }
    while (std::ssize(arguments) < kernel[4].integer()) add(0);  // Triton's own.
  }
  Launch(const Launch&) = delete;

  // The driver reads as many bytes as each parameter has, and the low ones come first.
  void add(std::int64_t number) { arguments.push_back(&numbers.emplace_back(number)); }

  void add_map(const View& view, CUdeviceptr start, const Json& layout) {
    const auto shape = view.shape.at({}), strides = view.strides.at({});
    const auto bytes = c10::elementSize(view.dtype);
    const auto block = layout[0].integers();
    std::vector<cuuint64_t> sizes(shape.rbegin(), shape.rend()), steps(strides.rbegin(), strides.rend());
    for (auto& one : steps) one *= bytes;
    const std::vector<cuuint32_t> box(block.rbegin(), block.rend()), ones(box.size(), 1);
    const auto type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    arguments.push_back(&maps.emplace_back());
    POROSX_CUDA(cuTensorMapEncodeTiled, &maps.back(), type, sizes.size(), reinterpret_cast<void*>(start),
                sizes.data(), steps.data() + 1, box.data(), ones.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                static_cast<CUtensorMapSwizzle>(layout[1].integer()), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    for (const auto size : shape) add(size);
    for (const auto stride : strides) add(stride);
  }

  void operator()(const Values& values, CUstream stream) {
    POROSX_CUDA(cuLaunchKernel, function, step.programs.at(values), 1, 1, threads, 1, 1, shared_bytes, stream,
                arguments.data(), nullptr);
  }

  const Step& step;
  CUfunction function;
  unsigned threads, shared_bytes;
  std::vector<Number> terms;  // The arguments that are no tensors.
  std::deque<std::int64_t> numbers;
  std::deque<CUtensorMap> maps;
  std::vector<void*> arguments;
};

// Consecutive launches as one CUDA graph, and the call that follows them, if any.
struct Run {
  // The kernels `before` and `after` the launches must be the same on each call, but for their arguments.
  void replay(const Values& values, double headroom, bool overlap, VaryingLaunches& before,
              VaryingLaunches& after, CUstream stream) {
    const auto suffices = [&](std::size_t at) {
      return launches[at].second->step.programs.at(values) <= grids[at];
    };
    if (!graph || values != fitted) {
      bool fits = graph != nullptr;
      for (std::size_t at = 0; fits && at < launches.size(); ++at) fits = suffices(at);
      if (!fits) build(values, headroom, overlap, before, after);
      fitted = values;
    }
    auto recorded = varying.begin();
    for (auto* some : {&before, &after}) {
      for (auto& launch : *some) {
        auto& [node, last] = *recorded++;
        if (launch == last) continue;
        const auto settings = launch.settings(arguments);
        POROSX_CUDA(cuGraphExecKernelNodeSetParams, graph.get(), node, &settings);
        last = launch;
      }
    }
    POROSX_CUDA(cuGraphLaunch, graph.get(), stream);
  }

  // Node by node, since recording a stream would forbid other threads to synchronise the device.
  void build(const Values& values, double headroom, bool overlap, VaryingLaunches& before,
             VaryingLaunches& after) {
    graph.reset();
    CUgraph raw;
    POROSX_CUDA(cuGraphCreate, &raw, 0);
    definition.reset(raw, POROSX_DRIVER(cuGraphDestroy));
    varying.clear();
    const auto chain = [&](VaryingLaunches& some, std::vector<CUgraphNode> awaited) {
      for (auto& launch : some) {
        const auto settings = launch.settings(arguments);
        auto& node = varying.emplace_back(nullptr, launch).first;
        POROSX_CUDA(cuGraphAddKernelNode, &node, raw, awaited.data(), awaited.size(), &settings);
        awaited = {node};
      }
      return awaited;
    };
    const auto start = chain(before, {});
    std::map<std::int64_t, CUgraphNode> by_step, by_stream;
    auto ends = start;
    grids.resize(launches.size());
    for (std::size_t at = 0; at < launches.size(); ++at) {
      const auto& [index, launch] = launches[at];
      const auto& step = launch->step;
      const auto wanted = std::ceil(step.programs.at(values) * (step.programs.is_formula ? headroom : 1));
      CUDA_KERNEL_NODE_PARAMS settings{};
      settings.func = launch->function;
      settings.gridDimX = grids[at] =
          std::max<std::int64_t>({grids[at], std::int64_t(wanted), step.programs.at(values)});
      settings.blockDimX = launch->threads;
      settings.gridDimY = settings.gridDimZ = settings.blockDimY = settings.blockDimZ = 1;
      settings.sharedMemBytes = launch->shared_bytes;
      settings.kernelParams = launch->arguments.data();
      std::vector<CUgraphNode> awaited;
      for (const auto earlier : step.waits) {
        if (by_step.contains(earlier)) awaited.push_back(by_step[earlier]);
      }
      if (awaited.empty() && !by_stream.contains(step.stream)) awaited = start;
      CUgraphNode node;
      POROSX_CUDA(cuGraphAddKernelNode, &node, raw, awaited.data(), awaited.size(), &settings);
      if (by_stream.contains(step.stream)) {
        CUgraphEdgeData edge{};
        if (overlap && awaited.empty()) {
          edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
          edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
        }
        POROSX_CUDA(cuGraphAddDependencies_v2, raw, &by_stream[step.stream], &node, &edge, 1);
      }
      std::erase_if(ends, [&](auto end) { return std::ranges::count(awaited, end); });
      std::erase(ends, by_stream[step.stream]);
      ends.push_back(by_step[index] = by_stream[step.stream] = node);
    }
    chain(after, ends);
    CUgraphExec made;
    POROSX_CUDA(cuGraphInstantiateWithFlags, &made, raw, 0);
    graph.reset(made, POROSX_DRIVER(cuGraphExecDestroy));
  }

  std::vector<std::pair<std::int64_t, Launch*>> launches;  // Each after its step's number.
  const Step* call = nullptr;
  std::vector<std::int64_t> grids;
  Values fitted;  // The last for which the grids have sufficed.
  std::vector<std::pair<CUgraphNode, VaryingLaunch>> varying;  // As the graph has them now.
  std::vector<void*> arguments;
  std::shared_ptr<CUgraph_st> definition;  // It owns the nodes.
  std::shared_ptr<CUgraphExec_st> graph;
};

}  // namespace porosx::triton
