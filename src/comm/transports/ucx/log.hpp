// UCX's own warnings and errors, which often have the cause that its statuses lack. The log is the
// whole process's, so what an MPI or a plugin of NCCL writes there is still printed.
#pragma once

#include <ucs/debug/log_def.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace sw::ucx {

// While one lives, UCX prints no warning or error on this thread, unless the site asked for its
// log.
class QuietScope {
 public:
  QuietScope();
  QuietScope(const QuietScope&) = delete;
  QuietScope& operator=(const QuietScope&) = delete;
  ~QuietScope();
};

// The handler to give to UCX.
ucs_log_func_t log_handler(bool site_wants_log);

// "; UCX logged: ..." with the last few lines since forget_log(), or nothing.
std::string logged_lines();
void forget_log();

// Whether logged text says that the process has run out of file descriptors.
bool tells_of_descriptors(std::string_view text);
// How often a thread has logged that outside a QuietScope.
std::uint64_t descriptor_shortages();

}  // namespace sw::ucx
