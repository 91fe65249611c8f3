// The CUDA driver, found at run time, so that the library also loads where there is no GPU.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace porosx::triton {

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

}  // namespace porosx::triton

// Quoting in a second step gives the versioned name that cuda.h maps a function to.
#define POROSX_QUOTED(name) #name
#define POROSX_DRIVER(name)                                                                           \
  [] {                                                                                                \
    static const auto function = reinterpret_cast<decltype(&name)>(entry_point(POROSX_QUOTED(name))); \
    return function;                                                                                  \
  }()
#define POROSX_CUDA(name, ...) check(POROSX_DRIVER(name)(__VA_ARGS__), #name)
