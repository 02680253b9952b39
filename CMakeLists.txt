cmake_minimum_required(VERSION 3.26)
project(logitpack LANGUAGES C)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)

python_add_library(_planner MODULE USE_SABI 3.11 WITH_SOABI
  kernels/planner/module.c kernels/planner/plan.c kernels/planner/prefix_cache.c
  kernels/planner/shards.c)
target_link_libraries(_planner PRIVATE m)
install(TARGETS _planner DESTINATION logitpack/engine)

# The CPU kernels are optional: without them, the torch back end uses PyTorch's.
find_package(OpenMP COMPONENTS C)
if(OpenMP_C_FOUND AND CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_C_COMPILER_VERSION VERSION_GREATER 10
    AND CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(flags_avx2 -mavx2 -mfma -mf16c -mprfchw)
  # The BF16 and VNNI instructions run only after a check that the processor has them.
  set(flags_avx512 ${flags_avx2} -DKERNELS_AVX512
    -mavx512f -mavx512dq -mavx512vl -mavx512bw -mavx512bf16 -mavx512vnni)
  file(GLOB kernel_sources kernels/cpu/*.c)
  foreach(isa avx2 avx512)
    python_add_library(_kernels_${isa} MODULE USE_SABI 3.11 WITH_SOABI ${kernel_sources})
    target_compile_options(_kernels_${isa} PRIVATE -ffp-contract=fast ${flags_${isa}})
    target_compile_definitions(_kernels_${isa} PRIVATE MODULE_INIT=PyInit__kernels_${isa})
    # GCC's OpenMP library is the one that PyTorch loads, so both use the same threads.
    target_link_libraries(_kernels_${isa} PRIVATE OpenMP::OpenMP_C m)
    install(TARGETS _kernels_${isa} DESTINATION logitpack/backends/torch)
  endforeach()
endif()
