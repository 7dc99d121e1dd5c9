cmake_minimum_required(VERSION 3.18)
project(stillshape NONE)

include(CheckLanguage)
check_language(C)
if(NOT CMAKE_C_COMPILER)
  message(FATAL_ERROR "Stillshape builds its kernels from source and found no C compiler. Install GCC or Clang "
                      "(Debian, Ubuntu: apt install build-essential; macOS: xcode-select --install), or set CC.")
endif()
enable_language(C)
if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Stillshape's kernels need GCC or Clang, not ${CMAKE_C_COMPILER_ID}. On Windows, use WSL.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
option(STILLSHAPE_WERROR "Treat compiler warnings as errors" OFF)

file(GLOB sources CONFIGURE_DEPENDS kernels/*.c kernels/operators/*.c kernels/isa/*.c)
add_library(stillshape_kernels MODULE ${sources})
set_target_properties(stillshape_kernels PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden SUFFIX ".so")
target_include_directories(stillshape_kernels PRIVATE kernels)
target_link_libraries(stillshape_kernels PRIVATE m)
# The compiler must not fuse multiplications and additions by itself: bit-identical results need one fixed rounding.
target_compile_options(stillshape_kernels PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow
                       $<$<BOOL:${STILLSHAPE_WERROR}>:-Werror>)

# Only these files may use more than the baseline instruction set. Each compiles to nothing on other processors.
set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c -mpopcnt -mbmi -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  set_source_files_properties(kernels/isa/avx2.c PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(kernels/isa/avx512.c PROPERTIES COMPILE_OPTIONS "${avx512}")
  set_source_files_properties(kernels/isa/avx512_vbmi2.c PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512vbmi2")
elseif(processor MATCHES "^(aarch64|arm64)$")
  set_source_files_properties(kernels/isa/neon.c PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()

install(TARGETS stillshape_kernels LIBRARY DESTINATION stillshape)
