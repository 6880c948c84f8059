#include "formats/manifest.h"

#include <cerrno>
#include <mutex>
#include <unordered_set>

#include "containers/json.h"
#include "containers/tree_json.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/views.h"
#include "formats/plain_data.h"
#include "io/checksummed.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kSignature = R"({"format":"tensorkeep",)";

/// A block of a file. It is verified only once some of it has been read, so that a rank that needs one piece does not
/// read them all; and until then it is small, as a step of many ranks has very many.
class StoredBlock final : public Source {
 public:
  StoredBlock(SourcePtr file, std::uint64_t offset, std::uint64_t size, std::uint32_t checksum)
      : Source(size), file_(std::move(file)), offset_(offset), checksum_(checksum) {}

  void verify() const override {
    if (const SourcePtr block = opened(false)) block->verify();
  }

 private:
  void fill(std::uint64_t offset, ByteSpan out) const override { opened(true)->read(offset, out); }

  SourcePtr opened(bool is_needed) const {
    const std::scoped_lock lock(mutex_);
    if (!block_ && is_needed) block_ = checksummed(slice(file_, offset_, size()), Crc::kCastagnoli, checksum_);
    return block_;
  }

  SourcePtr file_;
  std::uint64_t offset_;
  std::uint32_t checksum_;
  mutable std::mutex mutex_;
  mutable SourcePtr block_;
};

SourcePtr with_header_checked(SourcePtr file, const std::string& name, const ListedFile& listed) {
  if (file->size() != listed.size) damaged("{} has {} bytes, not {}", quote(name), file->size(), listed.size);
  if (crc_of(read_range(*file, 0, listed.checked_size)) != listed.checksum)
    damaged("the header of {} is damaged", quote(name));
  return file;
}

/// Takes out of a tree each branch whose tensors are all gone, such as "optimizer", with its plain values.
class BranchCutter {
 public:
  explicit BranchCutter(const std::unordered_set<std::string>& gone) : gone_(gone) {}

  struct Tensors {
    bool some_are_gone = false;
    bool some_are_left = false;
  };

  Tensors cut_below(const Value& value) const {
    if (value.is(Value::Kind::kTensor)) {
      const bool is_gone = gone_.contains(value.str());
      return {is_gone, !is_gone && !is_large_value(value.str())};
    }
    Tensors all;
    if (!value.has_node()) return all;
    const auto is_cut = [&](const Value& child) {
      const Tensors below = cut_below(child);
      all = {all.some_are_gone || below.some_are_gone, all.some_are_left || below.some_are_left};
      return below.some_are_gone && !below.some_are_left;
    };
    for (Value& item : value.node().items) {
      if (is_cut(item)) item = Value();
    }
    std::erase_if(value.node().entries, [&](const Value::Entry& entry) { return is_cut(entry.second); });
    return all;
  }

 private:
  const std::unordered_set<std::string>& gone_;
};

class StepReader {
 public:
  /// Gives one of the step's files, and records it in the checkpoint.
  using Opener = std::function<SourcePtr(const std::string& name, const ListedFile&, Checkpoint&)>;

  StepReader(const std::string& folder, Value manifest, bool state_was_removed)
      : manifest_(std::move(manifest)), block_size_(manifest_.at("block_size").integer()) {
    checkpoint_.path = folder;
    checkpoint_.state_was_removed = state_was_removed;
    if (state_was_removed) checkpoint_.description += ", without its training state";
    if (block_size_ < 4096) damaged("impossible block size {}", block_size_);
  }

  Checkpoint read(const Opener& open, bool with_large_values) {
    open_files(open);
    read_tensors();
    for (const auto& [key, content] : manifest_["metadata"].entries()) checkpoint_.metadata[key.str()] = content.str();
    checkpoint_.tree = decode_tree(manifest_["tree"]);
    if (!removed_tensors_.empty()) BranchCutter(removed_tensors_).cut_below(checkpoint_.tree);
    if (with_large_values && manifest_.at("version").integer() > 1) read_large_values(checkpoint_);
    checkpoint_.step = manifest_.at("step").integer();
    checkpoint_.framework = framework_named(manifest_["framework"].str_or(""));
    for (const auto& [path, stated] : manifest_["roles"].entries()) {
      if (const auto role = role_from(stated)) checkpoint_.stated_roles[path.str()] = *role;
    }
    assign_roles(checkpoint_);
    apply_recorded_roles();
    return std::move(checkpoint_);
  }

 private:
  /// A role that a later version has added is left to be guessed.
  static std::optional<Role> role_from(const Value& recorded) {
    for (const Role role : {Role::kModel, Role::kOptimizer, Role::kOther}) {
      if (recorded.str_or("") == name_of(role)) return role;
    }
    return std::nullopt;
  }

  void open_files(const Opener& open) {
    for (const auto& [key, described] : manifest_.at("files").entries()) {
      const std::string& name = key.str();
      const ListedFile listed = listed_file_from(described);
      if (listed.holds == Holds::kState && checkpoint_.state_was_removed) {
        removed_files_.insert(name);
      } else if (listed.holds != Holds::kSideFile) {
        files_[name] = open(name, listed, checkpoint_);
      }
    }
  }

  bool was_removed(const Value& described) const {
    const auto is_removed = [&](const Value& piece) { return removed_files_.contains(piece.at("file").str()); };
    if (removed_files_.empty()) return false;
    if (!described["same_as"].is_null()) return removed_tensors_.contains(described["same_as"].str());
    return std::ranges::any_of(described["pieces"].items(), is_removed);
  }

  void read_tensors() {
    std::unordered_map<std::string, std::size_t> index;
    for (const Value& described : manifest_.at("tensors").items()) {
      const std::string& name = described.at("name").str();
      if (was_removed(described)) {
        removed_tensors_.insert(name);
        continue;
      }
      const auto twin = index.find(described["same_as"].str_or(name));
      checkpoint_.tensors.push_back(
          twin != index.end() ? checkpoint_.tensors[twin->second]
                              : with_context("tensor " + quote(name), [&] { return tensor_from(described); }));
      checkpoint_.tensors.back().name = name;
      index.emplace(name, checkpoint_.tensors.size() - 1);
      // What another rank holds in its place is no part of the model that is exported.
      if (const auto role = role_from(described["role"]); role && !name.starts_with(kRanksKey)) roles_[name] = *role;
    }
  }

  /// The writer saw the whole tree, and what its caller stated.
  void apply_recorded_roles() {
    for (Tensor& tensor : checkpoint_.tensors) {
      const auto recorded = roles_.find(tensor.name);
      if (recorded == roles_.end() || recorded->second == tensor.role) continue;
      tensor.role = recorded->second;
      tensor.role_evidence = Evidence::kStated;
    }
  }

  Tensor tensor_from(const Value& described) {
    Tensor tensor{.dtype = parse_dtype(described.at("dtype").str()),
                  .shape = described.at("shape").integers(),
                  .checksummed = true};
    if (is_text(tensor.dtype)) damaged("a run holds no text tensors");
    std::vector<Piece> pieces;
    for (const Value& stored : described.at("pieces").items()) {
      Piece piece{.start = stored.at("start").integers(), .shape = stored.at("shape").integers()};
      const SourcePtr& file = files_[stored.at("file").str()];
      if (!file) damaged("it lies in a file that the manifest does not list");
      const auto offset = static_cast<std::uint64_t>(stored.at("offset").integer());
      const std::uint64_t bytes = byte_size(tensor.dtype, piece.shape);
      if (!fits(offset, bytes, file->size())) damaged("it reaches past the end of its file");
      std::vector<SourcePtr> blocks;
      for_each_block(bytes, block_size_, [&](std::uint64_t at, std::size_t size) {
        const Value& checksum = stored.at("crc32c").item(blocks.size());
        blocks.push_back(std::make_shared<StoredBlock>(file, offset + at, size, checksum.integer()));
      });
      piece.source = concatenate(std::move(blocks));
      pieces.push_back(std::move(piece));
    }
    const bool whole = pieces.size() == 1 && pieces[0].shape == tensor.shape;
    tensor.source = whole ? pieces[0].source : assemble(std::move(pieces), size_of(tensor.dtype), tensor.shape);
    return tensor;
  }

  Value manifest_;
  std::int64_t block_size_;
  Checkpoint checkpoint_{.description = "tensorkeep step"};
  std::unordered_map<std::string, SourcePtr> files_;
  std::unordered_set<std::string> removed_files_;
  std::unordered_set<std::string> removed_tensors_;
  std::unordered_map<std::string, Role> roles_;
};

bool has_marker(FileSystem& fs, const std::string& folder) {
  return std::ranges::binary_search(fs.list(folder), kStateRemovedMarker);
}

std::optional<Checkpoint> read_step(const Input& input) {
  // A second sign is looked for, so that damage to the first bytes reads as damage.
  const bool ours = input.head.starts_with(kSignature) ||
                    (base_name(input.path) == kManifestName &&
                     (contains(input.head, R"("block_size":)") || parse_attempt(base_name(folder_of(input.path)))));
  if (!ours) return std::nullopt;
  const auto open_now = [&](const std::string& name, const ListedFile& listed, Checkpoint& step) {
    return with_header_checked(input.open_part(name, step), name, listed);
  };
  const std::string folder = folder_of(input.path);
  const Value manifest = parse_manifest(read_all(*input.file, limits::kDocumentBytes));
  const bool had_marker = has_marker(input.fs, folder);
  try {
    return StepReader(folder, manifest, had_marker).read(open_now, true);
  } catch (const Error&) {
    // Its training state may have gone just now.
    if (had_marker || !has_marker(input.fs, folder)) throw;
  }
  return StepReader(folder, manifest, true).read(open_now, true);
}

Checkpoint read_without_opening(FileSystem& fs, const std::string& folder, Value manifest, bool state_was_removed) {
  const auto open_later = [&](const std::string& name, const ListedFile& listed, Checkpoint& step) {
    const std::string& path = step.files.emplace_back(path_inside(folder, name));
    return deferred_source(listed.size, [fs = fs.shared_from_this(), path, name, listed] {
      try {
        return with_header_checked(fs->open(path), name, listed);
      } catch (const IoError& error) {
        if (error.code() != ENOENT) throw;
        damaged("its part {} is missing", quote(name));
      }
    });
  };
  Checkpoint step = StepReader(folder, std::move(manifest), state_was_removed).read(open_later, false);
  step.format = manifest_format().name;
  finish_reading(step, fs);
  return step;
}

}  // namespace

Format manifest_format() {
  return {.name = "tensorkeep", .read = read_step, .is_run_step = true, .written_as = "safetensors"};
}

Checkpoint open_step_lazily(FileSystem& fs, const std::string& folder) {
  Value manifest = read_step_manifest(fs, folder);
  return with_context(folder,
                      [&] { return read_without_opening(fs, folder, std::move(manifest), has_marker(fs, folder)); });
}

void check_manifest(FileSystem& fs, const std::string& folder, std::string_view manifest) {
  check_large_values(read_without_opening(fs, folder, parse_manifest(manifest), false));
}

}  // namespace tensorkeep
