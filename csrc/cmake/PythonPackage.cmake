# Sets the cache variable `result` to the folder of a Python package, unless it is set already.
function(porosx_find_python_package package result)
  if(${result})
    return()
  endif()
  # The usual way to name libtorch to CMake.
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
    if(prefix MATCHES "^(.*/(lib)?${package})(/share/cmake)?/?$")
      set(${result} "${CMAKE_MATCH_1}" CACHE PATH "The folder of ${package}" FORCE)
      return()
    endif()
  endforeach()
  if(Python3_EXECUTABLE AND NOT Python_EXECUTABLE)
    set(Python_EXECUTABLE "${Python3_EXECUTABLE}")
  endif()
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" CACHE PATH "The folder of ${package}" FORCE)
endfunction()
