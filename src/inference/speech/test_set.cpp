#include "tensorkeep/inference/speech/test_set.h"

#include <map>

#include "containers/json.h"
#include "inference/speech/manifests.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr int kDeepestAudioFolder = 8;

bool is_recording(const std::string& name) {
  constexpr std::string_view kExtensions[] = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff",
                                              ".sph", ".au",   ".caf", ".m4a",  ".aac", ".webm"};
  return std::ranges::count(kExtensions, extension_of(name)) > 0;
}

std::string stem_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

/// By the recordings' stems: from LibriSpeech's "*.trans.txt", and from "NAME.txt" or "NAME.lab" beside "NAME.wav".
std::map<std::string, std::string> references_in(FileSystem& fs, const std::string& folder,
                                                 const std::vector<std::string>& names) {
  std::map<std::string, std::string> files;
  std::map<std::string, std::string> references;
  for (const std::string& name : names) {
    if (extension_of(name) == ".txt" || extension_of(name) == ".lab") files[stem_of(name)] = name;
    if (!name.ends_with(".trans.txt")) continue;
    for (const std::string& line : read_lines(fs, join_path(folder, name))) {
      const auto words = words_of(line);
      if (!words.empty()) references[std::string(words[0])] = trim(trim(line).substr(words[0].size()));
    }
  }
  for (const std::string& name : names) {
    if (const auto file = files.find(stem_of(name)); is_recording(name) && file != files.end())
      references[stem_of(name)] = trim(join(read_lines(fs, join_path(folder, file->second)), " "));
  }
  for (const auto& [stem, reference] : references) {
    if (!is_utf8(reference)) fail("the text of {} is not UTF-8\n  hint: save it as UTF-8", quote(stem));
  }
  return references;
}

/// Kaldi's, Hugging Face's, or what `synthesize` writes. Empty if it has none.
std::string manifest_in(FileSystem& fs, const std::string& folder) {
  for (const char* name : {"wav.scp", "metadata.csv", "metadata.jsonl", "index.tsv"}) {
    if (fs.is_file(join_path(folder, name))) return join_path(folder, name);
  }
  return "";
}

void add_recordings_in(FileSystem& fs, const std::string& root, const std::string& below, int depth,
                       std::vector<Clip>& clips) {
  const std::string folder = below.empty() ? root : join_path(root, below);
  if (depth > kDeepestAudioFolder) fail("{} lies deeper than the limit of {} folders", below, kDeepestAudioFolder);
  if (const std::string manifest = manifest_in(fs, folder); !manifest.empty()) {
    std::ranges::move(read_manifest(fs, manifest), std::back_inserter(clips));
    return;
  }
  std::vector<std::string> names = fs.list(folder);
  std::erase_if(names, [](const std::string& name) { return name.starts_with('.'); });
  std::ranges::sort(names);
  const std::map<std::string, std::string> references = references_in(fs, folder, names);
  for (const std::string& name : names) {
    const std::string inner = below.empty() ? name : join_path(below, name);
    if (is_recording(name)) {
      Clip& clip = clips.emplace_back(Clip{.path = join_path(folder, name), .id = inner});
      if (references.contains(stem_of(name))) clip.reference = references.at(stem_of(name));
    } else if (fs.is_directory(join_path(folder, name))) {
      add_recordings_in(fs, root, inner, depth + 1, clips);
    }
  }
}

std::vector<Clip> clips_in(FileSystem& fs, const std::string& path) {
  if (fs.is_directory(path)) {
    std::vector<Clip> clips;
    add_recordings_in(fs, path, "", 0, clips);
    return clips;
  }
  if (extension_of(path) == ".scp") return clips_in_wav_scp(fs, path);
  if (extension_of(without_suffix(path, ".gz")).starts_with(".json")) return clips_in_json(fs, path);
  const std::vector<std::string> lines = read_lines(fs, path);
  const auto first = std::ranges::find_if(lines, [](const std::string& line) { return !trim(line).empty(); });
  return first != lines.end() && trim(*first).starts_with("{\"") ? clips_in_json(fs, path)
                                                                 : clips_in_table(fs, path, lines);
}

}  // namespace

std::string recording_named_in(FileSystem& fs, const std::string& manifest, const std::string& named) {
  if (named.starts_with('/') || is_url(named)) return named;
  std::string beside = join_path(folder_of(manifest), replace_all(named, "\\", "/"));
  // The last is Common Voice's.
  for (const std::string& path : {beside, named, join_path(folder_of(manifest), "clips/" + named)}) {
    if (fs.exists(path)) return path;
  }
  return beside;
}

bool is_manifest(const std::string& path) {
  constexpr std::string_view kExtensions[] = {".csv",   ".tsv",    ".txt",      ".json",
                                              ".jsonl", ".ndjson", ".manifest", ".scp"};
  return std::ranges::count(kExtensions, extension_of(without_suffix(path, ".gz"))) > 0;
}

std::vector<Clip> read_manifest(FileSystem& fs, const std::string& path) {
  return with_context(path, [&] {
    std::vector<Clip> clips = clips_in(fs, path);
    if (clips.empty()) fail("it {} no recordings", fs.is_directory(path) ? "holds" : "lists");
    return clips;
  });
}

}  // namespace tensorkeep
