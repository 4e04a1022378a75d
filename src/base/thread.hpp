#pragma once

#include <functional>
#include <string>
#include <thread>

namespace sw {

// A thread that takes none of the process's signals, so that they reach the caller's own threads.
// Tools show the first 15 bytes of `name`.
std::thread start_thread(const std::string& name, std::function<void()> body);

}  // namespace sw
