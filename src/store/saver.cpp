#include "tensorkeep/store/saver.h"

#include <unistd.h>

#include <cstdio>
#include <thread>
#include <utility>

#include "core/platform.h"
#include "store/arena.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {

struct Saver::State {
  Arena arena;
  bool said_streaming = false;
  // The thread owns these two while it runs.
  std::exception_ptr failure;
  std::vector<std::string> notes;
  std::thread thread;
};

Saver::Saver(Observer observer, std::optional<std::uint64_t> memory_limit)
    : observer_(std::move(observer)),
      memory_limit_(memory_limit),
      owner_(getpid()),
      state_(std::make_unique<State>()) {}

Saver::~Saver() {
  // A forked child has neither the thread nor the arena, so it must not touch them.
  if (getpid() != owner_) std::ignore = state_.release();
  try {
    wait();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tensorkeep: the last save failed: %s\n", printable_message(error.what()).c_str());
  }
}

void Saver::wait() {
  if (getpid() != owner_) return;
  if (state_->thread.joinable()) state_->thread.join();
  const std::vector<std::string> notes = std::exchange(state_->notes, {});
  for (const std::string& note : notes) observer_.note(note);
  if (state_->failure) std::rethrow_exception(std::exchange(state_->failure, nullptr));
}

void Saver::close() {
  wait();
  if (getpid() == owner_) state_->arena.free();
}

void Saver::submit(const Checkpoint& state, Job job) {
  if (getpid() != owner_)
    fail("a forked process cannot save through its parent's run\n  hint: open the run again in this process");
  state.require_no_doubt();
  wait();
  const std::uint64_t size = Arena::bytes_for(state);
  if (size > state_->arena.size()) state_->arena.free();
  if (size > state_->arena.size() && size > memory_limit_.value_or(platform::available_memory() / 4 * 3 / processes_)) {
    if (!std::exchange(state_->said_streaming, true)) {
      observer_.note(text("a copy of the state ({}) does not fit in memory, so each save finishes before it returns",
                          human_size(size)));
    }
    job(state, observer_);
    return;
  }
  state_->thread = std::thread([&shared = *state_, copy = state_->arena.copy(state), job = std::move(job)] {
    try {
      job(copy, {.on_note = [&](const std::string& note) { shared.notes.push_back(note); }});
    } catch (...) {
      shared.failure = std::current_exception();
    }
  });
}

}  // namespace tensorkeep
