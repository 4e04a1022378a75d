sw_add_test(comm_test SOURCES arguments_test.cpp communicator_test.cpp failure_test.cpp launcher_test.cpp
                              lowering_test.cpp rendezvous_test.cpp shm_test.cpp)
