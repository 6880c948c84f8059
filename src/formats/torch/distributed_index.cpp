#include "formats/torch/distributed_index.h"

#include <deque>
#include <unordered_map>

#include "containers/pickle.h"
#include "core/limits.h"
#include "formats/torch/torch.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::torch {
namespace {

/// A torch.Size.
Shape sizes(const Value& value) {
  const Value& numbers = value.instance() ? value.instance()->arguments.item(0) : value;
  if (numbers.items().size() > limits::kRank) damaged("a shape has more than {} dimensions", limits::kRank);
  return numbers.integers();
}

DType dtype_of(const Value& properties) {
  const Value* state = properties.instance() ? &properties.instance()->state : nullptr;
  const std::string name = (state && state->is_sequence() ? state->item(0) : properties.at("dtype")).class_name();
  const auto dtype = find_dtype(std::string_view(name).substr(name.rfind('.') + 1));
  if (!dtype || !holds(*dtype) || info(*dtype).block_elements > 1) fail("unknown dtype {}", quote(name));
  return *dtype;
}

struct ChunkRecord {
  Shape start;
  Shape shape;

  static ChunkRecord from(const Value& object) { return {sizes(object.at("offsets")), sizes(object.at("sizes"))}; }
};

struct KeyRecord {
  Value name;
  Shape start;

  static KeyRecord from(const Value& object) {
    if (!object.at("fqn").is(Value::Kind::kString)) damaged("a piece has no name");
    return {object["fqn"], object["offset"].is_null() ? Shape() : sizes(object["offset"])};
  }
};

struct RangeRecord : StoredRange {
  static RangeRecord from(const Value& object) {
    if (!object["transform_descriptors"].items().empty())
      fail("it is compressed by a stream transform, which is not supported");
    const Value& file = object.at("relative_path");
    if (file.str().ends_with(".safetensors"))
      fail("it is stored as safetensors\n  hint: open {} itself", quote(file.str()));
    return {{file, object.at("offset").integer(), object.at("length").integer()}};
  }
};

/// In the pickle's place, each record is its number in here.
template <class Record>
class RecordTable {
 public:
  Value add(const Value& object) {
    if (records_.size() == limits::kChunks) fail("it holds more than the limit of {} chunks", limits::kChunks);
    records_.push_back(Record::from(object));
    return records_.size() - 1;
  }

  const Record& at(const Value& number_or_object) {
    const auto number =
        static_cast<std::size_t>((number_or_object.has_node() ? add(number_or_object) : number_or_object).integer());
    if (number >= records_.size()) damaged("it holds a number in the place of a record");
    return records_[number];
  }

 private:
  std::deque<Record> records_;
};

class IndexReader {
 public:
  std::vector<IndexEntry> read(const SourcePtr& file) {
    const Value metadata = read_pickle(file, [&](const Value& object) { return condense(object); });
    for (const auto& [key, range] : metadata.at("storage_data").entries()) {
      const KeyRecord& record = keys_.at(key);
      places_[record.name.str()].push_back({&record.start, &ranges_.at(range)});
    }
    std::unordered_map<std::string_view, Value> paths;
    if (const Value& planned = metadata["planner_data"]; planned.is(Value::Kind::kMap)) {
      for (const auto& [name, keys] : planned.entries()) paths[name.str()] = keys;
    }
    std::vector<IndexEntry> entries;
    for (const auto& [name, described] : metadata.at("state_dict_metadata").entries()) {
      IndexEntry& entry = entries.emplace_back(IndexEntry{.name = name.str(), .keys = paths[name.str()]});
      with_context(quote(entry.name), [&, &description = described] { describe(description, entry); });
    }
    return entries;
  }

 private:
  struct Place {
    const Shape* start;
    const StoredRange* range;
  };

  std::optional<Value> condense(const Value& object) {
    const Value& type = object.instance()->type;
    const std::string_view name = type.is(Value::Kind::kClass) ? std::string_view(type.str()) : "";
    if (name.ends_with("\nChunkStorageMetadata")) return chunks_.add(object);
    if (name.ends_with("\nMetadataIndex")) return keys_.add(object);
    if (name.ends_with("\n_StorageInfo")) return ranges_.add(object);
    return std::nullopt;
  }

  void describe(const Value& described, IndexEntry& entry) {
    std::vector<Place> places = std::move(places_[entry.name]);
    const auto start_of = [](const Place& place) -> const Shape& { return *place.start; };
    std::ranges::stable_sort(places, {}, start_of);
    const auto add_chunk = [&](const Shape& start, const Shape& shape) {
      const auto found = std::ranges::lower_bound(places, start, {}, start_of);
      if (found == places.end() || *found->start != start)
        damaged("the metadata does not say where its piece at {} is", to_string(start));
      entry.chunks.push_back({start, shape, *found->range});
    };
    if (described["chunks"].is_null()) return add_chunk({}, {});
    entry.dtype = dtype_of(described.at("properties"));
    entry.shape = sizes(described.at("size"));
    entry.chunks.reserve(described["chunks"].items().size());
    for (const Value& chunk : described["chunks"].items()) {
      const ChunkRecord& box = chunks_.at(chunk);
      if (element_count(box.shape) > 0) add_chunk(box.start, box.shape);
    }
  }

  RecordTable<ChunkRecord> chunks_;
  RecordTable<KeyRecord> keys_;
  RecordTable<RangeRecord> ranges_;
  std::unordered_map<std::string_view, std::vector<Place>> places_;
};

}  // namespace

bool starts_like_distributed_index(std::string_view head) {
  // The first thing in the pickle is the class of the whole, and the first in a dict would be a key.
  constexpr std::size_t kBeforeClass = 16;
  const std::size_t module = head.find("torch.distributed.");
  return module < kBeforeClass && contains(head, "state_dict_metadata");
}

std::vector<IndexEntry> read_distributed_index(const SourcePtr& file) { return IndexReader().read(file); }

}  // namespace tensorkeep::torch
