#include "saves/agreement.h"

#include <map>
#include <set>

#include "containers/json.h"
#include "conventions/configurations.h"
#include "conventions/setting_versions.h"
#include "conventions/tokenizers.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

struct SettingDifference {
  std::string setting;  ///< "rope_parameters/rope_theta".
  Value ours;
  Value theirs;
};

std::map<std::string, const Value*> by_key(const Value& map) {
  std::map<std::string, const Value*> values;
  for (const auto& [key, value] : map.entries()) values[key.str()] = &value;
  return values;
}

class SettingComparer {
 public:
  SettingComparer(std::string_view file_name, const Value& ours, const Value& theirs,
                  const std::vector<std::string>& may_differ)
      : file_name_(file_name), may_differ_(may_differ) {
    const Value settings = ours.is(Value::Kind::kMap) ? ours : Value::map();
    for (const auto& [key, value] : settings.entries()) {
      if (is_version_setting(key.str()) && value != theirs[key.str()]) same_library_ = false;
    }
    compare(ours, theirs, "", false);
  }

  /// The first that matters.
  std::optional<SettingDifference> difference;
  /// Those that only one of the two has, where other versions of a library wrote them.
  std::vector<std::string> one_sided;

 private:
  /// In a vocabulary the keys are tokens, and "dropout" is one like any other.
  void compare(const Value& ours, const Value& theirs, const std::string& path, bool keys_are_tokens) {
    if (difference || ours == theirs) return;
    if (ours.is(Value::Kind::kMap) && theirs.is(Value::Kind::kMap)) {
      if (same_library_ || keys_are_tokens) return compare_maps(ours, theirs, path, keys_are_tokens);
      return compare_maps(with_settings_placed_like(ours, theirs), with_settings_placed_like(theirs, ours), path,
                          false);
    }
    if (ours.is_sequence() && theirs.is_sequence() && ours.items().size() == theirs.items().size()) {
      for (std::size_t i = 0; i < ours.items().size(); ++i)
        compare(ours.item(i), theirs.item(i), path, keys_are_tokens);
    } else if (!ours.is_number() || !theirs.is_number() || ours.number() != theirs.number()) {
      difference = {path, ours, theirs};
    }
  }

  void compare_maps(const Value& ours, const Value& theirs, const std::string& path, bool keys_are_tokens) {
    const auto our_values = by_key(ours);
    const auto their_values = by_key(theirs);
    std::set<std::string> keys;
    for (const auto* values : {&our_values, &their_values}) {
      for (const auto& entry : *values) keys.insert(entry.first);
    }
    for (const std::string& key : keys) {
      const std::string setting = join_path(path, key);
      if (!keys_are_tokens && is_incidental_setting(file_name_, key)) continue;
      if (std::ranges::count(may_differ_, key) > 0 || std::ranges::count(may_differ_, setting) > 0) continue;
      const Value our_value = our_values.contains(key) ? *our_values.at(key) : Value();
      const Value their_value = their_values.contains(key) ? *their_values.at(key) : Value();
      const bool both_have_it = our_values.contains(key) && their_values.contains(key);
      if (!both_have_it && !same_library_ && !keys_are_tokens) {
        one_sided.push_back(setting);
      } else {
        compare(essence_of_setting(key, our_value), essence_of_setting(key, their_value), setting,
                keys_are_tokens || key == "vocab");
      }
    }
  }

  std::string_view file_name_;
  const std::vector<std::string>& may_differ_;
  bool same_library_ = true;
};

std::string shortened(const Value& value) {
  constexpr std::size_t kLongest = 60;
  if (value.is_null()) return "not set";
  const std::string json = to_json(value, {.ascii = true, .python_floats = true});
  return json.size() > kLongest ? json.substr(0, kLongest) + "..." : json;
}

[[noreturn]] void refuse_difference(const std::string& path, const std::string& what, const std::string& name) {
  fail<MismatchError>(
      "{}: {}, so their weights do not mean the same\n  hint: if that does not matter, give --may-differ '{}'", path,
      what, printable(name));
}

void require_same_file(const std::string& our_path, const std::string& their_path,
                       const std::vector<std::string>& may_differ, const Context& context) {
  const std::string name = base_name(our_path);
  const std::string ours = context.fs->read(our_path);
  const std::string theirs = context.fs->read(their_path);
  if (ours == theirs) return;
  if (!name.ends_with(".json")) {
    if (name.ends_with(".txt") && replace_all(ours, "\r\n", "\n") == replace_all(theirs, "\r\n", "\n")) return;
    refuse_difference(their_path, text("it differs from {}", our_path), name);
  }
  Value our_json = with_context(our_path, [&] { return parse_json(ours); });
  Value their_json = with_context(their_path, [&] { return parse_json(theirs); });
  if (name == "vocab.json" || name == "added_tokens.json") {
    our_json = Value::map({{"vocab", our_json}});
    their_json = Value::map({{"vocab", their_json}});
  }
  require_same_settings(name, our_path, our_json, their_path, their_json, may_differ, context);
}

std::vector<std::string> vocabularies_of(const Save& save) {
  std::vector<std::string> names;
  for (const SaveFile& file : save.files) {
    if (file.kind == FileKind::kSide && holds_vocabulary(file.name) && file.part.empty()) names.push_back(file.name);
  }
  return names;
}

/// Tokenizers that are stored in different forms cannot be shown to be the same.
void require_comparable_tokenizers(const Save& newest, const Save& other, const std::vector<std::string>& may_differ) {
  const std::vector<std::string> ours = vocabularies_of(newest);
  const std::vector<std::string> theirs = vocabularies_of(other);
  if (ours.empty() || theirs.empty() || std::ranges::find_first_of(ours, theirs) != ours.end()) return;
  if (std::ranges::find_first_of(ours, may_differ) != ours.end()) return;
  fail<MismatchError>(
      "{}: its tokenizer is in {}, and that of {} in {}, so they cannot be compared\n  hint: if they are the same, "
      "give --may-differ '{}'",
      other.path, some_of(theirs), newest.path, some_of(ours), printable(ours[0]));
}

}  // namespace

void require_same_settings(std::string_view name, const std::string& our_path, const Value& ours,
                           const std::string& their_path, const Value& theirs,
                           const std::vector<std::string>& may_differ, const Context& context) {
  const SettingComparer comparer(name, ours, theirs, may_differ);
  if (const auto& found = comparer.difference) {
    const bool is_vocabulary = found->setting.empty() || contains(found->setting, "vocab/");
    refuse_difference(their_path,
                      text("{} is {}, but in {} it is {}", found->setting.empty() ? "it" : quote(found->setting),
                           shortened(found->theirs), our_path, shortened(found->ours)),
                      is_vocabulary ? std::string(name) : found->setting);
  }
  if (!comparer.one_sided.empty()) {
    context.note(text("{} and {} were written by different versions, and only one has {}", our_path, their_path,
                      some_of(comparer.one_sided)));
  }
}

void require_same_configuration(const Save& newest, const Save& other, const std::vector<std::string>& parts,
                                const std::vector<std::string>& may_differ, const Context& context) {
  require_comparable_tokenizers(newest, other, may_differ);
  for (const SaveFile& file : newest.files) {
    const std::string name = base_name(file.name);
    if (file.kind == FileKind::kModel || file.kind == FileKind::kState || name.starts_with('.') || !defines_model(name))
      continue;
    if (!file.part.empty() && std::ranges::count(parts, file.part) == 0) continue;
    if (std::ranges::count(may_differ, name) > 0 || std::ranges::count(may_differ, file.name) > 0) continue;
    if (other.find_file(file.name))
      require_same_file(newest.path_of(file.name), other.path_of(file.name), may_differ, context);
  }
}

void require_same_vocabulary(const Save& ours, const Save& theirs, const std::vector<std::string>& may_differ,
                             const Context& context) {
  for (const std::string& name : vocabularies_of(ours)) {
    if (!theirs.find_file(name) || std::ranges::count(may_differ, name) > 0) continue;
    if (name != "tokenizer.json") {
      require_same_file(ours.path_of(name), theirs.path_of(name), may_differ, context);
      continue;
    }
    const auto ids_in = [&](const std::string& path) {
      const Value by_token = Value::map();
      with_context(path, [&] {
        for (const auto& [token, id] : ids_of_tokens(parse_json(context.fs->read(path)))) by_token.add(token, id);
      });
      return Value::map({{"vocab", by_token}});
    };
    require_same_settings(name, ours.path_of(name), ids_in(ours.path_of(name)), theirs.path_of(name),
                          ids_in(theirs.path_of(name)), may_differ, context);
  }
}

void require_same_origin(const Checkpoint& ours, const Checkpoint& theirs) {
  const std::string difference = ours.origin && theirs.origin ? ours.origin->difference_from(*theirs.origin) : "";
  if (!difference.empty()) fail<MismatchError>("{} and {} differ in {}", theirs.path, ours.path, difference);
}

}  // namespace tensorkeep
