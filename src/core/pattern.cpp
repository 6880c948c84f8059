#include "core/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

PCRE2_SPTR units(std::string_view bytes) { return reinterpret_cast<PCRE2_SPTR>(bytes.empty() ? "" : bytes.data()); }

std::string explain(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// Rewrites Python's spellings of a group as PCRE2's.
std::string with_dollar_groups(std::string_view replacement) {
  static const Pattern kGroup(R"(\\(\d+)|\\g<(\w+)>)");
  std::string result;
  std::size_t done = 0;
  for (const auto& group : kGroup.find_all(replacement)) {
    const auto at = static_cast<std::size_t>(group[0].data() - replacement.data());
    result += text("{}${{{}{}}}", replacement.substr(done, at - done), group[1], group[2]);
    done = at + group[0].size();
  }
  return result.append(replacement.substr(done));
}

}  // namespace

struct Pattern::Compiled {
  std::string expression;
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{pcre2_match_context_create(nullptr),
                                                                                    pcre2_match_context_free};
};

Pattern::Pattern(std::string_view expression) {
  auto compiled = std::make_shared<Compiled>();
  compiled->expression = expression;
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled->code.reset(pcre2_compile(units(expression), expression.size(), 0, &error, &offset, nullptr));
  if (!compiled->code) fail("pattern {}: {} at character {}", quote(expression), explain(error), offset);
  pcre2_set_match_limit(compiled->context.get(), limits::kMatchSteps);
  compiled_ = std::move(compiled);
}

std::optional<Pattern::Groups> Pattern::run(std::string_view subject, std::size_t from, unsigned options) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create_from_pattern(compiled_->code.get(), nullptr), pcre2_match_data_free);
  const int found = pcre2_match(compiled_->code.get(), units(subject), subject.size(), from, options, data.get(),
                                compiled_->context.get());
  if (found == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (found < 0) fail("pattern {} on {}: {}", quote(compiled_->expression), quote(subject), explain(found));
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data.get());
  Groups groups(pcre2_get_ovector_count(data.get()));
  for (std::size_t i = 0; i < static_cast<std::size_t>(found); ++i) {
    if (bounds[2 * i] != PCRE2_UNSET) groups[i] = subject.substr(bounds[2 * i], bounds[2 * i + 1] - bounds[2 * i]);
  }
  return groups;
}

std::optional<Pattern::Groups> Pattern::match(std::string_view subject) const {
  return run(subject, 0, PCRE2_ANCHORED);
}

std::optional<Pattern::Groups> Pattern::search(std::string_view subject, std::size_t from) const {
  return run(subject, from, 0);
}

std::vector<Pattern::Groups> Pattern::find_all(std::string_view subject) const {
  std::vector<Groups> all;
  std::size_t from = 0;
  while (auto groups = run(subject, from, PCRE2_NOTEMPTY)) {
    from = static_cast<std::size_t>(groups->front().data() - subject.data()) + groups->front().size();
    all.push_back(std::move(*groups));
  }
  return all;
}

std::string Pattern::replace_start(std::string_view subject, std::string_view replacement) const {
  const std::string spelled = with_dollar_groups(replacement);
  std::string result(2 * limits::kNameBytes, '\0');
  PCRE2_SIZE size = result.size();
  const int status = pcre2_substitute(
      compiled_->code.get(), units(subject), subject.size(), 0, PCRE2_ANCHORED | PCRE2_SUBSTITUTE_UNSET_EMPTY, nullptr,
      compiled_->context.get(), units(spelled), spelled.size(), reinterpret_cast<PCRE2_UCHAR*>(result.data()), &size);
  if (status < 0) fail("replacement {}: {}", quote(replacement), explain(status));
  return result.substr(0, size);
}

}  // namespace tensorkeep
