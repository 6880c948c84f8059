#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/checkpoint.h"
#include "tensorkeep/core/evidence.h"

namespace tensorkeep {

/// Under this key of its metadata, an average of ours says what it was made of.
inline constexpr const char* kAverageKey = "tensorkeep.average";

enum class FileKind : std::uint8_t {
  kModel,  ///< Weights, or a piece of them.
  kState,  ///< Needed to resume the training, or a record of it.
  kSide,   ///< Needed to use the model: configuration, tokenizer, code.
  kUnknown,
};

std::string_view name_of(FileKind kind);

struct SaveFile {
  std::string name;  ///< Its path within Save::folder.
  FileKind kind = FileKind::kUnknown;
  Reason reason;
  /// The part that it is a piece of, or in whose subfolder it lies. Empty for what belongs to the save as a whole.
  std::string part;
  std::uint64_t size = 0;
  /// The file through which it is read, such as the index of a shard. Empty if it is read by itself.
  std::string read_through;
  /// A folder that was not looked into: hidden, too large, too deep, or in a format that we do not read.
  bool is_closed_folder = false;
  /// Its CRC-32C, where a manifest records one for the whole file.
  std::optional<std::uint32_t> checksum;
  /// For training state: what it is known to lack. Else empty.
  std::string lack;
};

/// One named model of a save, in one file or many.
struct Part {
  std::string name;  ///< "model", "model_1", "unet_ema", "2_Dense".
  /// The file that opens it, within Save::folder. For a sharded part, its first piece.
  std::string file;
  /// The folder within the save that it lies in, with its side files. Empty at the top.
  std::string subfolder;
  Reason reason;
  /// The one that the folder's own loader takes, as `from_pretrained` takes "model.safetensors".
  bool is_main = false;
  bool is_moving_average = false;
  /// Why it cannot be opened as one model. Empty if it can.
  std::string refusal;
  /// What it lacks to be whole, such as the index of its shards. Empty if nothing is known to be missing.
  std::string lack;
  /// Set if it was put together from these files, which have no index. `headers` is then the whole.
  std::vector<std::string> pieces;
  /// What whoever exports it should know.
  std::string caveat;
  /// Its headers, if they had to be read to tell what it is.
  std::shared_ptr<const Checkpoint> headers;
};

/// One moment of a training, or a model that was exported from one.
struct Save {
  /// As the user would name it: a file, a prefix or a folder.
  std::string path;
  /// What the names of its files are relative to: `path` if that is a folder, and else the folder that it lies in.
  std::string folder;
  bool is_folder = false;
  std::vector<SaveFile> files;
  std::vector<Part> parts;
  /// The name of something in it that shows it to hold a whole training, such as "checkpoint-500". Else empty.
  std::string inner_run;

  std::string path_of(std::string_view name) const;
  /// Null if there is none.
  const Part* find_part(std::string_view name) const;
  const SaveFile* find_file(std::string_view name) const;
  std::vector<std::string> part_names() const;
};

}  // namespace tensorkeep
