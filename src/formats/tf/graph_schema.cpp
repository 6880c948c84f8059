#include "formats/tf/graph_file.h"
#include "formats/tf/protos.h"

namespace tensorkeep::tf {
namespace {

// The fields that running a graph depends on. Debugging information and a SavedModel's object graph are not here.
// clang-format off
constexpr FieldSpec kFields[] = {
    {"SavedModel", "saved_model_schema_version", 1, "int"}, {"SavedModel", "meta_graphs", 2, "MetaGraphDef"},
    {"MetaGraphDef", "meta_info_def", 1, "MetaInfo"}, {"MetaGraphDef", "graph_def", 2, "GraphDef"},
    {"MetaGraphDef", "saver_def", 3, "SaverDef"}, {"MetaGraphDef", "collection_def", 4, "CollectionEntry"},
    {"MetaGraphDef", "signature_def", 5, "SignatureEntry"}, {"MetaGraphDef", "asset_file_def", 6, "Asset"},
    {"MetaInfo", "tags", 4, "string"}, {"MetaInfo", "tensorflow_version", 5, "string"},
    {"MetaInfo", "stripped_default_attrs", 7, "int"},
    {"SaverDef", "filename_tensor_name", 1, "string"}, {"SaverDef", "save_tensor_name", 2, "string"},
    {"SaverDef", "restore_op_name", 3, "string"}, {"SaverDef", "max_to_keep", 4, "int"},
    {"SaverDef", "sharded", 5, "int"}, {"SaverDef", "version", 7, "int"},
    {"CollectionEntry", "key", 1, "string"}, {"CollectionEntry", "value", 2, "Collection"},
    {"Collection", "node_list", 1, "StringList"}, {"Collection", "bytes_list", 2, "StringList"},
    {"Collection", "any_list", 5, "AnyList"},
    {"StringList", "value", 1, "string"},
    {"AnyList", "value", 1, "Any"},
    {"Any", "type_url", 1, "string"}, {"Any", "value", 2, "string"},
    {"Any", "type.googleapis.com/tensorflow.AssetFileDef", 2, "Asset"},
    {"Asset", "tensor_info", 1, "TensorInfo"}, {"Asset", "filename", 2, "string"},
    {"SignatureEntry", "key", 1, "string"}, {"SignatureEntry", "value", 2, "Signature"},
    {"Signature", "inputs", 1, "TensorInfoEntry"}, {"Signature", "outputs", 2, "TensorInfoEntry"},
    {"Signature", "method_name", 3, "string"},
    {"TensorInfoEntry", "key", 1, "string"}, {"TensorInfoEntry", "value", 2, "TensorInfo"},
    {"TensorInfo", "name", 1, "string"}, {"TensorInfo", "dtype", 2, "int"}, {"TensorInfo", "tensor_shape", 3, "Shape"},
    {"GraphDef", "node", 1, "Node"}, {"GraphDef", "library", 2, "Library"}, {"GraphDef", "version", 3, "int"},
    {"GraphDef", "versions", 4, "Versions"},
    {"Versions", "producer", 1, "int"}, {"Versions", "min_consumer", 2, "int"}, {"Versions", "bad_consumers", 3, "int"},
    {"Node", "name", 1, "string"}, {"Node", "op", 2, "string"}, {"Node", "input", 3, "string"},
    {"Node", "device", 4, "string"}, {"Node", "attr", 5, "AttrEntry"},
    {"AttrEntry", "key", 1, "string"}, {"AttrEntry", "value", 2, "Attr"},
    {"Attr", "list", 1, "AttrList"}, {"Attr", "s", 2, "string"}, {"Attr", "i", 3, "int"}, {"Attr", "f", 4, "float"},
    {"Attr", "b", 5, "int"}, {"Attr", "type", 6, "int"}, {"Attr", "shape", 7, "Shape"}, {"Attr", "tensor", 8, "Tensor"},
    {"Attr", "placeholder", 9, "string"}, {"Attr", "func", 10, "NameAttrs"},
    {"AttrList", "s", 2, "string"}, {"AttrList", "i", 3, "int"}, {"AttrList", "f", 4, "float"},
    {"AttrList", "b", 5, "int"}, {"AttrList", "type", 6, "int"}, {"AttrList", "shape", 7, "Shape"},
    {"AttrList", "tensor", 8, "Tensor"}, {"AttrList", "func", 9, "NameAttrs"},
    {"NameAttrs", "name", 1, "string"}, {"NameAttrs", "attr", 2, "AttrEntry"},
    {"Shape", "dim", 2, "Dim"}, {"Shape", "unknown_rank", 3, "int"},
    {"Dim", "size", 1, "int"}, {"Dim", "name", 2, "string"},
    {"Tensor", "dtype", 1, "int"}, {"Tensor", "tensor_shape", 2, "Shape"}, {"Tensor", "tensor_content", 4, "string"},
    {"Tensor", "float_val", 5, "float"}, {"Tensor", "double_val", 6, "double"}, {"Tensor", "int_val", 7, "int"},
    {"Tensor", "string_val", 8, "string"}, {"Tensor", "scomplex_val", 9, "float"}, {"Tensor", "int64_val", 10, "int"},
    {"Tensor", "bool_val", 11, "int"}, {"Tensor", "dcomplex_val", 12, "double"}, {"Tensor", "half_val", 13, "int"},
    {"Tensor", "uint32_val", 16, "int"}, {"Tensor", "uint64_val", 17, "int"}, {"Tensor", "float8_val", 18, "string"},
    {"Library", "function", 1, "Function"}, {"Library", "gradient", 2, "Gradient"},
    {"Gradient", "function_name", 1, "string"}, {"Gradient", "gradient_func", 2, "string"},
    {"Function", "signature", 1, "OpDef"}, {"Function", "node_def", 3, "Node"}, {"Function", "ret", 4, "StringEntry"},
    {"Function", "attr", 5, "AttrEntry"}, {"Function", "control_ret", 6, "StringEntry"},
    {"Function", "arg_attr", 7, "ArgAttrsEntry"},
    {"StringEntry", "key", 1, "string"}, {"StringEntry", "value", 2, "string"},
    {"ArgAttrsEntry", "key", 1, "int"}, {"ArgAttrsEntry", "value", 2, "ArgAttrs"},
    {"ArgAttrs", "attr", 1, "AttrEntry"},
    {"OpDef", "name", 1, "string"}, {"OpDef", "input_arg", 2, "Arg"}, {"OpDef", "output_arg", 3, "Arg"},
    {"OpDef", "attr", 4, "AttrDef"}, {"OpDef", "is_stateful", 17, "int"}, {"OpDef", "control_output", 20, "string"},
    {"Arg", "name", 1, "string"}, {"Arg", "type", 3, "int"}, {"Arg", "type_attr", 4, "string"},
    {"Arg", "number_attr", 5, "string"}, {"Arg", "type_list_attr", 6, "string"},
    {"Arg", "handle_data", 7, "HandleData"},
    {"HandleData", "dtype", 1, "int"}, {"HandleData", "shape", 2, "Shape"},
    {"AttrDef", "name", 1, "string"}, {"AttrDef", "type", 2, "string"}, {"AttrDef", "default_value", 3, "Attr"},
    {"AttrDef", "allowed_values", 7, "Attr"},
};
// clang-format on

std::optional<std::int64_t> enumerator(std::string_view name) {
  if (name == "LEGACY") return 0;
  if (name == "V1" || name == "V2") return name[1] - '0';
  return code_from_name(name);
}

}  // namespace

const Schema& graph_schema() {
  static const Schema kSchema{kFields, enumerator};
  return kSchema;
}

}  // namespace tensorkeep::tf
