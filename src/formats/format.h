#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "containers/zip.h"
#include "core/limits.h"
#include "io/output.h"
#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// An open file, as each format in turn is asked whether it is theirs.
class Input {
 public:
  Input(FileSystem& file_system, std::string location);

  FileSystem& fs;
  const std::string path;
  const SourcePtr file;
  /// The first few thousand bytes.
  const std::string head;

  /// Null unless the file starts like a zip. Parsed once, as is json().
  const ZipReader* zip() const;
  /// Null unless the file starts like a JSON object or array.
  const Value& json() const;

  /// Opens a file that this one's content names, which must lie within its folder, and records it in `checkpoint`.
  SourcePtr open_part(std::string_view relative, Checkpoint& checkpoint) const;

 private:
  mutable std::optional<ZipReader> zip_;
  mutable std::optional<Value> json_;
};

/// Where and how to write.
struct Target {
  std::string path;
  /// Split into files of at most this many bytes of tensors.
  std::optional<std::uint64_t> shard_size;
  /// For TF.js: store floats as float16, uint16 or uint8.
  std::optional<DType> quantise;
  Observer observer;
};

/// What a file of some format has room for, besides tensors.
enum class Keeps : std::uint8_t { kTensors, kPlainValues, kObjects };

struct Format {
  std::string_view name;
  /// Of outputs. With `default_file`, an output may be a folder.
  std::vector<std::string_view> extensions;
  std::string_view default_file;

  /// Returns nothing if the content is not of this format. Throws if it is, but cannot be read.
  std::optional<Checkpoint> (*read)(const Input&) = nullptr;

  /// Null for a format that is only read. Gets only dtypes that `holds`, and does no I/O on the output.
  OutputPlan (*write)(const Checkpoint&, const Target&) = nullptr;
  bool (*holds)(DType) = nullptr;
  Keeps keeps = Keeps::kTensors;
  bool keeps_metadata = false;
  bool can_shard = false;

  /// Whose names and layouts its weights have, unless the file says otherwise.
  Framework framework = Framework::kUnknown;
  /// Hugging Face's from_pretrained loads it.
  bool fits_model_folder = false;
  /// It is a step of one of our own runs.
  bool is_run_step = false;
  /// It is opened by what its files' names share: "ckpt-5" for "ckpt-5.index".
  bool opens_by_prefix = false;
  /// Its main file is JSON.
  bool opens_by_json = false;
  /// Its loaders look for the framework under "format" in the metadata.
  bool names_framework = false;
  /// Its writer shares tied tensors, or says itself that it does not.
  bool handles_ties = false;
  bool can_quantise = false;
  bool holds_keras_model = false;
  bool holds_object_graph = false;
  /// Its extension means it only where the input is of it too.
  bool has_common_extension = false;
  /// One file of it holds the configuration too, which is its Origin. --like gives that to other weights.
  bool is_whole_model = false;
  /// How many times its stored bytes its tensors may have.
  std::uint64_t expansion_ratio = limits::kExpansionRatio;
  /// For a format that is only read: the one that is written in its place, if any.
  std::string_view written_as;
  /// Whether writing this checkpoint keeps its Origin. Null means: if it was read from this format.
  bool (*keeps_origin)(const Checkpoint&) = nullptr;
};

/// Every format, in the order in which they are tried.
std::span<const Format> formats();
/// Null if there is none of that name, as for a checkpoint that was built in memory.
const Format* find_format(std::string_view name);
/// Throws Error, listing the names, unless that format can be written.
const Format& writable_format(std::string_view name);

/// Reads the headers of one file, of whichever format, and checks them against the limits.
Checkpoint read_file(FileSystem& fs, const std::string& path);
/// The same, for a file that need not be a checkpoint. Nothing if it is text, or data of another kind under a name that
/// allows for that.
std::optional<Checkpoint> read_file_if_known(FileSystem& fs, const std::string& path);

/// Throws Error if a checkpoint may not have so many. A reader asks as soon as it knows, before it builds them.
void check_tensor_count(std::uint64_t count);

/// What read_file() does after a format's reader: checks the limits, labels errors with the file and the tensor, and
/// decides the tensors' facts.
void finish_reading(Checkpoint& checkpoint, FileSystem& fs);

/// Groups consecutive tensors into shards of at most `shard_size` bytes; a larger tensor gets one to itself.
std::vector<std::span<const Tensor>> split_into_shards(std::span<const Tensor> tensors,
                                                       std::optional<std::uint64_t> shard_size);

/// Metadata as a JSON object, for formats that have room for one string, and back.
std::string metadata_to_json(const Checkpoint& checkpoint);
void metadata_from_json(std::string_view json, Checkpoint& checkpoint);

}  // namespace tensorkeep
