# Builds the kernels with zig's Clang, for the target in ZIG_TARGET: x86_64-windows-gnu, aarch64-linux-gnu.2.28 or aarch64-macos.11.0.
# zig comes from the `ziglang` package of the Python in ZIG_PYTHON, or else of the first on the path.
set(target "$ENV{ZIG_TARGET}")
if(NOT target)
  set(target x86_64-windows-gnu)
endif()
set(python "$ENV{ZIG_PYTHON}")
if(NOT python)
  set(python python)
endif()
execute_process(COMMAND "${python}" -c "import ziglang; print(ziglang.__path__[0].replace(chr(92), '/'), end='')"
                OUTPUT_VARIABLE home COMMAND_ERROR_IS_FATAL ANY)
find_program(zig zig PATHS "${home}" NO_DEFAULT_PATH REQUIRED)

string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR "${target}")
if(target MATCHES windows)
  set(CMAKE_SYSTEM_NAME Windows)
elseif(target MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL true) # nothing links against the library, so it needs no name
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()
set(CMAKE_C_COMPILER "${zig}" cc -target ${target})
set(ARM_TARGET -mcpu=generic+v8_2a) # zig's spelling
set(CMAKE_RC_COMPILER "${zig}") # CMake wants one for Windows, and nothing uses it
set(CMAKE_C_FLAGS_INIT -g0)
set(CMAKE_MODULE_LINKER_FLAGS_INIT -s)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
