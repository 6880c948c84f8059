#pragma once

#include <exception>
#include <new>
#include <string>
#include <string_view>
#include <utility>

namespace tensorkeep {

/// Base of everything that the library throws. Thrown as such for bad arguments and refused input.
/// The message names the file and the cause; a remedy follows on a line that starts with "  hint: ".
class Error : public std::exception {
 public:
  explicit Error(std::string message) : message_(std::move(message)) {}

  const char* what() const noexcept override { return message_.c_str(); }

  /// Puts "`context`: " in front, unless the message starts with it already.
  void add_context(std::string_view context) {
    if (!message_.starts_with(context)) message_ = std::string(context) + ": " + message_;
  }

 private:
  std::string message_;
};

/// The stored bytes are proven wrong: cut short, malformed, or failing their checksum.
class DamagedError : public Error {
 public:
  using Error::Error;
};

/// Two things that must fit together (checkpoints, or a checkpoint and a model) do not.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// The search worked, and there is no such checkpoint.
class NotFoundError : public Error {
 public:
  using Error::Error;
};

/// Another writer has taken the run over.
class ReplacedError : public Error {
 public:
  using Error::Error;
};

/// The storage failed or refused. Says nothing about the data.
class IoError : public Error {
 public:
  IoError(std::string message, int code) : Error(std::move(message)), code_(code) {}

  /// An `errno` value.
  int code() const { return code_; }

 private:
  int code_;
};

/// A std::bad_alloc that says what was being read. It is no Error, so that nobody takes it for a fault of the file.
class OutOfMemory : public std::bad_alloc {
 public:
  const char* what() const noexcept override { return message_.what(); }

  /// `failure`, with "`context`: " in front of whatever it says already.
  static OutOfMemory within(std::string_view context, const std::bad_alloc& failure) {
    const auto* known = dynamic_cast<const OutOfMemory*>(&failure);
    OutOfMemory result = known ? *known : OutOfMemory();
    result.message_.add_context(context);
    return result;
  }

 private:
  Error message_{"out of memory"};
};

/// Returns `action()`, putting `context` in front of the message of any Error that it throws, or of a lack of memory.
template <class Action>
decltype(auto) with_context(std::string_view context, const Action& action) {
  try {
    return action();
  } catch (Error& error) {
    error.add_context(context);
    throw;
  } catch (const std::bad_alloc& failure) {
    throw OutOfMemory::within(context, failure);
  }
}

}  // namespace tensorkeep
