// Rows from TensorBoard's event files.

#include <utility>

#include "containers/wire_fields.h"
#include "core/numbers.h"
#include "formats/tf/protos.h"
#include "io/crc.h"
#include "io/inflate.h"
#include "tensorkeep/containers/protobuf.h"
#include "tensorkeep/core/text.h"
#include "trainers/logs/readers.h"

namespace tensorkeep {
namespace {

// The numbers of fields in Event, Summary, Summary.Value and TensorProto.
constexpr int kEventStep = 2, kEventSummary = 5;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1, kValueSimple = 2, kValueTensor = 8;
constexpr int kTensorType = 1, kTensorShape = 2, kTensorContent = 4, kTensorFloats = 5;

/// A record is its length, a checksum, the event, and a checksum.
constexpr std::size_t kRecordHeadBytes = 12, kRecordTailBytes = 4;
/// Images and graphs are stepped over unread.
constexpr std::uint64_t kLargestScalars = 1 << 16;
constexpr std::size_t kMostScoresOfRow = 100'000;

std::optional<double> scalar_in_tensor(std::string_view tensor) {
  std::optional<DType> dtype;
  std::string_view content;
  for (WireFields fields(tensor); fields.next();) {
    if (fields.number() == kTensorType) dtype = tf::dtype_from(fields.integer());
    if (fields.number() == kTensorShape && !fields.bytes().empty()) return std::nullopt;
    if (fields.number() == kTensorContent || fields.number() == kTensorFloats) content = fields.bytes();
  }
  if (!dtype || !is_float(*dtype)) return std::nullopt;
  std::string stored;
  if (content.size() != size_of(*dtype)) {
    stored = read_range(*tf::read_tensor(Message(std::string(tensor))).source, 0, size_of(*dtype));
    content = stored;
  }
  double number = 0;
  widen(*dtype, bytes_of(content).data(), 1, &number);
  return number;
}

/// Joins the scalars that follow each other with one step into a row, so that an "epoch" among them is the row's.
class EventRows {
 public:
  EventRows(std::string_view split, LogSink& sink) : split_(split), sink_(sink) {}

  void read_event(std::string_view event) {
    ++events_read_;
    std::int64_t step = 0;
    std::string_view summary;
    for (WireFields fields(event); fields.next();) {
      if (fields.number() == kEventStep) step = fields.integer();
      if (fields.number() == kEventSummary) summary = fields.bytes();
    }
    for (WireFields fields(summary); fields.next();) {
      if (fields.number() == kSummaryValue) read_value(fields.bytes(), step);
    }
  }

  void end_row() {
    if (row_.is_placed()) sink_.add(row_);
    row_.start(events_read_);
  }

 private:
  struct Tag {
    Field field;
    bool is_wanted = true;
    /// Whether the event's step is the epoch.
    bool is_by_epoch = false;
  };

  void read_value(std::string_view value, std::int64_t step) {
    std::string_view name;
    std::optional<double> scalar;
    for (WireFields fields(value); fields.next();) {
      if (fields.number() == kValueTag) name = fields.bytes();
      if (fields.number() == kValueSimple && fields.bytes().size() == sizeof(float))
        scalar = load<float>(fields.bytes().data());
      if (fields.number() == kValueTensor) scalar = scalar_in_tensor(fields.bytes());
    }
    if (!scalar) return;
    const Tag& tag = tag_named(name);
    if (!tag.is_wanted) return;
    if (step != row_step_ || tag.is_by_epoch != row_is_by_epoch_ || row_.scores.size() == kMostScoresOfRow) end_row();
    row_step_ = step;
    row_is_by_epoch_ = tag.is_by_epoch;
    row_.add({.column = tag.is_by_epoch ? Column::kEpoch : Column::kStep}, static_cast<double>(step));
    row_.add(tag.field, *scalar);
  }

  const Tag& tag_named(std::string_view name) {
    if (const auto known = tags_.find(name); known != tags_.end()) return known->second;
    constexpr std::string_view kByEpoch = "epoch_";
    Tag tag{.field = sink_.field(name)};
    if (tag.field.column != Column::kScore) {
      tag.is_wanted = tag.field.column == Column::kEpoch;
    } else if (name.ends_with("_vs_iterations")) {
      tag.is_wanted = false;
    } else if (name.starts_with(kByEpoch) && (split_ == "train" || split_ == "validation")) {
      // "epoch_loss" in the folder "validation" is the "val_loss" of an epoch.
      tag.is_by_epoch = true;
      tag.field = sink_.field(text("{}{}", split_ == "train" ? "" : "val_", name.substr(kByEpoch.size())));
    } else if (!split_.empty()) {
      tag.field = sink_.field(text("{}/{}", split_, name));
    }
    return tags_.emplace(name, tag).first->second;
  }

  std::string_view split_;
  LogSink& sink_;
  ByName<Tag> tags_;
  LogRow row_{.line = 1};
  std::int64_t row_step_ = 0;
  bool row_is_by_epoch_ = false;
  std::size_t events_read_ = 0;
};

/// Cuts blocks of a file into events. The last record of a live file may be unfinished, and is then never given.
class EventSplitter {
 public:
  explicit EventSplitter(EventRows& rows) : rows_(rows) {}

  void feed(std::string_view block) {
    const std::size_t skipped = std::min<std::uint64_t>(bytes_to_skip_, block.size());
    bytes_to_skip_ -= skipped;
    std::string_view rest = held_.append(block.substr(skipped));
    while (rest.size() >= kRecordHeadBytes) {
      const auto size = load<std::uint64_t>(checked(rest, sizeof(std::uint64_t)).data());
      const std::uint64_t whole = kRecordHeadBytes + std::min(size, std::uint64_t{1} << 60) + kRecordTailBytes;
      if (size > kLargestScalars) {
        bytes_to_skip_ = whole - std::min<std::uint64_t>(whole, rest.size());
      } else if (whole <= rest.size()) {
        rows_.read_event(checked(rest.substr(kRecordHeadBytes), size));
      } else {
        break;
      }
      rest.remove_prefix(std::min<std::uint64_t>(whole, rest.size()));
      record_start_ += whole;
    }
    held_.erase(0, held_.size() - rest.size());
  }

  /// How many of the next bytes are of no interest. The caller then leaves them out.
  std::uint64_t take_bytes_to_skip() { return std::exchange(bytes_to_skip_, 0); }

 private:
  /// The first `size` bytes, which their checksum follows.
  std::string_view checked(std::string_view bytes, std::size_t size) const {
    const std::string_view content = bytes.substr(0, size);
    if (masked(crc(Crc::kCastagnoli, bytes_of(content))) != load<std::uint32_t>(bytes.data() + size))
      damaged("the record at byte {} fails its checksum", record_start_);
    return content;
  }

  EventRows& rows_;
  std::string held_;
  std::uint64_t bytes_to_skip_ = 0;
  std::uint64_t record_start_ = 0;
};

}  // namespace

bool is_event_file(std::string_view name) { return contains(name, "tfevents") && !name.ends_with(".profile-empty"); }

void read_events(FileSystem& fs, const std::string& path, std::string_view split, LogSink& sink) {
  const SourcePtr file = fs.open(path);
  sink.start_file(fs.stat(path).value_or(FileInfo()).modified);
  EventRows rows(split, sink);
  EventSplitter events(rows);
  with_context(path, [&] {
    if (is_gzipped(*file)) {
      read_unzipped(*file, [&](std::string_view block) { events.feed(block); });
    } else {
      for (std::uint64_t at = 0; at < file->size(); at += events.take_bytes_to_skip()) {
        const std::string block = read_range(*file, at, std::min<std::uint64_t>(kBlockBytes, file->size() - at));
        events.feed(block);
        at += block.size();
      }
    }
    rows.end_row();
  });
}

}  // namespace tensorkeep
