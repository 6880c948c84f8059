#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tensorkeep/core/value.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// This process's place among those that train one model.
struct Ranks {
  int rank = 0;
  int size = 1;
  /// Seconds to wait for the slowest rank.
  double timeout = 600;
  /// Optional: the launcher's own collective, which gives every rank's message to all. It is used for restoring, and
  /// only on the caller's thread.
  std::function<std::vector<std::string>(const std::string&)> all_gather;
};

/// Lets ranks agree, through small files in a folder that they share, unless they have an all_gather.
/// All ranks make the same calls in the same order. Use from one thread at a time.
class Team {
 public:
  using Decide = std::function<Value(const std::vector<Value>& contributions)>;

  Team(Ranks ranks, std::shared_ptr<FileSystem> fs, std::string folder)
      : ranks_(std::move(ranks)), fs_(std::move(fs)), folder_(std::move(folder)) {}

  int rank() const { return ranks_.rank; }
  int size() const { return ranks_.size; }

  /// Every rank contributes a JSON value, and all get what `decide` makes of them. Through files, only rank 0 decides.
  /// If either function throws on any rank, or a rank does not come in time, all throw, naming that rank.
  Value agree(const std::function<Value()>& contribute, const Decide& decide, const Observer& observer);

  /// Removes the folder, once every rank has made this call. It throws nothing, and may leave the folder.
  void disband() noexcept;

 private:
  std::string lead(const std::string& own, const Decide& decide, const Observer& observer);
  std::string follow(const std::string& own, const Observer& observer);
  void admit(Value& roster);
  void greet(const std::string& word);
  std::string greeting() const;
  std::string path(const std::string& name) const;

  Ranks ranks_;
  std::shared_ptr<FileSystem> fs_;
  std::string folder_;
  /// Names this meeting of the ranks, so that no file of an earlier job or a failed round is ever read.
  std::string session_;
  std::uint64_t round_ = 0;
  /// That of the last verdict which all ranks were there to get. Empty if one was not.
  std::string settled_session_;
};

}  // namespace tensorkeep
