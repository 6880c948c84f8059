#include "trainers/known/state_file.h"

#include "containers/protobuf_text.h"
#include "core/pattern.h"
#include "tensorkeep/core/text.h"
#include "trainers/stored_values.h"

namespace tensorkeep {

std::string stored_name(std::string_view path) {
  const std::string name = file_name_of(path);
  // A sharded V1 checkpoint is listed as a pattern.
  return name.substr(0, name.find("-\?\?\?\?\?-of-"));
}

std::optional<StateFile> StateFile::read(FileSystem& fs, const std::string& path) {
  if (!fs.is_file(path)) return std::nullopt;
  const SourcePtr file = fs.open(path);
  if (!contains(read_range(*file, 0, std::min<std::uint64_t>(file->size(), 4096)), "model_checkpoint_path"))
    return std::nullopt;
  std::string content = fs.read(path);
  // TensorFlow doubles the backslashes of a Windows path; a person editing the file may not.
  static const Pattern kLoneBackslash(R"((?:\\\\|\\[0-7]{3}|\\["'])(*SKIP)(*F)|\\)");
  if (kLoneBackslash.search(content)) content = replace_all(content, "\\", "/");
  return with_context(path, [&] {
    StateFile state;
    std::vector<std::optional<double>> times;
    const Value fields = parse_protobuf_text(content);
    for (const auto& [key, value] : fields.entries()) {
      if (key.str() == "all_model_checkpoint_paths") state.items.push_back({value.str()});
      if (key.str() == "all_model_checkpoint_timestamps") times.push_back(parse_double(value.str()));
      if (key.str() == "last_preserved_timestamp") state.last_preserved = parse_double(value.str());
    }
    for (std::size_t i = 0; times.size() == state.items.size() && i < times.size(); ++i) state.items[i].time = times[i];
    // People change this one line to go back to an earlier checkpoint.
    const std::string& latest = fields.at("model_checkpoint_path").str();
    const auto listed = std::ranges::find(state.items.rbegin(), state.items.rend(), stored_name(latest),
                                          [](const Item& item) { return stored_name(item.path); });
    if (listed == state.items.rend()) {
      state.items.push_back({latest});
    } else {
      state.items.erase(listed.base(), state.items.end());
    }
    return state;
  });
}

std::string StateFile::to_string() const {
  std::string content = text("model_checkpoint_path: {}\n", protobuf_quoted(items.at(items.size() - 1).path));
  for (const Item& item : items) content += text("all_model_checkpoint_paths: {}\n", protobuf_quoted(item.path));
  if (std::ranges::all_of(items, [](const Item& item) { return item.time.has_value(); })) {
    for (const Item& item : items) content += text("all_model_checkpoint_timestamps: {}\n", item.time.value_or(0));
  }
  if (last_preserved) content += text("last_preserved_timestamp: {}\n", *last_preserved);
  return content;
}

}  // namespace tensorkeep
