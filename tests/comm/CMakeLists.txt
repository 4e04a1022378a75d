sw_add_test(comm_test SOURCES arguments_test.cpp communicator_test.cpp failure_test.cpp
                              lowering_test.cpp rendezvous_test.cpp shm_test.cpp)

sw_run_tests(conformance_test NAME window FILTER "Ranks/Collectives.*/2:Ranks/Collectives.*/3"
             LABELS conformance ENVIRONMENT SHARDWIRE_SINGLE_COPY=off)
