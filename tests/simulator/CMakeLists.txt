if(NOT SHARDWIRE_WITH_CUDA)
  return()
endif()

# It bears NCCL's name, so the back end finds it as the process's own copy of NCCL.
add_library(simulated_gpus SHARED communicator.cpp machine.cpp memory.cpp nccl.cpp runtime.cpp
            sites.cpp windows.cpp wire.cpp)
set_target_properties(simulated_gpus PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                      CXX_VISIBILITY_PRESET default)
target_include_directories(simulated_gpus PUBLIC ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}
                                                 ${PROJECT_SOURCE_DIR}/src)
target_compile_options(simulated_gpus PRIVATE -O1)
target_link_libraries(simulated_gpus PUBLIC shardwire_cuda_headers -pthread)
target_link_options(simulated_gpus PRIVATE LINKER:-Bsymbolic-functions)
# Unlike a RUNPATH, an RPATH goes before a real NCCL on LD_LIBRARY_PATH.
target_link_options(simulated_gpus INTERFACE LINKER:--disable-new-dtags)

# Link this in place of shardwire_hardware.
add_library(simulator STATIC kernels.cpp)
target_compile_options(simulator PRIVATE -O2 -fno-strict-aliasing)
target_link_libraries(simulator PUBLIC simulated_gpus)

# mutate_waits.py finds a wait by its return address, which takes a line table and a frame for
# each call.
target_compile_options(shardwire_core PRIVATE $<$<NOT:$<CONFIG:Debug,RelWithDebInfo>>:-g1>
                                              -fno-optimize-sibling-calls)

add_library(simulator_suite OBJECT engine_test.cpp fault_test.cpp launch_test.cpp
            message_test.cpp rule_test.cpp simulator_test.cpp step_traffic_test.cpp
            teams_test.cpp traffic_test.cpp two_machines_test.cpp window_test.cpp ../net/hosts.cpp)
target_link_libraries(simulator_suite PUBLIC test_support shardwire_cuda_headers)
sw_reuse_test_headers(simulator_suite)
set(suites simulator_suite cuda_suite conformance_suite)
sw_add_test(cuda_sim_test LIBRARIES ${suites} HARDWARE simulator NAME cuda-sim LABELS cuda-sim WHOLE
            TIMEOUT 1200)
sw_run_tests(cuda_sim_test NAME cuda-sim-large FILTER Large* LABELS cuda-sim)

add_test(NAME cuda-sim/seeds COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/seeds.sh $<TARGET_FILE:cuda_sim_test>)
add_test(NAME cuda-sim/mutate-waits
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/mutate_waits.py $<TARGET_FILE:cuda_sim_test>)
set_tests_properties(cuda-sim/seeds cuda-sim/mutate-waits PROPERTIES LABELS cuda-sim TIMEOUT 3600
                     COST 150)

# The back end's line coverage. Its counted objects go before the archive's.
file(GLOB back_end ${PROJECT_SOURCE_DIR}/src/device/cuda/*.cpp ${PROJECT_SOURCE_DIR}/src/comm/transports/nccl/*.cpp)
add_library(counted_back_end OBJECT EXCLUDE_FROM_ALL ${back_end} kernels.cpp)
set_target_properties(counted_back_end PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(counted_back_end PRIVATE --coverage)
target_link_libraries(counted_back_end PUBLIC shardwire_core simulated_gpus)
add_executable(counted_sim_test EXCLUDE_FROM_ALL)
target_link_libraries(counted_sim_test PRIVATE counted_back_end ${suites} --coverage)
add_custom_target(cuda_coverage COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/line_coverage.py
                  $<TARGET_FILE:counted_sim_test> "$<TARGET_OBJECTS:counted_back_end>"
                  DEPENDS counted_sim_test COMMAND_EXPAND_LISTS USES_TERMINAL)
