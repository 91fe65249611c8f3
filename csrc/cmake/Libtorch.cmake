# Defines porosx::torch, the libtorch in POROSX_TORCH_ROOT. Torch's own CMake package is passed over because,
# in a CUDA build such as pip's default, it fails without a CUDA toolkit.
if(TARGET porosx::torch)
  return()
endif()
if(NOT EXISTS "${POROSX_TORCH_ROOT}/lib/libtorch_cpu.so")
  message(FATAL_ERROR
    "porosx found no libtorch. Pass -DPython_EXECUTABLE=<a Python that has torch>, "
    "or -DPOROSX_TORCH_ROOT=<the folder that holds torch's include/ and lib/>.")
endif()

add_library(porosx::torch INTERFACE IMPORTED)
target_compile_features(porosx::torch INTERFACE cxx_std_20)
target_include_directories(porosx::torch INTERFACE
  "${POROSX_TORCH_ROOT}/include" "${POROSX_TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(porosx::torch INTERFACE
  "${POROSX_TORCH_ROOT}/lib/libtorch_cpu.so" "${POROSX_TORCH_ROOT}/lib/libc10.so")
# libtorch.so has no symbols of its own. Loading it brings in the CUDA kernels, where the build has them.
target_link_options(porosx::torch INTERFACE
  "LINKER:--push-state,--no-as-needed,${POROSX_TORCH_ROOT}/lib/libtorch.so,--pop-state")
