#include "containers/tar.h"

#include <charconv>
#include <map>
#include <numeric>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kTarBlock = 512;

struct TarField {
  std::size_t at;
  std::size_t size;

  std::string_view in(std::string_view header) const {
    const std::string_view whole = header.substr(at, size);
    return whole.substr(0, whole.find('\0'));
  }
  void put(std::string& header, std::string_view content) const {
    header.replace(at, std::min(size, content.size()), content.substr(0, size));
  }
};

constexpr TarField kTarName{0, 100}, kTarMode{100, 8}, kTarSize{124, 12}, kTarTime{136, 12}, kTarChecksum{148, 8},
    kTarType{156, 1}, kTarMagic{257, 6}, kTarVersion{263, 2}, kTarPrefix{345, 155};

/// Octal; or for GNU's sizes from 8 GiB, big-endian after a first byte of 0x80.
std::uint64_t tar_number(std::string_view header, TarField field) {
  std::uint64_t number = 0;
  if (header[field.at] == '\x80') {
    for (const unsigned char byte : header.substr(field.at + field.size - 8, 8)) number = number << 8 | byte;
    return number;
  }
  const std::string_view digits = trim(field.in(header));
  if (std::from_chars(digits.data(), digits.data() + digits.size(), number, 8).ptr != digits.data() + digits.size())
    damaged("a header of the archive is damaged");
  return number;
}

std::uint64_t tar_checksum(std::string header) {
  kTarChecksum.put(header, "        ");
  return std::accumulate(header.begin(), header.end(), std::uint64_t{0},
                         [](std::uint64_t sum, unsigned char byte) { return sum + byte; });
}

/// Each is "LENGTH KEY=VALUE\n".
void read_pax_records(std::string_view records, std::map<std::string, std::string>& values) {
  while (!records.empty()) {
    const std::size_t space = records.find(' ');
    const std::size_t equals = records.find('=');
    const auto length = static_cast<std::uint64_t>(parse_int(records.substr(0, space)).value_or(0));
    if (space >= equals || equals >= length || length - equals < 2 || length > records.size())
      damaged("an extended header of the archive is damaged");
    values[std::string(records.substr(space + 1, equals - space - 1))] =
        records.substr(equals + 1, length - equals - 2);
    records.remove_prefix(length);
  }
}

std::string pax_record(std::string_view key, std::string_view value) {
  const std::string rest = text(" {}={}\n", key, value);
  std::size_t length = rest.size();
  while (std::to_string(length).size() + rest.size() != length) ++length;
  return std::to_string(length) + rest;
}

void add_tar_entry(Layout& layout, std::string_view name, const char* type, const Layout& content) {
  constexpr std::uint64_t kMostInOctal = (std::uint64_t{1} << 33) - 1;
  std::string header(kTarBlock, '\0');
  kTarName.put(header, name);
  kTarMode.put(header, "0000644");
  kTarSize.put(header, text("{:011o}", content.size() > kMostInOctal ? 0 : content.size()));
  kTarTime.put(header, "00000000000");
  kTarType.put(header, type);
  kTarMagic.put(header, "ustar");
  kTarVersion.put(header, "00");
  kTarChecksum.put(header, text("{:06o}", tar_checksum(header)));
  layout.add(memory_source(std::move(header)));
  layout.append(content);
  layout.pad_to(kTarBlock);
}

}  // namespace

bool looks_like_tar(std::string_view head) {
  return head.size() >= kTarBlock && kTarMagic.in(head).starts_with("ustar");
}

std::vector<TarMember> read_tar(const SourcePtr& archive) {
  std::vector<TarMember> members;
  std::map<std::string, std::size_t> places;
  // What the entries before say of the next.
  std::map<std::string, std::string> stated;
  for (std::uint64_t at = 0, entries = 0;; ++entries) {
    if (entries > limits::kTarEntries) fail("the archive has more than the limit of {} entries", limits::kTarEntries);
    if (!fits(at, kTarBlock, archive->size())) damaged("the archive is cut short");
    const std::string header = read_range(*archive, at, kTarBlock);
    if (header.find_first_not_of('\0') == std::string::npos) return members;
    if (tar_number(header, kTarChecksum) != tar_checksum(header)) damaged("a header of the archive fails its checksum");
    const char type = header[kTarType.at];
    const bool describes_next = type == 'x' || type == 'L';
    std::uint64_t size = tar_number(header, kTarSize);
    if (!describes_next && stated.contains("size")) size = parse_int(stated["size"]).value_or(-1);
    if (!fits(at + kTarBlock, size, archive->size())) damaged("the archive is cut short");
    const SourcePtr content = slice(archive, at + kTarBlock, size);
    at += kTarBlock + round_up(size, kTarBlock);
    if (describes_next) {
      const std::string records = read_all(*content, limits::kTarHeaderBytes);
      if (type == 'x') read_pax_records(records, stated);
      if (type == 'L') stated["path"] = records.substr(0, records.find('\0'));
      continue;
    }
    std::string name(kTarName.in(header));
    if (kTarMagic.in(header) == "ustar" && !kTarPrefix.in(header).empty())
      name = text("{}/{}", kTarPrefix.in(header), name);
    if (stated.contains("path")) name = stated["path"];
    const bool is_sparse =
        std::ranges::any_of(stated, [](const auto& one) { return one.first.starts_with("GNU.sparse"); });
    stated.clear();
    if (type == '5' || type == 'g') continue;
    if (name.starts_with("./")) name.erase(0, 2);
    const bool is_plain = !is_sparse && (type == '0' || type == '\0');
    // `tar -u` appends a file's new version.
    const auto [place, is_new] = places.try_emplace(name, members.size());
    if (is_new) members.push_back({name});
    members[place->second].content = is_plain ? content : nullptr;
  }
}

Layout tar_of(const std::vector<std::pair<std::string, Layout>>& members) {
  Layout layout;
  for (const auto& [name, content] : members) {
    const std::string records = pax_record("path", "./" + name) + pax_record("size", std::to_string(content.size()));
    add_tar_entry(layout, "./@PaxHeader", "x", Layout(records));
    add_tar_entry(layout, "./" + name, "0", content);
  }
  layout.add(memory_source(std::string(2 * kTarBlock, '\0')));
  return layout;
}

}  // namespace tensorkeep
