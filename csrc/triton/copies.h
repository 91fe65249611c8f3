// Kernels whose arguments differ from call to call. They are nodes of the call's CUDA graph, since updating a
// node costs the host far less than a launch beside the graph.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "../driver.h"

namespace porosx::triton {

// Those of porosx/cuda/copies.py.
inline constexpr char kCopyKernels[] =
#include "copies.ptx.h"
    ;

struct VaryingLaunch {
  bool operator==(const VaryingLaunch&) const = default;

  // The result points into this launch and into `arguments`.
  CUDA_KERNEL_NODE_PARAMS settings(std::vector<void*>& arguments) {
    arguments.clear();
    for (auto& number : numbers) arguments.push_back(&number);
    CUDA_KERNEL_NODE_PARAMS found{};
    found.func = function;
    found.gridDimX = blocks;
    found.gridDimY = rows;
    found.blockDimX = threads;
    found.gridDimZ = found.blockDimY = found.blockDimZ = 1;
    found.sharedMemBytes = shared_bytes;
    found.kernelParams = arguments.data();
    return found;
  }

  void operator()(CUstream stream) {
    std::vector<void*> arguments;
    POROSX_CUDA(cuLaunchKernel, function, blocks, rows, 1, threads, 1, 1, shared_bytes, stream,
                settings(arguments).kernelParams, nullptr);
  }

  CUfunction function;
  unsigned blocks, rows, threads, shared_bytes;
  std::vector<std::int64_t> numbers;  // One for each parameter, or all in the only one.
};

using VaryingLaunches = std::vector<VaryingLaunch>;

// Adds a row to the last launch of `kernel`, or a launch.
inline void add_copy(VaryingLaunches& launches, CUfunction kernel, CUdeviceptr target, CUdeviceptr source,
                     std::size_t bytes) {
  constexpr unsigned kRows = 8, kThreads = 256, kMostBlocks = 2048, kWord = 16;
  if (launches.empty() || launches.back().function != kernel || launches.back().rows == kRows) {
    launches.push_back({kernel, 1, 0, kThreads, 0, std::vector<std::int64_t>(3 * kRows)});
  }
  auto& launch = launches.back();
  auto* row = &launch.numbers[3 * launch.rows++];
  row[0] = target;
  row[1] = source;
  row[2] = bytes;
  launch.blocks = std::clamp<std::size_t>(bytes / (kThreads * kWord) + 1, launch.blocks, kMostBlocks);
}

}  // namespace porosx::triton
