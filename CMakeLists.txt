cmake_minimum_required(VERSION 3.26)
project(logitpack LANGUAGES C)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)

python_add_library(_scheduler MODULE USE_SABI 3.11 WITH_SOABI
  kernels/scheduler/module.c kernels/scheduler/plan.c kernels/scheduler/sort.c)
install(TARGETS _scheduler DESTINATION logitpack/scheduling)
