#include "trainers/logs/wandb_records.h"

#include "io/crc.h"
#include "tensorkeep/core/text.h"

// The file is blocks of 32 KiB, as in LevelDB's log, but it starts with a header and its checksums are plain CRC-32s.
// A record is one piece, or several if it crosses blocks.

namespace tensorkeep {
namespace {

constexpr std::string_view kWandbMagic = ":W&B\xe1\xbe";
/// The magic and a version.
constexpr std::size_t kWandbHeaderBytes = 7;
constexpr std::size_t kWandbBlockBytes = 32 << 10;
/// The checksum, the length and the kind.
constexpr std::size_t kPieceHeadBytes = 7;
constexpr std::size_t kLargestWandbRecord = 16 << 20;

enum class PieceKind : std::uint8_t { kWhole = 1, kFirst = 2, kMiddle = 3, kLast = 4 };

/// A crash may leave zeros where the last writes should be.
bool only_zeros_from(const Source& file, std::uint64_t start) {
  for (std::uint64_t at = start; at < file.size(); at += kBlockBytes) {
    const std::string block = read_range(file, at, std::min<std::uint64_t>(kBlockBytes, file.size() - at));
    if (block.find_first_not_of('\0') != std::string::npos) return false;
  }
  return true;
}

class PieceJoiner {
 public:
  /// The record that this piece ends, if any. It is valid until the next call.
  std::optional<std::string_view> add(PieceKind kind, std::string_view content) {
    if (kind == PieceKind::kWhole) return content;
    if (kind == PieceKind::kFirst) {
      record_.clear();
      is_open_ = true;
    }
    if (record_.size() > kLargestWandbRecord) is_open_ = false;
    if (!is_open_) return std::nullopt;
    record_.append(content);
    if (kind != PieceKind::kLast) return std::nullopt;
    is_open_ = false;
    return record_;
  }

 private:
  std::string record_;
  bool is_open_ = false;
};

}  // namespace

bool is_wandb_file(const Source& file) {
  return file.size() >= kWandbHeaderBytes && read_range(file, 0, kWandbMagic.size()) == kWandbMagic;
}

void for_each_wandb_record(const Source& file, const std::function<bool(std::string_view)>& on_record) {
  if (file.size() < kWandbHeaderBytes) return;
  if (!is_wandb_file(file)) damaged("it does not start as a W&B run's file does");
  PieceJoiner pieces;
  for (std::uint64_t start = 0; start < file.size(); start += kWandbBlockBytes) {
    const std::string block = read_range(file, start, std::min<std::uint64_t>(kWandbBlockBytes, file.size() - start));
    for (std::size_t at = start == 0 ? kWandbHeaderBytes : 0; at + kPieceHeadBytes <= block.size();) {
      const std::size_t size = load<std::uint16_t>(block.data() + at + 4);
      const std::size_t end = at + kPieceHeadBytes + size;
      if (end > block.size() && end <= kWandbBlockBytes) return;
      const std::string_view kind_and_content = std::string_view(block).substr(at + kPieceHeadBytes - 1, size + 1);
      if (end > block.size() || crc(Crc::kZip, bytes_of(kind_and_content)) != load<std::uint32_t>(block.data() + at)) {
        if (only_zeros_from(file, start + std::min(end, block.size()) - 1)) return;
        damaged("the record at byte {} fails its checksum", start + at);
      }
      const auto record = pieces.add(static_cast<PieceKind>(kind_and_content[0]), kind_and_content.substr(1));
      if (record && !on_record(*record)) return;
      at = end;
    }
  }
}

}  // namespace tensorkeep
