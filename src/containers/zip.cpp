#include "containers/zip.h"

#include "core/limits.h"
#include "io/cursor.h"
#include "io/inflate.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

constexpr std::string_view kLocalHeader = "PK\x03\x04";
constexpr std::string_view kDescriptor = "PK\x07\x08";
constexpr std::string_view kDirectoryEntry = "PK\x01\x02";
constexpr std::string_view kEnd64 = "PK\x06\x06";
constexpr std::string_view kEnd64Locator = "PK\x06\x07";
constexpr std::string_view kEnd = "PK\x05\x06";
constexpr std::size_t kLocalHeaderSize = 30;
constexpr std::size_t kLocatorSize = 20;
constexpr std::size_t kEndSize = 22;
constexpr uint16_t kZip64Field = 1;
constexpr uint16_t kDeflate = 8;
/// In a 32-bit field, says that the value is in the zip64 field.
constexpr uint32_t kLarge = 0xffff'ffff;
constexpr std::size_t kAlignment = 64;

struct Directory {
  uint64_t offset;
  uint64_t size;
  std::string comment;
};

Directory find_directory(const Source& file) {
  // Most archives have no comment, so a short look at the end comes first.
  for (const uint64_t reach : {uint64_t{1024}, uint64_t{0xffff + kEndSize + kLocatorSize}}) {
    const uint64_t size = std::min(reach, file.size());
    const std::string tail = read_range(file, file.size() - size, size);
    const std::size_t end = size < kEndSize ? std::string::npos : tail.rfind(kEnd, size - kEndSize);
    if (end == std::string::npos || (end < kLocatorSize && size < file.size())) continue;
    Directory found{load<uint32_t>(&tail[end + 16]), load<uint32_t>(&tail[end + 12]),
                    tail.substr(end + kEndSize, load<uint16_t>(&tail[end + 20]))};
    if (end >= kLocatorSize && tail.substr(end - kLocatorSize, 4) == kEnd64Locator) {
      const std::string record = read_range(file, load<uint64_t>(&tail[end - kLocatorSize + 8]), 56);
      if (!record.starts_with(kEnd64)) damaged("the zip64 end record is damaged");
      found.size = load<uint64_t>(&record[40]);
      found.offset = load<uint64_t>(&record[48]);
    }
    return found;
  }
  damaged("the zip directory is missing from the end of the file ({} bytes)\n  hint: it looks cut short", file.size());
}

void read_extra_fields(const SourcePtr& extra, ZipReader::Member& member) {
  for (Cursor fields(extra); fields.remaining() >= 4;) {
    const auto id = fields.number<uint16_t>();
    Cursor field(fields.take_lazily(fields.number<uint16_t>()));
    if (id != kZip64Field) continue;
    for (uint64_t* value : {&member.size, &member.stored_size, &member.header_offset}) {
      if (*value == kLarge) *value = field.number<uint64_t>();
    }
  }
}

ZipReader::Member read_entry(Cursor& directory) {
  const std::string fixed(directory.take(46));
  if (!fixed.starts_with(kDirectoryEntry)) damaged("the zip directory is damaged");
  ZipReader::Member member{.name = std::string(directory.take(load<uint16_t>(&fixed[28]))),
                           .flags = load<uint16_t>(&fixed[8]),
                           .method = load<uint16_t>(&fixed[10]),
                           .crc = load<uint32_t>(&fixed[16]),
                           .stored_size = load<uint32_t>(&fixed[20]),
                           .size = load<uint32_t>(&fixed[24]),
                           .header_offset = load<uint32_t>(&fixed[42])};
  read_extra_fields(directory.take_lazily(load<uint16_t>(&fixed[30])), member);
  directory.skip(load<uint16_t>(&fixed[32]));
  return member;
}

/// `count` members come before `rest`.
void check_member_count(Cursor rest, uint64_t count) {
  for (; !rest.at_end(); read_entry(rest)) {
    if (++count > limits::kZipMembers) fail("the zip has more than the limit of {} members", limits::kZipMembers);
  }
}

template <class... Fields>
std::string record(std::string_view signature, Fields... fields) {
  std::string bytes(signature);
  (append(bytes, fields), ...);
  return bytes;
}

uint32_t clamped(uint64_t value) { return static_cast<uint32_t>(std::min<uint64_t>(value, kLarge)); }

/// The fields that both kinds of header have: version 4.5, UTF-8 name, trailing CRC, stored, dated 1980.
std::string common_fields(uint32_t crc, uint32_t size, std::size_t name_size, std::size_t extra_size) {
  return record("", uint16_t{45}, uint16_t{0x0808}, uint16_t{0}, uint16_t{0}, uint16_t{0x21}, crc, size, size,
                static_cast<uint16_t>(name_size), static_cast<uint16_t>(extra_size));
}

std::string descriptor(uint32_t crc, uint64_t size) {
  return size >= kLarge ? record(kDescriptor, crc, size, size) : record(kDescriptor, crc, clamped(size), clamped(size));
}

std::string directory_entry(const ZipWriter::Member& member, uint32_t crc) {
  const uint64_t size = member.content->size();
  std::string large = size >= kLarge ? record("", size, size) : "";
  if (member.header_offset >= kLarge) append(large, member.header_offset);
  const std::string extra = large.empty() ? "" : record("", kZip64Field, static_cast<uint16_t>(large.size())) + large;
  return record(kDirectoryEntry, uint16_t{45}) + common_fields(crc, clamped(size), member.name.size(), extra.size()) +
         record("", uint16_t{0}, uint16_t{0}, uint16_t{0}, uint32_t{0}, clamped(member.header_offset)) + member.name +
         extra;
}

}  // namespace

ZipReader::ZipReader(SourcePtr file) : file_(std::move(file)) {
  Directory found = find_directory(*file_);
  comment_ = std::move(found.comment);
  if (!fits(found.offset, found.size, file_->size())) damaged("the zip directory lies outside the file");
  if (found.size > limits::kZipDirectoryBytes)
    fail("the zip directory has {} bytes; the limit is {}", found.size, limits::kZipDirectoryBytes);
  for (Cursor directory(memory_source(read_range(*file_, found.offset, found.size))); !directory.at_end();) {
    if (members_.size() == limits::kValuesBeforeCounting) check_member_count(directory, members_.size());
    members_.push_back(read_entry(directory));
    has_checksums_ = has_checksums_ || members_.back().crc != 0;
    if (!index_.emplace(members_.back().name, members_.size() - 1).second) {
      damaged("the zip holds {} twice", quote(members_.back().name));
    }
  }
}

const ZipReader::Member* ZipReader::find(const std::string& name) const {
  const auto found = index_.find(name);
  return found == index_.end() ? nullptr : &members_[found->second];
}

const ZipReader::Member& ZipReader::at(const std::string& name) const {
  const Member* member = find(name);
  if (!member) damaged("the zip has no member {}", quote(name));
  return *member;
}

uint64_t ZipReader::data_offset(const Member& member) const {
  const std::string header = read_range(*file_, member.header_offset, kLocalHeaderSize + member.name.size());
  if (!header.starts_with(kLocalHeader) || !header.ends_with(member.name)) {
    damaged("the zip header of {} is damaged", quote(member.name));
  }
  return member.header_offset + kLocalHeaderSize + load<uint16_t>(&header[26]) + load<uint16_t>(&header[28]);
}

SourcePtr ZipReader::open(const Member& member) const {
  if (member.flags & 1) fail("{} is encrypted", quote(member.name));
  if (!member.is_stored() && member.method != kDeflate) {
    fail("{} is compressed by method {}, which is not deflate\n  hint: unpack it, and zip it again", quote(member.name),
         member.method);
  }
  SourcePtr content = slice(file_, data_offset(member), member.stored_size);
  if (member.method == kDeflate) content = inflated(content, member.size);
  if (content->size() != member.size) damaged("the zip gives two sizes for {}", quote(member.name));
  return has_checksums_ ? checksummed(content, Crc::kZip, member.crc) : content;
}

void ZipWriter::add(std::string name, const SourcePtr& content) {
  const uint64_t size = content->size();
  const ChecksummedPtr summed = checksummed(content, Crc::kZip);
  std::string extra = size >= kLarge ? record("", kZip64Field, uint16_t{16}, uint64_t{0}, uint64_t{0}) : "";
  const uint64_t unpadded = layout_.size() + kLocalHeaderSize + name.size() + extra.size() + 4;
  const uint64_t padding = round_up(unpadded, kAlignment) - unpadded;
  extra += record("FB", static_cast<uint16_t>(padding)) + std::string(padding, 'Z');
  members_.push_back({name, layout_.size(), summed});
  layout_.add(std::string(kLocalHeader) + common_fields(0, size >= kLarge ? kLarge : 0, name.size(), extra.size()) +
              std::move(name) + extra);
  layout_.add(summed);
  layout_.add_later(descriptor(0, size).size(), [summed] { return descriptor(summed->checksum(), summed->size()); });
}

Layout ZipWriter::finish(std::string_view comment) {
  const uint64_t offset = layout_.size();
  const uint64_t count = members_.size();
  uint64_t size = 0;
  for (const Member& member : members_) size += directory_entry(member, 0).size();
  layout_.add_later(size, [members = std::move(members_)] {
    std::string directory;
    for (const Member& member : members) directory += directory_entry(member, member.content->checksum());
    return directory;
  });
  if (count >= 0xffff || offset + size >= kLarge) {
    layout_.add(record(kEnd64, uint64_t{44}, uint16_t{45}, uint16_t{45}, uint64_t{0}, count, count, size, offset) +
                record(kEnd64Locator, uint32_t{0}, offset + size, uint32_t{1}));
  }
  const auto short_count = static_cast<uint16_t>(std::min<uint64_t>(count, 0xffff));
  if (comment.size() > 0xffff) fail("a zip file's comment cannot hold {} bytes", comment.size());
  layout_.add(record(kEnd, uint32_t{0}, short_count, short_count, clamped(size), clamped(offset),
                     static_cast<uint16_t>(comment.size())) +
              std::string(comment));
  return std::move(layout_);
}

}  // namespace tensorkeep
