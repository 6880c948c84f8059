#include <map>

#include "core/pattern.h"
#include "core/views.h"
#include "formats/tf/checkpoint.h"
#include "formats/tf/protos.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::tf {
namespace {

struct Variable {
  Tensor tensor;
  std::vector<Piece> pieces;
  std::vector<ReadStrings> texts;
};

Tensor read_slice(const SortedTable& table, const Slice& slice, DType dtype) {
  auto stored = table.find(slice.key);
  if (!stored) damaged("its slice at {} is missing", to_string(slice.start));
  return read_tensor(Message(*std::move(stored)).message(2).message(3), dtype, slice.shape);
}

void add_shard(const SortedTable& table, std::map<std::string, Variable>& variables) {
  for (const Message& described : Message(table.find("").value_or("")).message(1).messages(1)) {
    const std::string name = described.string(1);
    const auto dtype = dtype_from(described.integer(3));
    if (!dtype) fail("tensor {}: its dtype, {}, is not supported", quote(name), type_name(described.integer(3)));
    const Tensor tensor{.name = name, .dtype = *dtype, .shape = read_shape(described.message(2))};
    Variable& variable = variables.try_emplace(name, Variable{tensor}).first->second;
    if (variable.tensor.dtype != tensor.dtype || variable.tensor.shape != tensor.shape)
      damaged("the shards disagree about tensor {}", quote(name));
    for (const Message& proto : described.messages(4)) {
      const Slice slice(name, proto, tensor.shape);
      const auto decode = [table, slice, dtype = *dtype] { return read_slice(table, slice, dtype); };
      variable.texts.emplace_back([decode] { return decode().strings(); });
      variable.pieces.push_back({slice.start, slice.shape, decoded_source(byte_size(*dtype, slice.shape), [decode] {
                                   return read_all(*decode().source);
                                 })});
    }
  }
}

}  // namespace

Checkpoint read_v1(const Input& first) {
  Checkpoint checkpoint{.description = "TensorFlow V1 checkpoint"};
  std::map<std::string, Variable> variables;
  const std::string name = base_name(first.path);
  if (const auto sharded = Pattern(R"((.+)-\d{5}-of-(\d{5})$)").match(name)) {
    const std::int64_t count = parse_int((*sharded)[2]).value_or(0);
    for (std::int64_t shard = 0; shard < count; ++shard) {
      const std::string shard_name = text("{}-{:05}-of-{:05}", (*sharded)[1], shard, count);
      with_context(shard_name, [&] { add_shard(SortedTable(first.open_part(shard_name, checkpoint)), variables); });
    }
  } else {
    add_shard(SortedTable(first.file), variables);
  }
  check_tensor_count(variables.size());
  for (auto& entry : variables) {
    Variable& variable = entry.second;
    Tensor& tensor = variable.tensor;
    with_context("tensor " + quote(tensor.name), [&] {
      if (is_text(tensor.dtype)) {
        tensor.source = memory_source({});
        tensor.strings = assemble_strings(std::move(variable.pieces), std::move(variable.texts), tensor.shape);
      } else {
        tensor.source = assemble(std::move(variable.pieces), size_of(tensor.dtype), tensor.shape);
      }
    });
    checkpoint.tensors.push_back(std::move(tensor));
  }
  return checkpoint;
}

}  // namespace tensorkeep::tf
