#include "checkpoint/saves.hpp"

#include <future>

#include "base/log.hpp"
#include "base/thread.hpp"
#include "checkpoint/checksum.hpp"
#include "checkpoint/contents.hpp"
#include "checkpoint/slice_folders.hpp"

namespace sw::checkpoint {

// One save, as one rank takes part in it.
class Saves::Save {
 public:
  Save(Optimizer& optimizer, const Request& request)
      : optimizer_(optimizer),
        folder_(request.background ? absolute(request.folder) : request.folder),
        background_(request.background),
        contents_(optimizer, request, poller_) {}
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;
  ~Save() {
    abandoned_ = true;
    if (thread_.joinable()) thread_.join();
  }

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] bool ended() const { return stage_ == Stage::ended; }
  [[nodiscard]] bool stage_ended(std::chrono::milliseconds patience = {}) const {
    return outcome_.wait_for(patience) != std::future_status::timeout;
  }

  // Afterwards a background save needs neither the optimizer's state nor the request.
  void begin(Snapshot& snapshot) {
    contents_.collect(label_);
    if (background_) snapshot.reserve(optimizer_, contents_.sources(), label_);
    transaction_ = begin_save(folder_, comm_, slices_, optimizer_.loaded_checkpoint(),
                              contents_.manifest(), label_);
    const std::string mine = transaction_ ? transaction_->save_id() + contents_.fingerprints() : "";
    const std::string rank_zeros = comm_.host_all_gather(mine, label_)[0];
    save_id_ = rank_zeros.substr(0, kChecksumDigits);
    contents_.add_distinct_extras(rank_zeros.substr(kChecksumDigits));
    writer_.emplace(own_folder(folder_, slices_), rank_file_name(save_id_, comm_.rank()),
                    contents_.sources());
    if (background_) {
      agree([&] {
        writer_->write_sources_on_disk();
        snapshot.take(contents_.sources());
      });
    }
    if (!failure_) {
      return start(Stage::write, [this] { file_ = writer_->finish(abandoned_); });
    }
    background_ = false;
    tidy();
    advance();
  }

  // Waits for the current stage, and starts the next. After the last it throws the first failure.
  void advance() {
    while (!stage_ended(kPatience)) poller_.poll();
    if (thread_.joinable()) thread_.join();
    agree([&] { outcome_.get(); });
    if (stage_ == Stage::tidy) {
      stage_ = Stage::ended;
      if (failure_) fail(failure_->status(), failure_->what());
    } else if (stage_ == Stage::write && !failure_) {
      commit(comm_.host_all_gather(contents_.report_of(file_), label_));
    } else {
      tidy();
    }
  }

 private:
  enum class Stage { write, commit, tidy, ended };
  static constexpr std::chrono::milliseconds kPatience{50};

  void commit(std::vector<std::string> reports) {
    start(Stage::commit, [this, all = std::move(reports)] {
      if (!transaction_) return;
      contents_.add_files(save_id_, all);
      transaction_->commit(contents_.manifest());
    });
  }

  // Slices keep their previous checkpoints until all have committed. The transaction ends within a
  // stage, so that once the save has ended on any rank, the folder is tidy and unlocked.
  void tidy() {
    start(Stage::tidy, [this] {
      writer_.reset();
      const std::unique_ptr<Transaction> ending = std::move(transaction_);
      if (ending && slices_.several() && !failure_) ending->drop_previous();
    });
  }

  // Without a thread, the work runs when its outcome is asked for.
  void start(Stage stage, const std::function<void()>& work) {
    stage_ = stage;
    if (background_ && (stage == Stage::write || comm_.rank() == 0)) {
      try {
        auto task = std::make_shared<std::packaged_task<void()>>(work);
        outcome_ = task->get_future();
        thread_ = start_thread("sw-save", [task] { (*task)(); });
        return;
      } catch (const std::system_error& error) {
        log_warn("a save goes on with no thread of its own: ", error.what());
      }
    }
    outcome_ = std::async(std::launch::deferred, work);
  }

  // Notes a failure that every rank has, and throws one that leaves no way to agree on more.
  void agree(const std::function<void()>& work) {
    try {
      slices_.everyone().agree(label_, work);
    } catch (const Error& error) {
      slices_.everyone().check();
      if (!failure_) failure_ = error;
    }
  }

  Optimizer& optimizer_;
  Communicator& comm_ = optimizer_.comm();
  const Slices& slices_ = optimizer_.slices();
  const Label label_{"saving a checkpoint"};
  const std::string folder_;
  bool background_;
  FailurePoller poller_{comm_, slices_};
  Contents contents_;
  std::unique_ptr<Transaction> transaction_;  // Rank 0's.
  std::string save_id_;
  std::optional<RankFileWriter> writer_;
  FileRecord file_;
  std::optional<Error> failure_;

  Stage stage_ = Stage::write;
  std::future<void> outcome_;
  std::atomic<bool> abandoned_{false};
  std::thread thread_;
};

Saves::Saves(Optimizer& optimizer) : optimizer_(optimizer) { optimizer_.set_background_save(this); }

Saves::~Saves() { optimizer_.set_background_save(nullptr); }

void Saves::save(const Request& request) {
  auto save = std::make_unique<Save>(optimizer_, request);
  save->begin(snapshot_);
  if (request.background) {
    save_ = std::move(save);
    return;
  }
  while (!save->ended()) save->advance();
}

void Saves::wait() {
  while (save_) attempt([&] { save_->advance(); });
  if (const auto failure = std::exchange(failure_, std::nullopt)) {
    fail(failure->status(), failure->what());
  }
}

// It waits for the disk only briefly, so a poll that lasts means that some rank has not come.
void Saves::poll() {
  const Label label{"the end of the program, or asking for a background save",
                    "if a rank is ending after an error, that error is the cause. Otherwise, "
                    "every rank must make the same calls to poll or wait for a save"};
  std::chrono::milliseconds patience{0};
  while (save_) {
    std::uint8_t ended = 1;
    attempt([&] {
      ended = save_->stage_ended(patience) ? 1 : 0;
      optimizer_.slices().everyone().host_all_reduce(&ended, 1, DType::uint8, ReduceOp::min, label);
      if (ended != 0) save_->advance();
    });
    if (save_ && ended == 0) return;
    patience = std::chrono::milliseconds{500};  // For a commit that this call has started.
  }
  wait();
}

bool Saves::stage_ended() const { return save_ && save_->stage_ended(); }

void Saves::advance() {
  attempt([&] { save_->advance(); });
  if (failure_) log_notice(failure_->what());  // The program may not ask for hours.
  optimizer_.slices().everyone().check();
  optimizer_.comm().check();
}

void Saves::attempt(const std::function<void()>& part) {
  try {
    part();
    if (!save_->ended()) return;
  } catch (...) {
    const Error error = current_error();
    failure_.emplace(error.status(), cat("the background save to \"", save_->folder(),
                                         "\" failed: ", error.what()));
  }
  save_.reset();
  snapshot_.drop_extras();
}

}  // namespace sw::checkpoint
