#pragma once

#include "tensorkeep/inference/speech/test_set.h"

// The kinds of manifest. Their errors do not name the file.

namespace tensorkeep {

/// Where the recording is that `manifest` calls `named`.
std::string recording_named_in(FileSystem& fs, const std::string& manifest, const std::string& named);

/// Athena's, DeepSpeech's, Common Voice's.
std::vector<Clip> clips_in_table(FileSystem& fs, const std::string& path, const std::vector<std::string>& lines);
/// NeMo's, Lhotse's cuts, and the metadata of Hugging Face's audio folders.
std::vector<Clip> clips_in_json(FileSystem& fs, const std::string& path);
/// With `text`, `segments` and `utt2spk`, where they lie beside it.
std::vector<Clip> clips_in_wav_scp(FileSystem& fs, const std::string& path);

}  // namespace tensorkeep
