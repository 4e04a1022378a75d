// Real processes for tests: forked bodies, other programs, and what a process holds.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <new>
#include <optional>
#include <string>
#include <vector>

namespace sw::test {

// Seconds that a test waits for anything: SHARDWIRE_TEST_DEADLINE, or 120.
double deadline();

// Seconds on a clock that all processes of the machine share.
double now();

// Polls `condition`, and tells whether it came true in time.
[[nodiscard]] bool eventually(const std::function<bool()>& condition, double seconds = deadline());

// Runs `body` in a forked child, which then exits normally, so that leak checks and coverage see
// it. Its failed expectations, skips and exceptions become the test's when it is waited for. It is
// killed when this object, or the thread that made it, ends.
class Process {
 public:
  struct Exit {
    int code = 0;
    int signal = 0;
    bool timed_out = false;
  };

  explicit Process(const std::function<void()>& body, std::string name = "the child");
  Process(Process&& other) noexcept;
  Process& operator=(Process&&) = delete;
  ~Process();

  // In the child: adds to what the parent gets from finish().
  static void reply(const std::string& text);

  [[nodiscard]] pid_t pid() const { return pid_; }
  void signal(int number) const;
  // Sends SIGSTOP, and returns once it has taken effect.
  void stop() const;

  // Waits for any end, such as an expected death. Kills the child after `seconds`.
  Exit wait(double seconds = deadline());
  // As wait, but any end other than a return from the body fails the test. Returns the reply.
  std::string finish(double seconds = deadline());

 private:
  void read_report();

  std::string name_;
  int report_;
  pid_t pid_ = 0;
  std::optional<Exit> exit_;
  std::string reply_;
  bool returned_ = false;
};

void* map_shared(std::size_t bytes);
void unmap_shared(void* data, std::size_t bytes);

// A value that children forked later share with their parent, such as a std::atomic<int>.
template <class T>
class Shared {
 public:
  Shared() : value_(new (map_shared(sizeof(T))) T()) {}
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { unmap_shared(value_, sizeof(T)); }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  T* value_;
};

struct Output {
  int code;  // The exit code, or 128 plus the signal.
  std::string out;
  std::string err;
};

// Runs a program with more variables ("NAME=value"). A missed deadline fails the test.
Output run_program(const std::vector<std::string>& arguments,
                   const std::vector<std::string>& environment = {});

// Of this process.
int thread_count();
int descriptor_count();

// Sets a variable, or with null removes it, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(std::string name, const char* value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  std::string name_;
  std::optional<std::string> before_;
};

// A new folder, removed with its content at the end of the scope.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& content);

}  // namespace sw::test
