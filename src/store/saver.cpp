#include "tensorkeep/store/saver.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <set>
#include <thread>
#include <utility>

#include "io/memory.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/store/device.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kAlignment = 64;
constexpr std::uint64_t kArenaUnit = std::uint64_t{2} << 20;

}  // namespace

struct Saver::State {
  Buffer arena;
  /// Set once a device has been given the arena. It must go first.
  std::shared_ptr<void> pin;
  bool said_streaming = false;
  // The thread owns these two while it runs.
  std::exception_ptr failure;
  std::vector<std::string> notes;
  std::thread thread;

  void free_arena() {
    pin.reset();
    arena = {};
  }

  /// The devices copy while the cores do.
  void copy(const std::vector<ReadRequest>& requests) {
    std::vector<ReadRequest> from_host;
    std::set<Device*> devices;
    const auto wait_for_devices = [&] {
      for (Device* device : devices) device->wait();
    };
    try {
      for (const ReadRequest& request : requests) {
        const auto* source = dynamic_cast<const DeviceSource*>(request.source.get());
        if (!source) {
          from_host.push_back(request);
          continue;
        }
        if (!pin) pin = source->device().pin(arena.first(arena.size()));
        devices.insert(&source->device());
        if (!request.out.empty()) source->start_copy(request.out);
      }
      read_in_parallel(from_host, {});
    } catch (...) {
      wait_for_devices();
      throw;
    }
    wait_for_devices();
  }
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
    std::fprintf(stderr, "tensorkeep: the last save failed: %s\n", error.what());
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
  if (getpid() == owner_) state_->free_arena();
}

void Saver::submit(const Checkpoint& state, Job job) {
  if (getpid() != owner_)
    fail("a forked process cannot save through its parent's run\n  hint: open the run again in this process");
  wait();
  const std::vector<std::size_t> ties = state.ties();
  std::uint64_t size = 0;
  for (std::size_t i = 0; i < ties.size(); ++i)
    size += ties[i] == i ? round_up(state.tensors[i].source->size(), kAlignment) : 0;
  if (size > state_->arena.size()) state_->free_arena();
  if (size > state_->arena.size() && size > memory_limit_.value_or(available_memory() / 4 * 3 / processes_)) {
    if (!std::exchange(state_->said_streaming, true)) {
      observer_.note(text("a copy of the state ({}) does not fit in memory, so each save finishes before it returns",
                          human_size(size)));
    }
    job(state, observer_);
    return;
  }
  state_->thread = std::thread([&shared = *state_, copy = copy_into_arena(state, size), job = std::move(job)] {
    try {
      job(copy, {.on_note = [&](const std::string& note) { shared.notes.push_back(note); }});
    } catch (...) {
      shared.failure = std::current_exception();
    }
  });
}

Checkpoint Saver::copy_into_arena(const Checkpoint& state, std::uint64_t size) {
  Buffer& arena = state_->arena;
  if (size > arena.size()) {
    arena = Buffer(round_up(size, kArenaUnit));
    // Otherwise, once a data loader has forked, writing to the arena would make a second copy of it.
    madvise(arena.data(), arena.size(), MADV_DONTFORK);
  }
  Checkpoint copy = state;
  const std::vector<std::size_t> ties = state.ties();
  std::vector<ReadRequest> requests;
  std::uint64_t offset = 0;
  for (std::size_t i = 0; i < ties.size(); ++i) {
    Tensor& tensor = copy.tensors[i];
    if (tensor.strings) tensor.strings = [strings = tensor.strings()] { return strings; };
    if (ties[i] != i) {
      tensor.source = copy.tensors[ties[i]].source;
      continue;
    }
    const ByteSpan place(arena.data() + offset, tensor.source->size());
    requests.push_back({std::exchange(tensor.source, borrowed_source(place)), place});
    offset += round_up(place.size(), kAlignment);
  }
  state_->copy(requests);
  return copy;
}

}  // namespace tensorkeep
