# The MPI back end is a module of its own, which the library loads under a launcher; see comm/transport.h.
file(RELATIVE_PATH libraries_from_programs ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_source_files_properties(comm/transport.c PROPERTIES
  COMPILE_DEFINITIONS TG_LIBRARIES_FROM_PROGRAMS="${libraries_from_programs}")

if(TEGULA_MPI AND NOT CMAKE_CROSSCOMPILING)
  find_package(MPI 3.0 COMPONENTS C QUIET)
endif()
if(NOT TARGET MPI::MPI_C)
  message(STATUS "Building without MPI: Tegula will run in one process only")
  file(REMOVE ${PROJECT_BINARY_DIR}/libtegula_mpi.so)
  return()
endif()

add_library(tegula_mpi MODULE comm/mpi/transport.c)
target_link_libraries(tegula_mpi PRIVATE tegula_options MPI::MPI_C)
set_target_properties(tegula_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(tegula tegula_mpi)
add_dependencies(tegula_static tegula_mpi)
