#include "formats/manifest.h"

#include <mutex>

#include "containers/json.h"
#include "containers/tree_json.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/views.h"
#include "io/checksummed.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kSignature = R"({"format":"tensorkeep",)";
constexpr std::string_view kSeal = R"(,"crc32c":)";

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

class StepReader {
 public:
  explicit StepReader(const Input& input)
      : input_(input), manifest_(unseal(read_all(*input.file, limits::kDocumentBytes))) {
    if (const std::int64_t version = manifest_.at("version").integer(); version > kStepVersion) {
      fail("it is of format version {}, and this tensorkeep reads up to {}\n  hint: upgrade tensorkeep", version,
           kStepVersion);
    }
    block_size_ = manifest_.at("block_size").integer();
    if (block_size_ < 4096) damaged("impossible block size {}", block_size_);
  }

  Checkpoint read() {
    for (const auto& [name, described] : manifest_.at("files").entries())
      files_[name.str()] = open_file(name.str(), described);
    std::unordered_map<std::string, std::size_t> index;
    for (const Value& described : manifest_.at("tensors").items()) {
      const std::string& name = described.at("name").str();
      const auto twin = index.find(described["same_as"].str_or(name));
      checkpoint_.tensors.push_back(
          twin != index.end() ? checkpoint_.tensors[twin->second]
                              : with_context("tensor " + quote(name), [&] { return tensor_from(described); }));
      checkpoint_.tensors.back().name = name;
      index.emplace(name, checkpoint_.tensors.size() - 1);
    }
    for (const auto& [key, content] : manifest_["metadata"].entries()) checkpoint_.metadata[key.str()] = content.str();
    checkpoint_.tree = decode_tree(manifest_["tree"]);
    checkpoint_.step = manifest_.at("step").integer();
    checkpoint_.path = folder_of(input_.path);
    checkpoint_.framework = framework_named(manifest_["framework"].str_or(""));
    read_stated_roles();
    assign_roles(checkpoint_);
    return std::move(checkpoint_);
  }

 private:
  /// A role that a later version has added is left to be guessed.
  void read_stated_roles() {
    for (const auto& [path, stated] : manifest_["roles"].entries()) {
      for (const Role role : {Role::kModel, Role::kOptimizer, Role::kOther}) {
        if (stated.str_or("") == name_of(role)) checkpoint_.stated_roles[path.str()] = role;
      }
    }
  }

  SourcePtr open_file(const std::string& name, const Value& described) {
    SourcePtr file = input_.open_part(name, checkpoint_);
    if (const auto size = static_cast<std::uint64_t>(described.at("size").integer()); file->size() != size) {
      damaged("{} has {} bytes, not {}", quote(name), file->size(), size);
    }
    if (crc_of(read_range(*file, 0, described.at("header_size").integer())) !=
        described.at("header_crc32c").integer()) {
      damaged("the header of {} is damaged", quote(name));
    }
    return file;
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

  const Input& input_;
  Value manifest_;
  std::int64_t block_size_ = 0;
  Checkpoint checkpoint_{.description = "tensorkeep step"};
  std::unordered_map<std::string, SourcePtr> files_;
};

std::optional<Checkpoint> read_step(const Input& input) {
  // A second sign is looked for, so that damage to the first bytes reads as damage.
  const bool ours = input.head.starts_with(kSignature) ||
                    (base_name(input.path) == kManifestName && contains(input.head, R"("block_size":)"));
  return ours ? std::optional(StepReader(input).read()) : std::nullopt;
}

}  // namespace

Format manifest_format() {
  return {.name = "tensorkeep", .read = read_step, .is_run_step = true, .written_as = "safetensors"};
}

std::uint32_t crc_of(std::string_view bytes) { return crc(Crc::kCastagnoli, bytes_of(bytes)); }

std::string sealed(const Value& object) {
  std::string json = to_json(object);
  json.pop_back();
  return text("{}{}{}}}\n", json, kSeal, crc_of(json));
}

Value unseal(std::string_view json) {
  const std::size_t seal = json.rfind(kSeal);
  if (seal == std::string_view::npos ||
      trim(json.substr(seal)) != text("{}{}}}", kSeal, crc_of(json.substr(0, seal)))) {
    damaged("it is damaged: it fails its checksum");
  }
  return parse_json(json);
}

}  // namespace tensorkeep
