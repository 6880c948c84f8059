#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensorkeep {

/// A Perl-style regular expression over bytes. Immutable, and safe to share between threads.
class Pattern {
 public:
  /// Group 0 is the whole match. A group that took no part is empty. All view the subject.
  using Groups = std::vector<std::string_view>;

  /// Throws Error if `expression` is malformed.
  explicit Pattern(std::string_view expression);

  /// Matches from the subject's start, like Python's `re.match`.
  std::optional<Groups> match(std::string_view subject) const;
  /// The first match at or after `from`.
  std::optional<Groups> search(std::string_view subject, std::size_t from = 0) const;
  std::vector<Groups> find_all(std::string_view subject) const;

  /// Replaces a match at the subject's start. Groups are written `\1`, `\g<name>`, `$1` or `${name}`.
  std::string replace_start(std::string_view subject, std::string_view replacement) const;

 private:
  std::optional<Groups> run(std::string_view subject, std::size_t from, unsigned options) const;

  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace tensorkeep
