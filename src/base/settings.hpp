// Every SHARDWIRE_* environment variable. A variable that is empty counts as unset.
#pragma once

#include <string>

#include "base/log.hpp"

namespace sw {

enum class TransportChoice { automatic, shm, ucx, nccl, tcp };
enum class SumOrder { rank, machine };
// Each includes those before it.
enum class Registration { off, buffers, window, copy_engine };

// It leaves room, within the promised ten seconds, for the last probe and for the news to spread.
inline constexpr double kDefaultSilence = 6;
inline constexpr int kMaxThreads = 1024;

struct Settings {
  // SHARDWIRE_TRANSPORT: auto, shm, ucx, nccl or tcp.
  TransportChoice transport = TransportChoice::automatic;
  // SHARDWIRE_ADDR: "host:port" of rank 0, for a job on several machines.
  std::string address;
  // SHARDWIRE_TOKEN: the secret that admits a rank at that address. It is never printed.
  std::string token;
  // SHARDWIRE_INTERFACE: the network interface for a job on several machines.
  std::string interface;
  // SHARDWIRE_TIMEOUT: seconds to wait for a rank that is alive but absent, above 0 and up to 1e9.
  double timeout = 600;
  // SHARDWIRE_SILENCE_TIMEOUT: seconds after which a machine that answers nothing is given up.
  double silence = kDefaultSilence;
  // SHARDWIRE_SINGLE_COPY: on or off. Whether ranks on one machine may read each other's own
  // memory.
  bool single_copy = true;
  // SHARDWIRE_SUM_ORDER: rank or machine. Whether the ranks of each machine are summed first.
  SumOrder sum_order = SumOrder::rank;
  // SHARDWIRE_MACHINE: ranks with different values count as being on different machines.
  std::string machine;
  // SHARDWIRE_LOG: off, notice, warn, info or debug. Lines go to standard error.
  LogLevel log = LogLevel::notice;
  // SHARDWIRE_THREADS: a rank's CPU threads, in place of its share of the cores.
  int threads = SW_AUTO;
  // SHARDWIRE_TRACE: where to write a timeline.
  std::string trace;
  // SHARDWIRE_NCCL_REGISTER: 0, 1, window or copy-engine. How NCCL gets at the library's buffers.
  Registration nccl_register = Registration::off;

  // Reads the environment as it is now, and sets the process's log level. A bad value is an
  // SW_ERROR_ARGUMENT that names the variable.
  static Settings from_environment();
};

const char* name_of(TransportChoice transport);
const char* name_of(Registration registration);

// The variable's value, or nothing.
std::string environment(const char* name);

}  // namespace sw
