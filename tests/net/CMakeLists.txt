set(sources protocol_test.cpp rendezvous_test.cpp roll_call_test.cpp trace_test.cpp
            waiting_test.cpp)
if(SHARDWIRE_WITH_UCX)
  list(APPEND sources hosts.cpp hosts_test.cpp ucx_test.cpp)
endif()
sw_add_test(net_test SOURCES ${sources} LABELS net)

if(SHARDWIRE_WITH_UCX AND SHARDWIRE_PROGRAMS)
  target_sources(net_test PRIVATE many_ranks_test.cpp)
  set_source_files_properties(many_ranks_test.cpp PROPERTIES COMPILE_DEFINITIONS
                                                  BUILD_FOLDER="${PROJECT_BINARY_DIR}")
  add_dependencies(net_test byte_lm)
endif()

if(SHARDWIRE_WITH_UCX AND TARGET conformance_test)
  sw_run_tests(conformance_test NAME ucx LABELS ucx ENVIRONMENT SHARDWIRE_TRANSPORT=ucx)
  sw_run_tests(comm_test NAME ucx_comm LABELS ucx ENVIRONMENT SHARDWIRE_TRANSPORT=ucx
               FILTER "*Rank.*:RankThat*:Abort*:CancelWord*:Forked*:Gradient*:HostCh*:Labels*:Streams*")
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Fuzz.cmake)
set(src ${PROJECT_SOURCE_DIR}/src)
sw_add_fuzzer(frame_fuzzer RUNS 10000 LIBRARIES -lsodium
              SOURCES frame_fuzzer.cpp ${src}/comm/meeting/frame.cpp ${src}/comm/meeting/handshake.cpp
                      ${src}/base/error.cpp)

if(SHARDWIRE_WITH_UCX)
  target_sources(net_test PRIVATE levels_test.cpp)
endif()
if(TARGET conformance_test)
  # Machines of 2 + 1 and 2 + 2 ranks, and ranks that are dealt to two machines in turn.
  set(four "*Collectives.*/4:*Messages.*/4")
  sw_run_tests(conformance_test NAME two_levels LABELS net WHOLE
               ENVIRONMENT SHARDWIRE_TRANSPORT=tcp SHARDWIRE_TEST_MACHINES=aabb
               FILTER "${four}:*Collectives.*/3:Message.*:Mismatch.*:Refusal.*:Abort.*:Split.*")
  sw_run_tests(conformance_test NAME two_levels_cyclic LABELS net WHOLE
               ENVIRONMENT SHARDWIRE_TRANSPORT=tcp SHARDWIRE_TEST_MACHINES=ab
               FILTER "${four}:Mismatch.*:Split.*:Ranks/Paths.*/3")
endif()
