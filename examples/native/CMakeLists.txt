# pip install float-array pybind11 nanobind
# cmake -S examples/native -B build && cmake --build build
# PYTHONPATH=build python examples/native/run.py
cmake_minimum_required(VERSION 3.18)
project(float_array_examples C CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

function(ask_python variable module call)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ${module}; print(${module}.${call})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(FLOAT_ARRAY_INCLUDE float_array "get_include()")
ask_python(pybind11_DIR pybind11 "get_cmake_dir()")
ask_python(nanobind_DIR nanobind "cmake_dir()")
find_package(pybind11 CONFIG REQUIRED)
find_package(nanobind CONFIG REQUIRED)

pybind11_add_module(mlp_pybind11 mlp_pybind11.cpp)
nanobind_add_module(mlp_nanobind mlp_nanobind.cpp)
Python_add_library(ramp MODULE WITH_SOABI ramp.c ramp_module.c)

foreach(target mlp_pybind11 mlp_nanobind ramp)
  target_include_directories(${target} PRIVATE "${FLOAT_ARRAY_INCLUDE}")
  target_link_libraries(${target} PRIVATE Threads::Threads)
endforeach()
