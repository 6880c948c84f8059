#include "store/journal.h"

#include <cerrno>
#include <charconv>
#include <set>
#include <span>

#include "core/limits.h"
#include "io/crc.h"
#include "io/partial_outputs.h"
#include "io/paths.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr int kNewestVersion = 2;
constexpr std::size_t kReadsAtOnce = 8;
constexpr std::uint64_t kBlock = 128;
constexpr int kMostAttempts = 10'000;

std::string escaped(std::string_view field) {
  std::string result;
  for (const char c : field)
    result += c == '%' || static_cast<unsigned char>(c) < 0x20 ? "%" + hex({&c, 1}) : std::string(1, c);
  return result;
}

std::string unescaped(std::string_view field) {
  std::string result;
  for (std::size_t at = 0; (at = field.find('%')) != std::string_view::npos && at + 3 <= field.size();
       field.remove_prefix(at + 3)) {
    unsigned byte = 0;
    std::from_chars(&field[at + 1], field.data() + at + 3, byte, 16);
    result.append(field.substr(0, at)) += static_cast<char>(byte);
  }
  return result.append(field);
}

std::uint32_t checksum_of(std::string_view body) { return crc(Crc::kCastagnoli, bytes_of(body)); }

std::string encode(int version, std::uint64_t number, const Journal::Record& record) {
  std::string body = text("{}\t{}", version, number);
  for (const std::string& field : record) body += '\t' + escaped(field);
  return text("{}\t{}\n", body, checksum_of(body));
}

struct Decoded {
  int version = 1;
  std::uint64_t number = 0;
  Journal::Record record;
};

/// Nothing if it is damaged.
std::optional<Decoded> decode(std::string_view line) {
  const std::size_t last_tab = line.rfind('\t');
  if (last_tab == std::string_view::npos ||
      parse_int(trim(line.substr(last_tab))) != checksum_of(line.substr(0, last_tab)))
    return std::nullopt;
  const auto fields = split(line.substr(0, last_tab), '\t');
  const std::int64_t version = parse_int(fields[0]).value_or(0);
  if (version < 1 || version > kNewestVersion) {
    fail("the run is of format version {}, and this tensorkeep reads up to {}\n  hint: upgrade tensorkeep",
         quote(fields[0]), kNewestVersion);
  }
  if (fields.size() < 3) return std::nullopt;
  Journal::Record record;
  record.reserve(fields.size() - 2);
  const bool has_escapes = contains(line, "%");
  for (const std::string_view field : std::span(fields).subspan(2))
    record.push_back(has_escapes ? unescaped(field) : std::string(field));
  return Decoded{static_cast<int>(version), static_cast<std::uint64_t>(parse_int(fields[1]).value_or(-1)),
                 std::move(record)};
}

std::optional<std::uint64_t> number_in(std::string_view name, std::string_view extension) {
  const auto number = name.ends_with(extension) ? parse_int(without_suffix(name, extension)) : std::nullopt;
  return number && *number >= 0 ? std::optional<std::uint64_t>(*number) : std::nullopt;
}

}  // namespace

std::string Journal::record_path(std::uint64_t number) const {
  return join_path(folder_, text("{:010}.record", number));
}

std::string Journal::pack_path(std::uint64_t block) const {
  return join_path(folder_, text("{:010}.pack", block * kBlock));
}

/// Returns whether it is that record, undamaged.
bool Journal::apply_next(std::string_view line) {
  const auto decoded = decode(line);
  const bool is_whole = decoded && decoded->number == next_;
  ++next_;
  if (is_whole) version_ = std::max(version_, decoded->version);
  apply_(is_whole ? decoded->record : Record());
  return is_whole;
}

void Journal::consume(std::string_view line) {
  std::string& block = unpacked_[next_ / kBlock];
  block += apply_next(line) ? line : "damaged\n";
}

void Journal::consume_pack(std::string_view pack) {
  const std::uint64_t end = (next_ / kBlock + 1) * kBlock;
  unpacked_.erase(next_ / kBlock);
  // A pack that was copied in part may lie beside the records that it was made of.
  const auto fill_gap_before = [&](std::uint64_t number) {
    while (next_ < number) apply_next(fs_.read_if_present(record_path(next_)).value_or(""));
  };
  for (const std::string_view line : split(pack, '\n')) {
    const auto decoded = decode(line);
    if (!decoded || decoded->number < next_ || decoded->number >= end) continue;
    fill_gap_before(decoded->number);
    ++next_;
    version_ = std::max(version_, decoded->version);
    apply_(decoded->record);
  }
  fill_gap_before(end);
}

/// From the next record to the end of its block, or of the journal. One that is lost is empty.
std::vector<std::string> Journal::read_records(std::uint64_t listed_end) {
  const std::uint64_t block_end = (next_ / kBlock + 1) * kBlock;
  std::vector<std::string> lines(std::clamp(listed_end, next_, block_end) - next_);
  parallel_for(lines.size(), is_url(folder_) ? kReadsAtOnce : 1, [&](std::size_t i, std::size_t) {
    lines[i] = fs_.read_if_present(record_path(next_ + i)).value_or("");
  });
  while (next_ + lines.size() < block_end) {
    auto line = fs_.read_if_present(record_path(next_ + lines.size()));
    if (!line) break;
    lines.push_back(*std::move(line));
  }
  return lines;
}

void Journal::refresh() {
  // The listing tells a lost record from one that is yet to come.
  std::uint64_t listed_end = 0;
  const std::vector<std::string> names = fs_.list(folder_);
  for (const std::string& name : names) {
    if (const auto number = number_in(name, ".record")) listed_end = std::max(listed_end, *number + 1);
    if (const auto number = number_in(name, ".pack")) listed_end = std::max(listed_end, *number);
  }
  if (listed_end > next_ + 16 * kBlock * (names.size() + 1)) {
    damaged("{}: most of the run's journal is missing\n  hint: move this folder away, and run `tensorkeep repair`",
            folder_);
  }
  while (true) {
    const std::uint64_t block = next_ / kBlock;
    std::optional<std::string> pack;
    if (std::ranges::binary_search(names, base_name(pack_path(block)))) pack = fs_.read_if_present(pack_path(block));
    const std::vector<std::string> lines = pack ? std::vector<std::string>() : read_records(listed_end);
    // If the block was packed meanwhile, its names are free again, and what we read there may not be its records.
    if (!pack) pack = fs_.read_if_present(pack_path(block));
    if (pack) {
      with_context(folder_, [&] { consume_pack(*pack); });
      continue;
    }
    for (const std::string& line : lines) with_context(folder_, [&] { consume(line); });
    if (next_ / kBlock == block) return;
  }
}

bool Journal::claim(const std::string& line) {
  try {
    if (!fs_.write(record_path(next_), line, false)) return false;
  } catch (const IoError& error) {
    // A new writer's tidy() took our temporary file.
    if (error.code() == ENOENT) return false;
    throw;
  }
  const auto pack = fs_.read_if_present(pack_path(next_ / kBlock));
  if (!pack || contains(*pack, line)) return true;
  fs_.remove(record_path(next_));
  return false;
}

bool Journal::append(const std::function<std::optional<Record>()>& compose, int version) {
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    const auto record = compose();
    if (!record) return false;
    const std::string line = encode(version, next_, *record);
    if (line.size() > limits::kHeaderBytes)
      fail("{}: a record would be over the limit of {}", folder_, human_size(limits::kHeaderBytes));
    if (claim(line)) {
      consume(line);
      pack_full_blocks();
      return true;
    }
    refresh();
  }
  throw IoError(text("{}: cannot append to the run's journal", folder_), EBUSY);
}

void Journal::pack_full_blocks() try {
  while (!unpacked_.empty() && unpacked_.begin()->first < next_ / kBlock) {
    const auto& [block, lines] = *unpacked_.begin();
    // Only whoever wrote the pack knows it to be durable, and so may remove the records.
    if (lines.size() <= limits::kHeaderBytes && fs_.write(pack_path(block), lines, false)) {
      for (std::uint64_t i = 0; i < kBlock; ++i) fs_.remove(record_path(block * kBlock + i));
    }
    unpacked_.erase(unpacked_.begin());
  }
} catch (const IoError&) {  // NOLINT(bugprone-empty-catch): the record is in; packing is tried again with the next.
}

void Journal::tidy() {
  const std::vector<std::string> names = fs_.list(folder_);
  fs_.flush_removals(folder_);
  std::set<std::uint64_t> packs_read;
  std::set<std::uint64_t> packed;
  for (const std::string& name : names) {
    const auto number = number_in(name, ".record");
    const bool has_pack = number && std::ranges::binary_search(names, base_name(pack_path(*number / kBlock)));
    if (has_pack && packs_read.insert(*number / kBlock).second) {
      const std::string pack = fs_.read(pack_path(*number / kBlock));
      for (const std::string_view line : split(pack, '\n')) {
        if (const auto decoded = decode(line)) packed.insert(decoded->number);
      }
    }
    if ((number && packed.contains(*number)) || is_temporary_name(name)) fs_.remove(join_path(folder_, name));
  }
}

}  // namespace tensorkeep
