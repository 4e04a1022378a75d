#include "support/process.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <system_error>
#include <thread>
#include <utility>

namespace sw::test {
namespace {

void require(bool succeeded, const std::string& what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

// A file in memory. Unlike a pipe it never blocks its writer.
int make_log() {
  const int file = memfd_create("test-log", MFD_CLOEXEC);
  require(file >= 0 && fcntl(file, F_SETFL, O_APPEND) == 0, "memfd_create");
  return file;
}

std::string read_log(int file) {
  std::string content(lseek(file, 0, SEEK_END), '\0');
  require(pread(file, content.data(), content.size(), 0) == std::ssize(content), "pread");
  return content;
}

// A child's report is a series of records: kind, length, a space, and text.
enum Record : char { kFailure = 'F', kSkip = 'S', kReply = 'R', kReturned = 'E' };

int own_report = -1;

void report(Record kind, const std::string& text) {
  const std::string record = static_cast<char>(kind) + std::to_string(text.size()) + " " + text;
  require(write(own_report, record.data(), record.size()) == std::ssize(record), "write");
}

class ReportToParent : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.skipped()) report(kSkip, result.message());
    if (!result.failed()) return;
    const std::string file = result.file_name() != nullptr ? result.file_name() : "unknown file";
    report(kFailure, file + ":" + std::to_string(result.line_number()) + ": " + result.message());
  }
};

[[noreturn]] void run_child(const std::function<void()>& body, int report_file, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(EXIT_FAILURE);
  if (std::exchange(own_report, report_file) < 0) {
    auto& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new ReportToParent);
  }
  try {
    body();
  } catch (const std::exception& error) {
    report(kFailure, std::string("exception: ") + error.what());
  } catch (...) {
    report(kFailure, "an exception of unknown type");
  }
  report(kReturned, "");
  std::exit(EXIT_SUCCESS);
}

void skip(const std::string& reason) { GTEST_SKIP() << reason; }

int count_entries(const char* folder) {
  return static_cast<int>(std::distance(std::filesystem::directory_iterator(folder), {}));
}

void set_variable(const std::string& name, const char* value) {
  require((value != nullptr ? setenv(name.c_str(), value, 1) : unsetenv(name.c_str())) == 0, name);
}

}  // namespace

double deadline() {
  const char* text = std::getenv("SHARDWIRE_TEST_DEADLINE");
  return text != nullptr ? std::stod(text) : 120;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool eventually(const std::function<bool()>& condition, double seconds) {
  const double start = now();
  while (!condition()) {
    const double waited = now() - start;
    if (waited > seconds) return false;
    std::this_thread::sleep_for(std::chrono::duration<double>(std::clamp(waited / 8, 5e-4, 2e-2)));
  }
  return true;
}

Process::Process(const std::function<void()>& body, std::string name)
    : name_(std::move(name)), report_(make_log()) {
  std::fflush(nullptr);  // Or the child's exit would print buffered text again.
  const pid_t parent = getpid();
  pid_ = fork();
  require(pid_ >= 0, "fork");
  if (pid_ == 0) run_child(body, report_, parent);
}

Process::Process(Process&& other) noexcept
    : name_(std::move(other.name_)),
      report_(std::exchange(other.report_, -1)),
      pid_(std::exchange(other.pid_, 0)),
      exit_(other.exit_),
      reply_(std::move(other.reply_)),
      returned_(other.returned_) {}

Process::~Process() {
  if (pid_ == 0) return;
  wait(0);
  close(report_);
}

void Process::reply(const std::string& text) { report(kReply, text); }

void Process::signal(int number) const {
  if (!exit_) kill(pid_, number);
}

void Process::stop() const {
  signal(SIGSTOP);
  EXPECT_TRUE(eventually([&] {
    siginfo_t info{};
    return waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG) == 0 && info.si_pid == pid_;
  })) << name_
      << " did not stop";
}

Process::Exit Process::wait(double seconds) {
  if (exit_) return *exit_;
  int status = 0;
  const bool ended = eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; }, seconds);
  if (!ended) {
    kill(pid_, SIGKILL);
    waitpid(pid_, &status, 0);
  }
  exit_ = Exit{.code = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
               .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0,
               .timed_out = !ended};
  read_report();
  return *exit_;
}

std::string Process::finish(double seconds) {
  const Exit exit = wait(seconds);
  if (exit.timed_out) {
    ADD_FAILURE() << name_ << " missed its deadline";
  } else if (exit.signal != 0) {
    ADD_FAILURE() << name_ << " died of signal " << exit.signal << ", " << strsignal(exit.signal);
  } else if (exit.code != 0 || !returned_) {
    ADD_FAILURE() << name_ << " exited with code " << exit.code;
  }
  return reply_;
}

void Process::read_report() {
  std::istringstream records(read_log(report_));
  char kind = 0;
  std::streamsize length = 0;
  while (records >> kind >> length) {
    std::string text(length, '\0');
    records.ignore().read(text.data(), length);
    if (kind == kFailure) ADD_FAILURE() << name_ << ": " << text;
    if (kind == kSkip) skip(text);
    if (kind == kReply) reply_ += text;
    if (kind == kReturned) returned_ = true;
  }
}

void* map_shared(std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(data != MAP_FAILED, "mmap");
  return data;
}

void unmap_shared(void* data, std::size_t bytes) { munmap(data, bytes); }

Output run_program(const std::vector<std::string>& arguments,
                   const std::vector<std::string>& environment) {
  const int out = make_log();
  const int err = make_log();
  Process program([&] {
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    for (const auto& entry : environment) putenv(const_cast<char*>(entry.c_str()));
    std::vector<char*> pointers(arguments.size() + 1);
    std::ranges::transform(arguments, pointers.begin(),
                           [](const auto& text) { return const_cast<char*>(text.c_str()); });
    require(execvp(pointers[0], pointers.data()) == 0, arguments[0]);
  });
  const Process::Exit exit = program.wait();
  Output output{exit.signal != 0 ? 128 + exit.signal : exit.code, read_log(out), read_log(err)};
  close(out);
  close(err);
  EXPECT_FALSE(exit.timed_out) << arguments[0] << " missed its deadline:\n" << output.err;
  return output;
}

int thread_count() { return count_entries("/proc/self/task"); }

// One descriptor is the listing's own.
int descriptor_count() { return count_entries("/proc/self/fd") - 1; }

ScopedVariable::ScopedVariable(std::string name, const char* value) : name_(std::move(name)) {
  if (const char* before = std::getenv(name_.c_str())) before_ = before;
  set_variable(name_, value);
}

ScopedVariable::~ScopedVariable() { set_variable(name_, before_ ? before_->c_str() : nullptr); }

TemporaryFolder::TemporaryFolder() : path_(testing::TempDir() + "shardwire-XXXXXX") {
  require(mkdtemp(path_.data()) != nullptr, path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  require(file.good(), path);
  std::ostringstream content;
  content << file.rdbuf();
  return content.str();
}

void write_file(const std::string& path, const std::string& content) {
  std::ofstream file(path, std::ios::binary);
  file << content << std::flush;
  require(file.good(), path);
}

}  // namespace sw::test
