// A simulated ncclComm_t: its calls' way from a thread's group onto streams, and its end.
#pragma once

#include <nccl.h>

#include <thread>

#include "simulator/machine.hpp"
#include "simulator/wire.hpp"

namespace sw::sim {

// A call that waits for the end of its group.
template <class Operation>
struct Launch {
  const char* what;
  Operation operation;
  Accesses accesses{};
  std::shared_ptr<Stream> stream{};
};

struct Window {
  Access memory;
  std::size_t place;  // In the address space that all ranks' windows share.
};

// It outlives its handle for as long as its work is queued.
struct Communicator {
  enum class State { starting, ready, launching };

  std::shared_ptr<Wire> wire;
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;
  State state = State::starting;
  ncclResult_t error = ncclSuccess;
  bool stopped = false;  // Aborted, revoked or destroyed: its work ends at once, unfinished.
  bool revoked = false;
  bool in_revoke = false;
  bool in_group = false;
  bool in_blocking_call = false;
  std::set<Algorithm> algorithms;          // Those that are connected.
  std::set<std::pair<int, int>> channels;  // The senders and receivers that are connected.
  int polls_left = 0;
  std::vector<Launch<Transfer>> collectives;
  std::vector<Launch<Message>> messages;
  std::deque<Mark> queued;
  std::map<void*, Access> registrations;
  std::map<void*, Window> windows;
  std::size_t windows_offered = 0;
  std::optional<Window> offer;  // The window that waits for the other ranks.
  bool copy_engines = false;
  Mark deaf_kernel;  // The last that doesn't look for an abort.
  std::thread proxy;
};

struct Registry {
  std::map<ncclComm_t, std::shared_ptr<Communicator>> handles;
  std::set<void*> allocations;  // Those of ncclMemAlloc.
  std::string last_error;
};
Registry& registry();
// Ends the process unless the handle is alive.
std::shared_ptr<Communicator> checked(ncclComm_t handle);
// Keeps `why` for ncclGetLastError.
ncclResult_t refuse(ncclResult_t result, std::string why);
int version(const Machine::Lock& machine);

ncclResult_t start(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm);
ncclResult_t add(Machine::Lock& machine, Communicator& comm, Launch<Transfer> launch,
                 cudaStream_t stream);
ncclResult_t add(Machine::Lock& machine, Communicator& comm, Launch<Message> launch,
                 cudaStream_t stream);
// Puts what has been added on its streams.
ncclResult_t launch_group(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm);
void drop_group(Communicator& comm);
// What NCCL does in the background happens here, when it is asked about.
ncclResult_t progress(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm);
// The work ends at once, but NCCL's proxy thread only when the other ranks have hung up on it.
void stop(Machine::Lock& machine, Communicator& comm);
ncclResult_t free_handle(Machine::Lock& machine, ncclComm_t handle);

// In windows.cpp.
ncclResult_t register_window(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm,
                             void* data, std::size_t bytes);
// Gives a collective an algorithm for windows, if both of its buffers lie in one.
void use_windows(Machine::Lock& machine, const Communicator& comm, Launch<Transfer>& launch);
// Whether such work goes on waiting for its peers after an abort.
bool ignores_abort(const Machine& machine, Algorithm algorithm);

}  // namespace sw::sim
