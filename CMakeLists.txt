# The C++ runtime; see docs/cpp.md. The Python package does not need it.
cmake_minimum_required(VERSION 3.24)
project(porosx VERSION 0.1.0 LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(POROSX_WITH_OPENVINO "Run ONNX segments on OpenVINO, if it is found" ON)
option(POROSX_WITH_TRITON "Run the launch plans of Triton segments, if cuda.h is found" ON)
option(POROSX_WITH_TENSORRT "Run TensorRT segments, if its SDK and CUDA's are found" ON)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

include(csrc/cmake/PythonPackage.cmake)
porosx_find_python_package(torch POROSX_TORCH_ROOT)
include(csrc/cmake/Libtorch.cmake)

# libtorch and OpenVINO stay inside their Python packages, so what is installed must remember where they are.
# They are named outright: the link path leaves out whatever is inside the checkout, as .venv is.
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" "${POROSX_TORCH_ROOT}/lib")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

add_library(porosx_runtime SHARED csrc/file.cpp csrc/operator.cpp csrc/sha256.cpp)
add_library(porosx::runtime ALIAS porosx_runtime)
set_target_properties(porosx_runtime PROPERTIES EXPORT_NAME runtime)
target_include_directories(porosx_runtime PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(porosx_runtime PUBLIC porosx::torch)
target_compile_options(porosx_runtime PRIVATE -Wall -Wextra)
# A program that only calls torch::jit::load names no symbol of the runtime, and the linker would drop it.
target_link_options(porosx_runtime INTERFACE
  "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:porosx::runtime>,--pop-state")

if(POROSX_WITH_OPENVINO)
  porosx_find_python_package(openvino POROSX_OPENVINO_ROOT)
  find_package(OpenVINO QUIET COMPONENTS Runtime ONNX HINTS "${POROSX_OPENVINO_ROOT}/cmake")
  if(OpenVINO_FOUND)
    target_sources(porosx_runtime PRIVATE csrc/openvino.cpp)
    target_compile_definitions(porosx_runtime PRIVATE POROSX_OPENVINO)
    target_link_libraries(porosx_runtime PRIVATE openvino::runtime)
    set_property(TARGET porosx_runtime APPEND PROPERTY INSTALL_RPATH "$<TARGET_FILE_DIR:openvino::runtime>")
    message(STATUS "porosx: ONNX segments run on OpenVINO ${OpenVINO_VERSION}")
  else()
    message(STATUS "porosx: ONNX segments run in PyTorch; `pip install openvino` or set OpenVINO_DIR")
  endif()
endif()

if(POROSX_WITH_TRITON)
  # A CUDA build of torch installs the header beside it.
  file(GLOB beside_torch "${POROSX_TORCH_ROOT}/../nvidia/*/include")
  find_path(POROSX_CUDA_INCLUDE_DIR cuda.h HINTS ${beside_torch} ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
  if(POROSX_CUDA_INCLUDE_DIR)
    target_sources(porosx_runtime PRIVATE
      csrc/triton/aten_call.cpp csrc/triton/executor.cpp csrc/triton/plan.cpp csrc/triton/syntax.cpp)
    target_compile_definitions(porosx_runtime PRIVATE POROSX_TRITON)
    file(READ porosx/cuda/copies.ptx ptx)
    file(CONFIGURE OUTPUT generated/copies.ptx.h CONTENT [[R"ptx(@ptx@)ptx"]] @ONLY)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS porosx/cuda/copies.ptx)
    target_include_directories(porosx_runtime PRIVATE ${PROJECT_BINARY_DIR}/generated)
    target_include_directories(porosx_runtime SYSTEM PRIVATE ${POROSX_CUDA_INCLUDE_DIR})
    target_link_libraries(porosx_runtime PRIVATE ${CMAKE_DL_LIBS})
    message(STATUS "porosx: Triton segments run on the CUDA driver")
  else()
    message(STATUS "porosx: Triton segments run in PyTorch; they need cuda.h, in POROSX_CUDA_INCLUDE_DIR")
  endif()
endif()

if(POROSX_WITH_TENSORRT)
  find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TensorRT_ROOT} ENV TensorRT_ROOT PATH_SUFFIXES include)
  find_library(TensorRT_LIBRARY NAMES nvinfer tensorrt_rtx NAMES_PER_DIR
    HINTS ${TensorRT_ROOT} ENV TensorRT_ROOT PATH_SUFFIXES lib lib64)
  if(TensorRT_INCLUDE_DIR AND TensorRT_LIBRARY)
    find_package(CUDAToolkit QUIET)
  endif()
  if(TensorRT_INCLUDE_DIR AND TensorRT_LIBRARY AND CUDAToolkit_FOUND)
    target_sources(porosx_runtime PRIVATE csrc/tensorrt.cpp)
    target_compile_definitions(porosx_runtime PRIVATE POROSX_TENSORRT)
    target_include_directories(porosx_runtime SYSTEM PRIVATE ${TensorRT_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
    target_link_libraries(porosx_runtime PRIVATE ${TensorRT_LIBRARY} ${CMAKE_DL_LIBS})
    message(STATUS "porosx: TensorRT segments run on ${TensorRT_LIBRARY}")
  else()
    message(STATUS "porosx: TensorRT segments run in PyTorch; they need TensorRT_ROOT and the CUDA toolkit")
  endif()
endif()

add_executable(porosx-run csrc/run.cpp)
target_link_libraries(porosx-run PRIVATE porosx::runtime)
target_compile_options(porosx-run PRIVATE -Wall -Wextra)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/porosx)
configure_file(csrc/cmake/porosxConfig.cmake.in package/porosxConfig.cmake @ONLY)
write_basic_package_version_file(package/porosxConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS porosx_runtime EXPORT porosxTargets)
install(TARGETS porosx-run)
install(DIRECTORY csrc/include/ TYPE INCLUDE)
install(EXPORT porosxTargets NAMESPACE porosx:: DESTINATION ${package_dir})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
install(FILES csrc/cmake/Libtorch.cmake DESTINATION ${package_dir})
