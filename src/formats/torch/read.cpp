#include <map>

#include "containers/pickle.h"
#include "containers/pickle_limits.h"
#include "conventions/roles.h"
#include "core/limits.h"
#include "core/tree.h"
#include "formats/torch/distributed_index.h"
#include "formats/torch/pieces.h"
#include "formats/torch/rebuild.h"
#include "formats/torch/torch.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace torch {
namespace {

using D = DType;

constexpr DTypeCode<std::string_view> kStorages[] = {
    {"FloatStorage", D::kFloat32},
    {"DoubleStorage", D::kFloat64},
    {"HalfStorage", D::kFloat16},
    {"BFloat16Storage", D::kBFloat16},
    {"LongStorage", D::kInt64},
    {"IntStorage", D::kInt32},
    {"ShortStorage", D::kInt16},
    {"CharStorage", D::kInt8},
    {"ByteStorage", D::kUInt8},
    {"UntypedStorage", D::kUInt8},
    {"BoolStorage", D::kBool},
    {"ComplexFloatStorage", D::kComplex64},
    {"ComplexDoubleStorage", D::kComplex128},
    {"QInt8Storage", D::kQInt8},
    {"QUInt8Storage", D::kQUInt8},
    {"QInt32Storage", D::kQInt32},
    {"QUInt4x2Storage", D::kQUInt4x2},
    {"QUInt2x4Storage", D::kQUInt2x4},
};

constexpr std::string_view kLegacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

const ZipReader::Member* find_pickle(const ZipReader& zip) {
  const auto found = std::ranges::find_if(zip.members(), [](const ZipReader::Member& member) {
    return member.name.ends_with("/data.pkl") && std::ranges::count(member.name, '/') == 1;
  });
  return found == zip.members().end() ? nullptr : &*found;
}

/// Freezing a module, or tracing a function, turns its weights into constants of the code.
bool constants_hold_the_weights(const ZipReader& zip, const std::string& root) {
  std::uint64_t constants = 0;
  std::uint64_t attributes = 0;
  for (const ZipReader::Member& member : zip.members()) {
    if (member.name.starts_with(root + "constants/")) constants += member.size;
    if (member.name.starts_with(root + "data/")) attributes += member.size;
  }
  // The bytecode of a mobile archive names the constants' storages too, so there they must stay as they are.
  return constants > attributes && !zip.find(root + "bytecode.pkl");
}

void add_constants(const Checkpoint& constants, Checkpoint& module) {
  for (const auto& [key, constant] : constants.tree.entries()) module.tree.instance()->state.add(key, constant);
  module.tensors.insert(module.tensors.end(), constants.tensors.begin(), constants.tensors.end());
  assign_roles(module);
}

std::shared_ptr<ScriptOrigin> script_origin(const ZipReader& zip, const std::string& root, const Checkpoint& checkpoint,
                                            bool lists_constants) {
  auto origin = std::make_shared<ScriptOrigin>();
  origin->lists_constants = lists_constants;
  for (const ZipReader::Member& member : zip.members()) {
    if (!member.name.starts_with(root)) continue;
    const std::string name = member.name.substr(root.size());
    if (lists_constants && (name == "constants.pkl" || name.starts_with("constants/"))) continue;
    if (name != "data.pkl" && name != "byteorder" && name != ".format_version" && name != kMetadataMember &&
        !name.starts_with("data/")) {
      origin->members.emplace_back(name, zip.open(member));
    }
  }
  for (const Tensor& tensor : checkpoint.tensors) origin->tensors.push_back(tensor.name);
  return origin;
}

/// The legacy format names a pickled module's class by a persistent id that also holds its source code.
Value with_plain_classes(const Value& unpickled) {
  const Replacer unwrap = [&](const Value& value, const std::string& path) -> std::optional<Value> {
    const auto class_in = [](const Value& id) {
      const bool names_class = id.class_name() == kPersistentId && id.instance() &&
                               id.instance()->arguments.item(0).item(0).str() == "module";
      return names_class ? std::optional(id.instance()->arguments.item(0).item(1)) : std::nullopt;
    };
    if (auto type = class_in(value)) return type;
    const auto type = value.instance() ? class_in(value.instance()->type) : std::nullopt;
    if (!type) return std::nullopt;
    const Value object = value.shallow_copy();
    object.node().instance->type = *type;
    return transform(object, unwrap, path);
  };
  return transform(unpickled, unwrap);
}

Checkpoint read_legacy(Cursor& in) {
  read_pickle(in);
  const Value system = read_pickle(in);
  if (!system.at("little_endian").truthy()) fail("big-endian legacy files are not supported");
  const Value unpickled = with_plain_classes(unpickle(in));
  std::map<std::string, DType> dtypes;
  visit(unpickled, [&](const Value& value, const std::string&) {
    if (value.class_name() != kPersistentId || !value.instance()) return true;
    const StorageId id = StorageId::from(value.instance()->arguments.item(0));
    dtypes.emplace(id.key, id.dtype);
    return false;
  });
  std::map<std::string, SourcePtr> storages;
  const Value keys = read_pickle(in);
  for (const Value& key : keys.items()) {
    const auto used = dtypes.find(key_text(key, 0));
    if (used == dtypes.end()) damaged("storage {} belongs to no tensor", quote(key_text(key, 0)));
    storages[used->first] = in.take_lazily(element_count({in.number<std::int64_t>()}) * size_of(used->second));
  }
  Checkpoint checkpoint = rebuild(
      unpickled,
      [&](const std::string& key) {
        if (!storages.contains(key)) damaged("storage {} is missing", quote(key));
        return storages[key];
      },
      false);
  checkpoint.description = "PyTorch legacy";
  return checkpoint;
}

std::optional<Checkpoint> read(const Input& input) {
  if (input.zip() && !is_torch_zip(*input.zip())) return std::nullopt;
  if (input.zip()) {
    Checkpoint checkpoint = read_zip(*input.zip());
    unwrap_whole_dtensors(checkpoint);
    return checkpoint;
  }
  if (input.head.size() < 3 || input.head[0] != '\x80' || input.head[1] < 2 || input.head[1] > 5) return std::nullopt;
  if (starts_like_distributed_index(input.head)) return read_distributed(input);
  Cursor in(input.file);
  const Value first = unpickle(in);
  if (first == Value(Value::Kind::kBigInt, std::string(kLegacyMagic))) return read_legacy(in);
  Checkpoint checkpoint = rebuild(
      first, [](const std::string&) -> SourcePtr { damaged("it is the pickle of a PyTorch zip, without the rest"); },
      false);
  bool embeds_storages = false;
  visit(first, [&](const Value& value, const std::string&) {
    return !(embeds_storages |= value.class_name() == "torch.storage._load_from_bytes");
  });
  if (embeds_storages || checkpoint.tensors.empty())
    fail("this pickle was not written by torch.save, and holds no NumPy arrays");
  checkpoint.description = "pickle";
  return checkpoint;
}

}  // namespace

std::vector<Tensor> ScriptOrigin::constants() const {
  std::vector<Tensor> storages;
  for (const auto& [name, bytes] : members) {
    if (!name.starts_with("constants/")) continue;
    const Shape shape = {static_cast<std::int64_t>(bytes->size())};
    storages.push_back({.name = name, .dtype = DType::kUInt8, .shape = shape, .source = bytes});
  }
  return storages;
}

std::optional<DType> dtype_of_storage(std::string_view class_name) { return dtype_for(kStorages, class_name); }

std::optional<std::string_view> storage_class(DType dtype) { return code_for(kStorages, dtype); }

bool holds(DType dtype) {
  return storage_class(dtype) || is_integer(dtype) || dtype == D::kComplex32 || dtype == D::kFloat4E2M1FN ||
         (dtype >= D::kFloat8E4M3FN && dtype <= D::kFloat8E8M0FNU) || name_of(dtype).starts_with("bits");
}

bool is_torch_zip(const ZipReader& zip) { return find_pickle(zip) != nullptr; }

Checkpoint read_zip(const ZipReader& zip) {
  const ZipReader::Member* pickle = find_pickle(zip);
  if (!pickle) damaged("the zip has no data.pkl");
  const std::string root = pickle->name.substr(0, pickle->name.find('/') + 1);
  const auto read_member = [&](std::string_view name, std::uint64_t limit) {
    const ZipReader::Member* member = zip.find(root + std::string(name));
    return member ? with_context(name, [&] { return read_all(*zip.open(*member), limit); }) : "";
  };
  const auto unpickled = [&](std::string_view name) {
    // A small zip may hold a pickle that is over the limits, and that would fill the memory before it was counted.
    const ZipReader::Member* member = zip.find(root + std::string(name));
    if (member && member->size > limits::kHeaderBytes) pickle::check_size(Cursor(zip.open(*member)));
    Cursor in(memory_source(read_member(name, limits::kDocumentBytes)));
    return unpickle(in);
  };
  const auto rebuilt = [&](const Value& value, std::string_view folder) {
    return rebuild(
        value, [&](const std::string& key) { return zip.open(zip.at(text("{}{}/{}", root, folder, key))); },
        read_member("byteorder", 16) == "big");
  };
  Checkpoint checkpoint = rebuilt(unpickled("data.pkl"), "data");
  const Value::Instance* module = checkpoint.tree.instance();
  const bool lists_constants = module && module->state.is(Value::Kind::kMap) && constants_hold_the_weights(zip, root);
  if (lists_constants) {
    const Value constants = unpickled("constants.pkl");
    const Value named = Value::map();
    for (const Value& constant : constants.items())
      named.add(text("{}{}", kConstantPrefix, named.entries().size()), constant);
    add_constants(rebuilt(named, "constants"), checkpoint);
  }
  for (Tensor& tensor : checkpoint.tensors) tensor.checksummed = zip.has_checksums();
  if (const std::string json = read_member(kMetadataMember, limits::kHeaderBytes); !json.empty())
    metadata_from_json(json, checkpoint);
  checkpoint.description = "PyTorch zip";
  if (zip.find(root + "constants.pkl")) {
    checkpoint.description = "TorchScript archive";
    checkpoint.origin = script_origin(zip, root, checkpoint, lists_constants);
    if (!lists_constants && zip.find(root + "constants/0")) {
      checkpoint.warnings.emplace_back("its code has constant tensors besides the weights; they are not listed");
    }
  }
  return checkpoint;
}

}  // namespace torch

Format torch_format() {
  return {
      .name = "torch",
      .extensions = {".pt", ".pth", ".bin", ".pth.tar"},
      .default_file = "pytorch_model.bin",
      .read = torch::read,
      .write = torch::write_zip,
      .holds = torch::holds,
      .keeps = Keeps::kObjects,
      .keeps_metadata = true,
      .framework = Framework::kPyTorch,
      .fits_model_folder = true,
      .handles_ties = true,
      // TorchScript's code is of no use without the module's tree.
      .keeps_origin = [](const Checkpoint& written) { return written.format == "torch" && !written.tree.is_null(); }};
}

}  // namespace tensorkeep
