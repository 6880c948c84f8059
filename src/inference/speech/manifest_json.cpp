#include "containers/json.h"
#include "core/limits.h"
#include "inference/speech/manifests.h"
#include "io/lines.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// The first of these that it has, in any letter case.
Value field_of(const Value& record, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    for (const auto& [key, value] : record.entries()) {
      if (lower(key.str_or("")) == name && !value.is_null()) return value;
    }
  }
  return {};
}

double seconds_in(const Value& given, const char* name) {
  const std::optional<double> seconds = given.is_number() ? given.number() : parse_double(given.str_or(""));
  if (!seconds || !(*seconds >= 0)) fail("its {} is {}, and not a number of seconds", name, to_json(given));
  return *seconds;
}

Clip clip_of_record(const Value& record) {
  Value named = field_of(
      record, {"audio_filepath", "audio_filename", "wav_filename", "file_name", "file", "path", "wav", "audio"});
  if (named.is(Value::Kind::kMap)) named = named["path"];
  if (named.str_or("").empty()) fail("it names no recording\n  hint: NeMo's have audio_filepath and text");
  Clip clip{.path = named.str()};
  const Value reference =
      field_of(record, {"text", "transcript", "transcription", "sentence", "reference", "txt", "normalized_text"});
  if (!reference.is_null()) clip.reference = reference.str_or(to_json(reference));
  if (const Value speaker = field_of(record, {"speaker", "speaker_id"}); !speaker.is_null())
    clip.speaker = speaker.str_or(to_json(speaker));
  const Value offset = field_of(record, {"offset"});
  const Value duration = field_of(record, {"duration"});
  if (!offset.is_null()) clip.start = seconds_in(offset, "offset");
  if (!offset.is_null() && duration.truthy()) clip.end = clip.start + seconds_in(duration, "duration");
  // NeMo ends there even without an offset, but then it is mostly the file's own length, rounded.
  constexpr double kRounding = 0.05;
  if (offset.is_null() && duration.truthy() && !record["audio_filepath"].is_null())
    clip.end = seconds_in(duration, "duration") + kRounding;
  return clip;
}

Clip clip_of_cut(const Value& cut) {
  const Value& recording = cut["recording"];
  const auto& sources = recording["sources"].items();
  const auto only_resamples = [](const Value& transform) { return transform["name"] == Value("Resample"); };
  const bool is_one_file = sources.size() == 1 && sources[0]["type"] == Value("file");
  if (!is_one_file ||
      sources[0]["channels"].items().size() != std::max<std::size_t>(cut["channel"].items().size(), 1) ||
      !std::ranges::all_of(recording["transforms"].items(), only_resamples))
    fail("only a cut of one file can be read, with all its channels and no transforms but resampling");
  Clip clip{.path = sources[0].at("source").str(), .id = cut["id"].str_or("")};
  clip.start = seconds_in(cut["start"], "start");
  if (clip.start > 0 || cut["duration"] != recording["duration"])
    clip.end = clip.start + seconds_in(cut["duration"], "duration");
  std::vector<std::string> said;
  for (const Value& supervision : cut["supervisions"].items()) {
    if (!supervision["text"].is_null()) said.push_back(supervision["text"].str());
    clip.speaker = supervision["speaker"].str_or(clip.speaker);
  }
  if (!said.empty()) clip.reference = join(said, " ");
  return clip;
}

}  // namespace

std::vector<Clip> clips_in_json(FileSystem& fs, const std::string& path) {
  std::vector<Clip> clips;
  const auto add = [&](const Value& record) {
    if (!record.is(Value::Kind::kMap)) fail("it is not a JSON object");
    Clip clip =
        record["supervisions"].is_null() && record["tracks"].is_null() ? clip_of_record(record) : clip_of_cut(record);
    clip.path = recording_named_in(fs, path, clip.path);
    clips.push_back(std::move(clip));
  };
  std::string list;
  std::size_t number = 0;
  for_each_line(fs, path, [&](std::string_view line) {
    ++number;
    if (!list.empty() || (clips.empty() && trim(line).starts_with('['))) {
      if (list.append(line).append("\n").size() > limits::kHeaderBytes)
        fail("a JSON list is over the limit of {}\n  hint: write a record a line", human_size(limits::kHeaderBytes));
    } else if (!trim(line).empty()) {
      with_context(text("line {}", number), [&] { add(parse_json(line)); });
    }
  });
  const Value records = list.empty() ? Value() : parse_json(list);
  for (const Value& record : records.items()) with_context(text("item {}", clips.size() + 1), [&] { add(record); });
  return clips;
}

}  // namespace tensorkeep
