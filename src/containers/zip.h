#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "io/checksummed.h"
#include "io/layout.h"

namespace tensorkeep {

inline bool looks_like_zip(std::string_view head) {
  return head.starts_with("PK\x03\x04") || head.starts_with("PK\x05\x06");
}

/// Reads stored and deflated members, with zip64. Throws DamagedError.
class ZipReader {
 public:
  struct Member {
    std::string name;
    std::uint16_t flags;
    std::uint16_t method;
    std::uint32_t crc;
    std::uint64_t stored_size;
    std::uint64_t size;
    std::uint64_t header_offset;

    bool is_stored() const { return method == 0; }
  };

  explicit ZipReader(SourcePtr file);

  const std::vector<Member>& members() const { return members_; }
  const Member* find(const std::string& name) const;
  const Member& at(const std::string& name) const;
  const std::string& comment() const { return comment_; }
  /// False if every CRC is 0, as PyTorch can be told to write them.
  bool has_checksums() const { return has_checksums_; }

  /// The member's content, which verify() checks against its CRC.
  SourcePtr open(const Member& member) const;
  /// Where in the file its stored bytes begin.
  std::uint64_t data_offset(const Member& member) const;

 private:
  SourcePtr file_;
  std::vector<Member> members_;
  std::unordered_map<std::string, std::size_t> index_;
  std::string comment_;
  bool has_checksums_ = false;
};

/// Lays out a zip of stored members whose data starts at multiples of 64, as PyTorch's do.
/// Each CRC follows its data, so the file is written in one pass.
class ZipWriter {
 public:
  void add(std::string name, const SourcePtr& content);
  void add(std::string name, std::string content) { add(std::move(name), memory_source(std::move(content))); }
  Layout finish(std::string_view comment = {});

  struct Member {
    std::string name;
    std::uint64_t header_offset;
    ChecksummedPtr content;
  };

 private:
  Layout layout_;
  std::vector<Member> members_;
};

}  // namespace tensorkeep
