sw_add_test(net_test LABELS net
            SOURCES connecting_test.cpp hosts.cpp hosts_test.cpp levels_test.cpp network_test.cpp
                    protocol_test.cpp rendezvous_test.cpp roll_call_test.cpp silence_test.cpp
                    tcp_test.cpp trace_test.cpp waiting_test.cpp)

if(SHARDWIRE_WITH_UCX)
  target_sources(net_test PRIVATE ucx_test.cpp)
endif()

if(SHARDWIRE_WITH_UCX AND SHARDWIRE_PROGRAMS)
  target_sources(net_test PRIVATE many_ranks_test.cpp)
  set_source_files_properties(many_ranks_test.cpp PROPERTIES COMPILE_DEFINITIONS
                                                  BUILD_FOLDER="${PROJECT_BINARY_DIR}")
  add_dependencies(net_test byte_lm)
endif()

if(TARGET conformance_test)
  set(comm "*Rank.*:RankThat*:Abort*:CancelWord*:Forked*:Gradient*:HostCh*:Labels*:Streams*")
  sw_run_tests(conformance_test NAME tcp LABELS tcp ENVIRONMENT SHARDWIRE_TRANSPORT=tcp)
  sw_run_tests(comm_test NAME tcp_comm LABELS tcp ENVIRONMENT SHARDWIRE_TRANSPORT=tcp FILTER ${comm})
  # Machines of 2 + 1 and 2 + 2 ranks, and ranks that are dealt to two machines in turn.
  set(four "*Collectives.*/4:*Messages.*/4")
  sw_run_tests(conformance_test NAME two_levels LABELS net WHOLE
               ENVIRONMENT SHARDWIRE_TRANSPORT=tcp SHARDWIRE_TEST_MACHINES=aabb
               FILTER "${four}:*Collectives.*/3:Message.*:Mismatch.*:Refusal.*:Abort.*:Split.*")
  sw_run_tests(conformance_test NAME two_levels_cyclic LABELS net WHOLE
               ENVIRONMENT SHARDWIRE_TRANSPORT=tcp SHARDWIRE_TEST_MACHINES=ab
               FILTER "${four}:Mismatch.*:Split.*:Ranks/Paths.*/3")
  if(SHARDWIRE_WITH_UCX)
    # What lies above the calls and messages knows no wire, so it runs on one.
    sw_run_tests(conformance_test NAME ucx LABELS ucx ENVIRONMENT SHARDWIRE_TRANSPORT=ucx
                 FILTER "*Collectives.*:*Message*:Mismatch*:Refusal*:Peer*:Abort*:Group*:Split*:Destroy*")
    sw_run_tests(comm_test NAME ucx_comm LABELS ucx ENVIRONMENT SHARDWIRE_TRANSPORT=ucx FILTER ${comm})
  endif()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Fuzz.cmake)
set(src ${PROJECT_SOURCE_DIR}/src)
sw_add_fuzzer(frame_fuzzer RUNS 10000 LIBRARIES ${sw_sodium_library}
              SOURCES frame_fuzzer.cpp ${src}/comm/meeting/frame.cpp ${src}/comm/meeting/handshake.cpp
                      ${src}/base/error.cpp)
