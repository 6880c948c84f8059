#include "core/numbers.h"
#include "core/pattern.h"
#include "formats/tf/protos.h"
#include "io/crc.h"
#include "io/cursor.h"
#include "io/paths.h"
#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

constexpr int kStep = 2, kSummary = 5;
constexpr int kValues = 1;
constexpr int kTag = 1, kSimpleValue = 2, kTensor = 8;
/// Images and graphs are stepped over unread.
constexpr std::uint64_t kLargestScalars = 1 << 16;

std::optional<double> scalar_in(const Message& value) {
  if (value.has(kSimpleValue)) return std::bit_cast<float>(static_cast<std::uint32_t>(value.integer(kSimpleValue)));
  const Message proto = value.message(kTensor);
  const auto dtype = tf::dtype_from(proto.integer(1));
  if (!dtype || !is_float(*dtype) || !proto.message(2).fields().empty()) return std::nullopt;
  double number = 0;
  widen(*dtype, bytes_of(read_range(*tf::read_tensor(proto).source, 0, size_of(*dtype))).data(), 1, &number);
  return number;
}

void add_event(const Message& event, std::string_view split, std::size_t number, Log& log) {
  for (const Message& value : event.message(kSummary).messages(kValues)) {
    const auto scalar = scalar_in(value);
    const std::string tag = value.string(kTag);
    if (!scalar || tag.ends_with("_vs_iterations") || column_of(tag) != Column::kScore) continue;
    LogRecord& record = log.records.emplace_back(LogRecord{.line = number});
    // Keras logs "epoch_loss" in the folders "train" and "validation", with the epoch, from 0, for a step.
    if (tag.starts_with("epoch_") && (split == "train" || split == "validation")) {
      record.epoch = event.integer(kStep);
      record.metrics[(split == "train" ? "" : "val_") + tag.substr(6)] = *scalar;
    } else {
      record.step = event.integer(kStep);
      record.metrics[split.empty() ? tag : text("{}/{}", split, tag)] = *scalar;
    }
  }
}

}  // namespace

bool is_event_file(std::string_view name) { return contains(name, "tfevents") && !name.ends_with(".profile-empty"); }

void read_events(FileSystem& fs, const std::string& path, std::string_view split, Log& log) {
  Cursor in(fs.open(path), 0, kBlockBytes);
  const auto checked = [&](std::uint64_t size) {
    std::string bytes(in.take(size));
    if (masked(crc(Crc::kCastagnoli, bytes_of(bytes))) != in.number<std::uint32_t>())
      damaged("{}: the record before byte {} fails its checksum", path, in.position());
    return bytes;
  };
  // The last record of a live file may be unfinished.
  for (std::size_t number = 1; in.remaining() >= 12; ++number) {
    const auto size = load<std::uint64_t>(checked(8).data());
    if (!fits(size, 4, in.remaining())) break;
    if (size > kLargestScalars) {
      in.skip(size + 4);
    } else {
      with_context(path, [&] { add_event(Message(checked(size)), split, number, log); });
    }
  }
}

void read_event_folder(FileSystem& fs, const std::string& folder, Log& log, int depth) {
  static const Pattern kSplit(R"((train|eval|val|valid|validation|dev|test)(_\w+)?$)");
  static const Pattern kCheckpointFolder(R"((checkpoint|ckpt|step|epoch)[\w=-]*\d$|variables$)");
  const std::string own_name = base_name(spelled_out(folder));
  for (const std::string& name : fs.list(folder)) {
    const std::string path = join_path(folder, name);
    if (is_event_file(name)) {
      read_events(fs, path, kSplit.match(own_name) ? own_name : "", log);
    } else if (depth > 0 && !name.starts_with('.') && !contains(name, ".data-") && !kCheckpointFolder.match(name) &&
               fs.is_directory(path)) {
      read_event_folder(fs, path, log, depth - 1);
    }
  }
}

}  // namespace tensorkeep
