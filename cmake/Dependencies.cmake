find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.1)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(LIBDEFLATE REQUIRED IMPORTED_TARGET libdeflate)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET libprotobuf-c)
set(tegula_libraries Threads::Threads ZLIB::ZLIB PkgConfig::HWLOC PkgConfig::JANSSON PkgConfig::LIBZIP
  PkgConfig::LIBDEFLATE PkgConfig::PROTOBUF_C ${CMAKE_DL_LIBS} m)

# libcsv and libunistring are under the LGPL, so only their shared libraries will do.
function(tegula_find_shared name library header)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${name}_LIBRARY ${CMAKE_SHARED_LIBRARY_PREFIX}${library}${CMAKE_SHARED_LIBRARY_SUFFIX} REQUIRED)
  add_library(${name}::${name} SHARED IMPORTED)
  set_target_properties(${name}::${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()
tegula_find_shared(CSV csv csv.h)
tegula_find_shared(UNISTRING unistring unistr.h)
list(APPEND tegula_libraries CSV::CSV UNISTRING::UNISTRING)

# FP16 is headers alone.
find_path(FP16_INCLUDE_DIR fp16.h REQUIRED)
target_include_directories(tegula_options SYSTEM INTERFACE ${FP16_INCLUDE_DIR})
