#include "containers/hdf5.h"

#include "containers/msgpack.h"
#include "io/process.h"
#include "tensorkeep/containers/hdf5_worker.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

Value encode_array(const Hdf5Array& array) {
  return Value::list({array.name, name_of(array.dtype), Value::list_of(array.shape), Value::list_of(array.strings),
                      array.fixed_width, array.numbers});
}

Hdf5Array decode_array(const Value& encoded) {
  Hdf5Array array{.name = encoded.item(0).str(),
                  .dtype = parse_dtype(encoded.item(1).str()),
                  .shape = encoded.item(2).integers(),
                  .fixed_width = encoded.item(4).truthy(),
                  .numbers = encoded.item(5).str()};
  for (const Value& string : encoded.item(3).items()) array.strings.push_back(string.str());
  return array;
}

}  // namespace

Hdf5Array Hdf5Array::of_string(std::string name, std::string content) {
  return {.name = std::move(name), .strings = {std::move(content)}};
}

Hdf5Array Hdf5Array::of_strings(std::string name, std::vector<std::string> content) {
  return {.name = std::move(name), .shape = {static_cast<std::int64_t>(content.size())}, .strings = std::move(content)};
}

const Hdf5Array* Hdf5Node::attribute(std::string_view name) const {
  const auto found = std::ranges::find(attributes, name, &Hdf5Array::name);
  return found == attributes.end() ? nullptr : &*found;
}

std::string Hdf5Node::text_of(std::string_view name) const {
  const Hdf5Array* found = attribute(name);
  return found && found->strings.size() == 1 ? found->strings[0] : "";
}

void Hdf5Node::set(Hdf5Array attribute) {
  erase(attribute.name);
  attributes.push_back(std::move(attribute));
}

void Hdf5Node::erase(std::string_view name) {
  std::erase_if(attributes, [&](const Hdf5Array& attribute) { return attribute.name == name; });
}

std::string encode_nodes(const std::vector<Hdf5Node>& nodes) {
  std::string encoded;
  for (const Hdf5Node& node : nodes) {
    const Value attributes = Value::list();
    for (const Hdf5Array& attribute : node.attributes) attributes.push_back(encode_array(attribute));
    encoded += to_msgpack(Value::list(
        {node.path, attributes, node.dataset ? encode_array(*node.dataset) : Value(), node.offset, node.big_endian}));
  }
  return encoded;
}

std::vector<Hdf5Node> decode_nodes(const SourcePtr& encoded) {
  std::vector<Hdf5Node> nodes;
  for (Cursor in(encoded); !in.at_end();) {
    const Value fields = read_msgpack(in);
    Hdf5Node& node = nodes.emplace_back(Hdf5Node{.path = fields.item(0).str(), .big_endian = fields.item(4).truthy()});
    for (const Value& attribute : fields.item(1).items()) node.attributes.push_back(decode_array(attribute));
    if (!fields.item(2).is_null()) node.dataset = decode_array(fields.item(2));
    if (!fields.item(3).is_null()) node.offset = fields.item(3).integer();
  }
  return nodes;
}

std::vector<Hdf5Node> read_hdf5(const SourcePtr& content, const SourcePtr& holder, std::uint64_t offset) {
  const bool in_place = holder && holder->descriptor() >= 0;
  const SourcePtr file = in_place ? holder : spool(*content);
  const std::string start = std::to_string(in_place ? offset : 0);
  const std::string size = std::to_string(content->size());
  std::vector<Hdf5Node> nodes = decode_nodes(run_hdf5_worker({"list", start, size}, file->descriptor()));
  for (Hdf5Node& node : nodes) {
    if (!node.dataset) continue;
    with_context("dataset " + quote(node.path), [&] {
      const DType dtype = node.dataset->dtype;
      const std::uint64_t bytes = byte_size(dtype, node.dataset->shape);
      if (node.offset || bytes == 0) {
        node.data = slice(content, node.offset.value_or(0), bytes);
      } else {
        const auto unpack = [=, path = node.path] {
          return read_all(*run_hdf5_worker({"read", start, size, path}, file->descriptor()));
        };
        node.data = decoded_source(bytes, unpack, content);
      }
      if (node.big_endian) node.data = byte_swapped(node.data, size_of(dtype));
    });
  }
  return nodes;
}

SourcePtr build_hdf5(const std::vector<Hdf5Node>& nodes) {
  // The worker writes the structure with holes for the data, which take no memory, and says where the holes are.
  const ScratchFile request(encode_nodes(nodes));
  const ScratchFile skeleton_file;
  Cursor offsets(run_hdf5_worker({"create"}, request.descriptor(), skeleton_file.descriptor()));
  std::vector<std::pair<std::uint64_t, SourcePtr>> holes;
  for (const Hdf5Node& node : nodes) {
    if (!node.dataset) continue;
    const auto offset = offsets.number<std::uint64_t>();
    if (node.data->size() > 0) holes.emplace_back(offset, node.data);
  }
  std::ranges::sort(holes);
  const SourcePtr skeleton = skeleton_file.content();
  std::vector<SourcePtr> parts;
  std::uint64_t done = 0;
  for (const auto& [offset, data] : holes) {
    parts.push_back(slice(skeleton, done, offset - done));
    parts.push_back(data);
    done = offset + data->size();
  }
  parts.push_back(slice(skeleton, done, skeleton->size() - done));
  return concatenate(std::move(parts));
}

}  // namespace tensorkeep
