# Compiler settings that every target of the project shares.
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(tegula_options INTERFACE)
target_include_directories(tegula_options INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tegula_options INTERFACE _GNU_SOURCE TG_VERSION_STRING="${PROJECT_VERSION}")
# A contracted multiply-add rounds differently, and whether the compiler contracts one depends on the loop
# around it. Kernels ask for each FMA, so that results are the same bit for bit.
target_compile_options(tegula_options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra)
# A parent project that chose no build type would otherwise get kernels that are not optimised at all.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  separate_arguments(release_flags UNIX_COMMAND "${CMAKE_C_FLAGS_RELEASE}")
  target_compile_options(tegula_options INTERFACE ${release_flags})
endif()
if(TEGULA_WERROR)
  target_compile_options(tegula_options INTERFACE -Werror)
endif()
if(TEGULA_SANITIZE)
  target_compile_definitions(tegula_options INTERFACE TG_SANITIZED)
  target_compile_options(tegula_options INTERFACE
    -fsanitize=${TEGULA_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  target_link_options(tegula_options INTERFACE -fsanitize=${TEGULA_SANITIZE})
endif()
