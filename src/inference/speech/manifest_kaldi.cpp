#include <map>

#include "containers/json.h"
#include "inference/speech/manifests.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// Lines of a key and the rest.
struct KaldiTable {
  std::vector<std::string> keys;
  std::map<std::string, std::string> values;
};

KaldiTable read_kaldi_table(FileSystem& fs, const std::string& path) {
  KaldiTable table;
  for (const std::string& line : read_lines(fs, path)) {
    const std::string_view content = trim(line);
    if (content.empty()) continue;
    const std::string key(words_of(content)[0]);
    if (!is_utf8(content)) fail("{}: the line of {} is not UTF-8\n  hint: save the file as UTF-8", path, quote(key));
    if (!table.values.emplace(key, trim(content.substr(key.size()))).second)
      fail("{}: it has {} twice", path, quote(key));
    table.keys.push_back(key);
  }
  return table;
}

/// Commands are never run. LibriSpeech's, "flac -c -d -s FILE |", only decodes its file.
std::string file_in_entry(const std::string& key, const std::string& entry) {
  if (entry.empty()) fail("{} has no recording", quote(key));
  if (!entry.ends_with('|')) return entry;
  auto words = words_of(std::string_view(entry).substr(0, entry.size() - 1));
  std::erase_if(words, [](std::string_view word) {
    return word.size() > 1 && word[0] == '-' && word.find_first_not_of("cds", 1) == std::string_view::npos;
  });
  if (words.size() != 2 || base_name(words[0]) != "flac")
    fail("{} is the output of a command, and commands are not run\n  hint: write the recordings to files first",
         quote(key));
  return std::string(words[1]);
}

/// By their ids, in the files' order. Without `segments`, each recording is one clip.
std::vector<Clip> kaldi_clips(FileSystem& fs, const std::string& wav_scp, const std::string& segments) {
  const KaldiTable recordings = read_kaldi_table(fs, wav_scp);
  const auto clip_of = [&](const std::string& id, const std::string& recording) {
    const auto found = recordings.values.find(recording);
    if (found == recordings.values.end())
      fail("the segment {} is of {}, which is not listed", quote(id), quote(recording));
    return Clip{.path = recording_named_in(fs, wav_scp, file_in_entry(recording, found->second)), .id = id};
  };
  std::vector<Clip> clips;
  if (segments.empty()) {
    for (const std::string& id : recordings.keys) clips.push_back(clip_of(id, id));
    return clips;
  }
  const KaldiTable parts = read_kaldi_table(fs, segments);
  for (const std::string& id : parts.keys) {
    const auto fields = words_of(parts.values.at(id));
    const double start = fields.size() == 3 ? parse_double(fields[1]).value_or(-1) : -1;
    const double end = fields.size() == 3 ? parse_double(fields[2]).value_or(0) : 0;
    if (!(start >= 0 && (end > start || end == -1)))
      fail("{}: {} is not followed by a recording, a start and a later end, in seconds", segments, quote(id));
    Clip& clip = clips.emplace_back(clip_of(id, std::string(fields[0])));
    clip.start = start;
    if (end > 0) clip.end = end;
  }
  return clips;
}

}  // namespace

std::vector<Clip> clips_in_wav_scp(FileSystem& fs, const std::string& path) {
  const auto beside = [&](const char* name) {
    const std::string file = join_path(folder_of(path), name);
    return fs.is_file(file) ? file : "";
  };
  std::vector<Clip> clips = kaldi_clips(fs, path, beside("segments"));
  if (const std::string file = beside("text"); !file.empty()) {
    const KaldiTable texts = read_kaldi_table(fs, file);
    for (Clip& clip : clips) {
      if (!texts.values.contains(clip.id)) fail("{} has no line for {}", file, quote(clip.id));
      clip.reference = texts.values.at(clip.id);
    }
  }
  if (const std::string file = beside("utt2spk"); !file.empty()) {
    const KaldiTable speakers = read_kaldi_table(fs, file);
    for (Clip& clip : clips) {
      if (speakers.values.contains(clip.id)) clip.speaker = speakers.values.at(clip.id);
    }
  }
  return clips;
}

void find_segments(std::vector<Clip>& clips, FileSystem& fs, const std::string& wav_scp, const std::string& segments) {
  std::map<std::string, Clip> known;
  for (Clip& clip : with_context(wav_scp, [&] { return kaldi_clips(fs, wav_scp, segments); })) known[clip.id] = clip;
  for (Clip& clip : clips) {
    // The table's reader took the name for a file's.
    const auto found = known.find(base_name(clip.path));
    if (found == known.end())
      fail("{}: it does not list {}", segments.empty() ? wav_scp : segments, quote(base_name(clip.path)));
    found->second.reference = clip.reference;
    found->second.speaker = clip.speaker;
    clip = found->second;
  }
}

}  // namespace tensorkeep
