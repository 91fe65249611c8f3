// The CUDA driver, found at run time, so that the library also loads where there is no GPU.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace porosx {

inline void* entry_point(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("there is no NVIDIA driver that has ") + name);
  return function;
}

inline void check(CUresult status, const char* name) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  reinterpret_cast<decltype(&cuGetErrorString)>(entry_point("cuGetErrorString"))(status, &text);
  throw std::runtime_error(std::string(name) + " failed: " + (text ? text : std::to_string(status)));
}

// libtorch's own way to ask needs the headers of the CUDA toolkit.
inline CUstream current_stream(int device) {
  static const auto get = reinterpret_cast<std::int32_t (*)(std::int32_t, CUstream*)>(
      dlsym(RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  CUstream stream = nullptr;
  if (!get || get(device, &stream)) throw std::runtime_error("this libtorch has no CUDA streams");
  return stream;
}

}  // namespace porosx

// Quoting in a second step gives the versioned name that cuda.h maps a function to.
#define POROSX_QUOTED(name) #name
#define POROSX_DRIVER(name)                                                                           \
  [] {                                                                                                \
    static const auto function = reinterpret_cast<decltype(&name)>(entry_point(POROSX_QUOTED(name))); \
    return function;                                                                                  \
  }()
#define POROSX_CUDA(name, ...) check(POROSX_DRIVER(name)(__VA_ARGS__), #name)

namespace porosx {

struct Gpu {
  explicit Gpu(int index) {
    CUdevice gpu;
    POROSX_CUDA(cuDeviceGet, &gpu, index);
    int major, minor;
    POROSX_CUDA(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu);
    POROSX_CUDA(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu);
    capability = 10 * major + minor;
    POROSX_CUDA(cuDevicePrimaryCtxRetain, &context, gpu);
    make_current();
  }

  // A new thread has no context.
  void make_current() const { POROSX_CUDA(cuCtxSetCurrent, context); }

  static constexpr int kHopper = 90;
  int capability;
  CUcontext context;
};

}  // namespace porosx
