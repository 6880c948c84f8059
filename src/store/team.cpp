#include "tensorkeep/store/team.h"

#include <cerrno>
#include <chrono>
#include <thread>

#include "containers/json.h"
#include "io/paths.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kRequestsAtOnce = 8;

/// Looks often at first, as a save waits for this, and then ever more rarely, as a bucket charges for each look.
bool wait_until(double timeout, const Observer& observer, const std::function<bool()>& done) {
  using Seconds = std::chrono::duration<double>;
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const double waited = Seconds(std::chrono::steady_clock::now() - start).count();
    if (waited > timeout) return false;
    observer.progress(0, 0);
    std::this_thread::sleep_for(Seconds(std::clamp(waited / 10, 0.001, 1.0)));
  }
  return true;
}

/// NFS goes on saying that a name is missing until the folder that would hold it is listed again.
std::vector<std::string> list_afresh(FileSystem& fs, const std::string& folder) {
  // From "RUN/.tensorkeep-ranks/save/SESSION/out" to the folder that holds the run.
  constexpr int kFoldersAbove = 5;
  std::vector<std::string> names = fs.list(folder);
  if (!names.empty() || is_url(folder)) return names;
  std::string missing = folder;
  for (int above = 0; above < kFoldersAbove && !fs.exists(missing); ++above) {
    missing = folder_of(missing);
    fs.list(missing);
  }
  return names;
}

/// What `action` returns or throws, as a message for other ranks.
std::string outcome_of(const std::function<Value()>& action, int rank, std::exception_ptr& failure) {
  try {
    return to_json(Value::map({{"value", action()}}), {.python_floats = true});
  } catch (const std::exception& error) {
    failure = std::current_exception();
    const auto* io = dynamic_cast<const IoError*>(&error);
    return to_json(Value::map(
        {{"error", text("rank {}: {}", rank, is_utf8(error.what()) ? error.what() : printable(error.what()))},
         {"damaged", dynamic_cast<const DamagedError*>(&error) != nullptr},
         {"replaced", dynamic_cast<const ReplacedError*>(&error) != nullptr},
         {"errno", io ? io->code() : 0}}));
  }
}

/// Damage lets a restore fall back, so any other failure goes before it.
std::string verdict_on(const std::vector<std::string>& outcomes, const Team::Decide& decide,
                       std::exception_ptr& failure) {
  std::vector<Value> values;
  const std::string* damage = nullptr;
  for (const std::string& outcome : outcomes) {
    const Value parsed = parse_json(outcome);
    if (!parsed["error"].is_null() && !parsed["damaged"].truthy()) return outcome;
    if (parsed["damaged"].truthy() && !damage) damage = &outcome;
    values.push_back(parsed["value"]);
  }
  return damage ? *damage : outcome_of([&] { return decide(values); }, 0, failure);
}

std::string timed_out(const std::string& who, double seconds) {
  return to_json(Value::map({{"error", text("{} did not answer within {:g} s\n  hint: every rank must make this call; "
                                            "for one rank to work alone, give it a world size of 1",
                                            who, seconds)},
                             {"errno", ETIMEDOUT}}));
}

}  // namespace

std::string Team::path(const std::string& name) const { return join_path(join_path(folder_, session_), name); }

Value Team::agree(const std::function<Value()>& contribute, const Decide& decide, const Observer& observer) {
  if (size() == 1) return decide({contribute()});
  std::exception_ptr failure;
  const std::string own = outcome_of(contribute, rank(), failure);
  Value verdict;
  try {
    verdict = parse_json(ranks_.all_gather ? verdict_on(ranks_.all_gather(own), decide, failure)
                         : rank() == 0     ? lead(own, decide, observer)
                                           : follow(own, observer));
  } catch (...) {
    session_.clear();
    throw;
  }
  ++round_;
  settled_session_ = verdict["errno"] == Value(ETIMEDOUT) ? "" : session_;
  if (verdict["error"].is_null()) return verdict["value"];
  // The ranks may be out of step now, so they meet afresh.
  session_.clear();
  const std::string& message = verdict["error"].str();
  if (verdict["damaged"].truthy()) throw DamagedError(message);
  if (failure && !parse_json(own)["damaged"].truthy()) std::rethrow_exception(failure);
  if (verdict["replaced"].truthy()) throw ReplacedError(message);
  if (verdict["errno"].truthy()) throw IoError(message, static_cast<int>(verdict["errno"].integer()));
  throw Error(message);
}

void Team::disband() noexcept try {
  constexpr double kSecondsToLeave = 30;
  if (settled_session_.empty()) return;
  const std::string gone = join_path(join_path(folder_, settled_session_), "gone");
  if (rank() > 0) {
    fs_->write(join_path(gone, std::to_string(rank())), "", true);
    return;
  }
  const auto all_have_left = [&] {
    return std::ranges::count_if(list_afresh(*fs_, gone),
                                 [](const std::string& name) { return parse_int(name).has_value(); }) == size() - 1;
  };
  if (wait_until(kSecondsToLeave, {}, all_have_left)) fs_->remove(folder_);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the verdict stands.
}

/// Each rank greets with a fresh random word, and takes the session from the roster that repeats it.
void Team::admit(Value& roster) {
  const std::string greetings = join_path(folder_, "hello");
  const std::vector<std::string> names = list_afresh(*fs_, greetings);
  std::vector<Value> words(size());
  parallel_for(words.size(), kRequestsAtOnce, [&](std::size_t other, std::size_t) {
    if (std::ranges::binary_search(names, std::to_string(other)))
      words[other] = fs_->read_if_present(join_path(greetings, std::to_string(other)));
  });
  const Value current = Value::map({{"session", session_}, {"words", Value::list(words)}});
  if (current != roster) fs_->write(join_path(folder_, "roster"), to_json(current), true);
  roster = current;
}

std::string Team::lead(const std::string& own, const Decide& decide, const Observer& observer) {
  if (session_.empty()) std::tie(session_, round_) = std::pair("session-" + random_token(), 0);
  const auto name_of_rank = [&](std::size_t other) { return text("{}-{}", round_, other); };
  Value roster;
  std::vector<std::string> missing;
  const bool all_came = wait_until(ranks_.timeout, observer, [&] {
    if (round_ == 0) admit(roster);
    const std::vector<std::string> names = list_afresh(*fs_, path("in"));
    missing.clear();
    for (int other = 1; other < size(); ++other) {
      if (!std::ranges::binary_search(names, name_of_rank(other))) missing.push_back(std::to_string(other));
    }
    return missing.empty();
  });
  std::vector<std::string> outcomes(size(), own);
  const auto each_other = [&](const std::function<void(std::string&, const std::string&)>& action) {
    parallel_for(all_came ? size() - 1 : 0, kRequestsAtOnce,
                 [&](std::size_t i, std::size_t) { action(outcomes[i + 1], path("in/" + name_of_rank(i + 1))); });
  };
  each_other([&](std::string& outcome, const std::string& file) { outcome = fs_->read(file); });
  missing.resize(std::min<std::size_t>(missing.size(), 16));
  std::exception_ptr ignored;
  std::string verdict =
      all_came ? verdict_on(outcomes, decide, ignored)
               : timed_out((missing.size() > 1 ? "ranks " : "rank ") + join(missing, ", "), ranks_.timeout);
  fs_->write(path(text("out/{}", round_)), verdict, true);
  try {
    // Whoever has contributed to this round has read all earlier verdicts.
    each_other([&](std::string&, const std::string& file) { fs_->remove(file); });
    if (all_came && round_ > 0) fs_->remove(path(text("out/{}", round_ - 1)));
    for (const std::string& name : all_came&& round_ == 0 ? fs_->list(folder_) : std::vector<std::string>()) {
      if (name.starts_with("session-") && name != session_) fs_->remove(join_path(folder_, name));
    }
  } catch (const IoError&) {  // NOLINT(bugprone-empty-catch): the verdict stands, and the next session clears up.
  }
  return verdict;
}

std::string Team::greeting() const { return join_path(folder_, text("hello/{}", rank())); }

void Team::greet(const std::string& word) {
  try {
    fs_->write(greeting(), word, true);
  } catch (const IoError& error) {
    if (error.code() != ENOENT) throw;
  }
}

std::string Team::follow(const std::string& own, const Observer& observer) {
  const auto read_listed = [&](const std::string& file) {
    const bool is_listed = std::ranges::binary_search(list_afresh(*fs_, folder_of(file)), base_name(file));
    return is_listed ? fs_->read_if_present(file) : std::nullopt;
  };
  if (session_.empty()) {
    const std::string word = random_token();
    greet(word);
    const bool admitted = wait_until(ranks_.timeout, observer, [&] {
      const Value roster = parse_json(read_listed(join_path(folder_, "roster")).value_or("{}"));
      const auto& words = roster["words"].items();
      if (std::ranges::count(words, Value(word)) == 0) {
        // Rank 0 may have been disbanding an earlier meeting as the greeting came.
        if (!fs_->exists(greeting())) greet(word);
        return false;
      }
      if (std::ssize(words) != size())
        fail("rank {} has a world size of {}, but rank 0 has {}", rank(), size(), words.size());
      std::tie(session_, round_) = std::pair(base_name(roster["session"].str()), 0);
      return true;
    });
    if (!admitted) return timed_out("rank 0", ranks_.timeout);
  }
  fs_->write(path(text("in/{}-{}", round_, rank())), own, true);
  std::optional<std::string> verdict;
  // Rank 0 may itself wait the whole timeout, and then knows whom to name.
  wait_until(2 * ranks_.timeout, observer,
             [&] { return (verdict = read_listed(path(text("out/{}", round_)))).has_value(); });
  return verdict.value_or(timed_out("rank 0", 2 * ranks_.timeout));
}

}  // namespace tensorkeep
