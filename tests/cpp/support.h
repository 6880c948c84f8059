#pragma once

#include <gtest/gtest.h>

#include <random>

#include "simulated_disk.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/tensorkeep.h"

namespace tensorkeep::testing {

template <class T>
Tensor tensor_of(const std::string& name, DType dtype, Shape shape, const std::vector<T>& values) {
  return {.name = name,
          .dtype = dtype,
          .shape = std::move(shape),
          .source = memory_source(std::string(chars_of(std::as_bytes(std::span(values))))),
          .stored_name = name};
}

inline Tensor floats(const std::string& name, const std::vector<float>& values) {
  return tensor_of(name, DType::kFloat32, {std::ssize(values)}, values);
}

inline Checkpoint checkpoint_of(std::vector<Tensor> tensors, std::string path = "memory") {
  return {.path = std::move(path), .tensors = std::move(tensors)};
}

/// A state whose values tell its step.
inline Checkpoint state_at(std::int64_t step) {
  return checkpoint_of({floats("w", std::vector<float>(64, static_cast<float>(step)))});
}

/// Tests that try every call of a long life try every so many under a sanitizer, which is ten times slower.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr int kStride = 7;
#else
inline constexpr int kStride = 1;
#endif

inline constexpr std::size_t kFrozenCount = 17'000;

/// The same, with frozen weights that are large enough to be shared between steps, and with an optimizer.
inline Checkpoint fine_tuning_at(std::int64_t step) {
  // Built once, as the tests are not optimised.
  static const Tensor kFrozen = floats("frozen", std::vector<float>(kFrozenCount, 7));
  Checkpoint state = state_at(step);
  state.tensors.push_back(kFrozen);
  state.tensors.push_back(floats("optimizer/w/exp_avg", {static_cast<float>(step)}));
  return state;
}

inline std::string random_bytes(std::mt19937& random, std::size_t size) {
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

/// Whether `action` throws an Exception whose message holds all of `parts`.
template <class Exception = Error, class Action>
::testing::AssertionResult throws(const Action& action, std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const Exception& error) {
    for (const std::string_view part : parts) {
      if (!contains(error.what(), part))
        return ::testing::AssertionFailure() << "no \"" << part << "\" in: " << error.what();
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

/// A test whose files lie on a simulated disk.
class OnDisk : public ::testing::Test {
 protected:
  OnDisk() { use(std::make_shared<SimulatedDisk>()); }

  void use(std::shared_ptr<SimulatedDisk> other) {
    disk = std::move(other);
    context.fs = file_system_on(disk);
    context.on_note = [this](const std::string& note) { notes += note + "\n"; };
  }

  float value_at(const std::string& path) { return open(path, context).at("w").values<float>().at(0); }

  /// Reads all of a step of fine_tuning_at(), with its checksums.
  ::testing::AssertionResult is_whole(const Entry& entry) {
    const Checkpoint step = open(entry.path, context);
    const bool has_state = step.find("optimizer/w/exp_avg") != nullptr;
    for (const Tensor& saved : fine_tuning_at(entry.step).tensors) {
      if (saved.name.starts_with("optimizer") && !has_state && !entry.resumable) continue;
      if (read_all(*step.at(saved.name).source) != read_all(*saved.source))
        return ::testing::AssertionFailure() << entry.name << " has other values in " << saved.name;
    }
    return ::testing::AssertionSuccess();
  }

  std::shared_ptr<SimulatedDisk> disk;
  Context context;
  std::string notes;
};

inline std::vector<std::int64_t> steps_of(const std::vector<Entry>& entries,
                                          std::optional<State> state = State::kComplete) {
  std::vector<std::int64_t> steps;
  for (const Entry& entry : entries) {
    if (entry.state == state.value_or(entry.state)) steps.push_back(entry.step);
  }
  return steps;
}

using Steps = std::vector<std::int64_t>;

}  // namespace tensorkeep::testing
