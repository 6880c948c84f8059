#include "formats/format.h"

#include <cerrno>
#include <unordered_set>

#include "containers/json.h"
#include "conventions/file_names.h"
#include "conventions/tensor_facts.h"
#include "core/limits.h"
#include "core/pattern.h"
#include "io/lines.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::uint64_t kHeadBytes = 4096;

/// Names the things that turn up in a checkpoint's place.
void reject_impostors(std::string_view head, std::uint64_t size) {
  if (size == 0) damaged("the file is empty");
  if (head.starts_with("version https://git-lfs")) {
    const auto real_size = Pattern(R"(\nsize (\d+))").search(head);
    fail("this is a Git LFS pointer, not the file itself, which has {} bytes\n  hint: fetch it with `git lfs pull`",
         real_size ? (*real_size)[1] : "more");
  }
  if (head.starts_with("/annex/objects/"))
    fail("this is a git-annex pointer, not the file itself\n  hint: fetch it with `git annex get`");
}

[[noreturn]] void explain_unknown(const Input& input) {
  refuse_utf16(input.head);
  const std::string start = lower(trim(input.head).substr(0, 20));
  if (start.starts_with("<!doctype") || start.starts_with("<html") || start.starts_with("<?xml")) {
    fail("this is a web page, not a checkpoint\n  hint: the download probably failed");
  }
  if (input.head.starts_with("\x1f\x8b") || (input.head.size() > 262 && input.head.substr(257, 5) == "ustar")) {
    fail("this is a gzip or tar archive, not a checkpoint\n  hint: unpack it first");
  }
  if (input.zip()) fail("this zip holds no PyTorch, Keras or NumPy checkpoint at its top\n  hint: unpack it first");
  if (input.head.find_first_not_of('\0') == std::string::npos) damaged("the file starts with nothing but zeros");
  const std::string message = text("not a checkpoint of any known format ({} bytes, starting with {})",
                                   input.file->size(), hex(input.head.substr(0, 8)));
  // Under a checkpoint's name, the likeliest cause is damage to the magic number.
  if (has_checkpoint_extension(input.path)) throw DamagedError(message);
  throw Error(message);
}

void check_limits(const Checkpoint& checkpoint, FileSystem& fs) {
  check_tensor_count(checkpoint.tensors.size());
  const Format* format = find_format(checkpoint.format);
  const std::uint64_t ratio = format ? format->expansion_ratio : limits::kExpansionRatio;
  std::uint64_t allowed = limits::kExpansionBytes;
  // A step of a thousand ranks has thousands of files, and the first few allow for all.
  auto uncounted = checkpoint.files.begin();
  std::unordered_set<std::string_view> names;
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.name.size() > limits::kNameBytes)
      fail("the name {} is over the limit of {} bytes", quote(tensor.name), limits::kNameBytes);
    if (!names.insert(tensor.name).second) damaged("it holds two tensors named {}", quote(tensor.name));
    const std::uint64_t bytes = byte_size(tensor.dtype, tensor.shape);
    if (tensor.source->size() != bytes) {
      damaged("tensor {} has {} bytes, but {} {} takes {}", quote(tensor.name), tensor.source->size(),
              name_of(tensor.dtype), to_string(tensor.shape), bytes);
    }
    const std::uint64_t cost = is_text(tensor.dtype) ? 32 * tensor.count() : bytes;
    for (; cost > allowed && uncounted != checkpoint.files.end(); ++uncounted)
      allowed += ratio * fs.stat(*uncounted).value_or(FileInfo()).size;
    if (cost > allowed) {
      fail("tensor {} of shape {} is over the limit on expansion: {} times the file's size, plus {}",
           quote(tensor.name), to_string(tensor.shape), ratio, human_size(limits::kExpansionBytes));
    }
    allowed -= cost;
  }
}

bool is_plain_text(std::string_view head) {
  return std::ranges::none_of(head, [](unsigned char byte) { return byte < '\t' || byte >= 0x7f; });
}

std::optional<Checkpoint> read_in_any_format(const Input& input) {
  reject_impostors(input.head, input.file->size());
  for (const Format& format : formats()) {
    std::optional<Checkpoint> checkpoint = format.read(input);
    if (!checkpoint) continue;
    if (checkpoint->format.empty()) checkpoint->format = format.name;
    if (checkpoint->path.empty()) checkpoint->path = input.path;
    checkpoint->files.insert(checkpoint->files.begin(), input.path);
    finish_reading(*checkpoint, input.fs);
    input.file->verify();
    return checkpoint;
  }
  return std::nullopt;
}

}  // namespace

Input::Input(FileSystem& file_system, std::string location)
    : fs(file_system),
      path(std::move(location)),
      file(fs.open(path)),
      head(read_range(*file, 0, std::min(file->size(), kHeadBytes))) {}

const ZipReader* Input::zip() const {
  if (!zip_ && looks_like_zip(head)) zip_.emplace(file);
  return zip_ ? &*zip_ : nullptr;
}

const Value& Input::json() const {
  static const Pattern kStart(R"((\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[{\]]))");
  if (!json_) json_ = kStart.match(head) ? parse_json(read_all(*file, limits::kHeaderBytes)) : Value();
  return *json_;
}

SourcePtr Input::open_part(std::string_view relative, Checkpoint& checkpoint) const {
  const std::string part = path_inside(folder_of(path), relative);
  SourcePtr opened;
  try {
    opened = fs.open(part);
  } catch (const IoError& error) {
    if (error.code() != ENOENT && error.code() != ENOTDIR) throw;
    damaged("its part {} is missing", quote(relative));
  }
  checkpoint.files.push_back(part);
  // Only a tiny file can be a pointer.
  if (opened->size() > 0 && opened->size() < 200)
    with_context(part, [&] { reject_impostors(read_all(*opened), opened->size()); });
  return opened;
}

void check_tensor_count(std::uint64_t count) {
  if (count > limits::kTensors) fail("it holds {} tensors; the limit is {}", count, limits::kTensors);
}

void finish_reading(Checkpoint& checkpoint, FileSystem& fs) {
  check_limits(checkpoint, fs);
  std::unordered_map<SourcePtr, SourcePtr> labelled_sources;
  for (Tensor& tensor : checkpoint.tensors) {
    const std::string label = text("{}: tensor {}", checkpoint.path, quote(tensor.name));
    tensor.stored_name = tensor.name;
    SourcePtr& shared = labelled_sources[tensor.source];
    if (!shared) shared = labelled(tensor.source, label);
    tensor.source = shared;
    if (tensor.strings) tensor.strings = [label, read = tensor.strings] { return with_context(label, read); };
  }
  const Format* format = find_format(checkpoint.format);
  if (format && checkpoint.framework == Framework::kUnknown) checkpoint.framework = format->framework;
  decide_facts(checkpoint);
}

Checkpoint read_file(FileSystem& fs, const std::string& path) {
  return with_context(path, [&] {
    const Input input(fs, path);
    std::optional<Checkpoint> checkpoint = read_in_any_format(input);
    if (!checkpoint) explain_unknown(input);
    return *std::move(checkpoint);
  });
}

std::optional<Checkpoint> read_file_if_known(FileSystem& fs, const std::string& path) {
  return with_context(path, [&] {
    const Input input(fs, path);
    std::optional<Checkpoint> checkpoint = read_in_any_format(input);
    if (!checkpoint && is_surely_checkpoint(base_name(path)) && !is_plain_text(input.head)) explain_unknown(input);
    return checkpoint;
  });
}

std::vector<std::span<const Tensor>> split_into_shards(std::span<const Tensor> tensors,
                                                       std::optional<std::uint64_t> shard_size) {
  std::vector<std::span<const Tensor>> shards;
  std::size_t first = 0;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (bytes > 0 && bytes + tensors[i].source->size() > shard_size.value_or(UINT64_MAX)) {
      shards.push_back(tensors.subspan(first, i - first));
      first = i;
      bytes = 0;
    }
    bytes += tensors[i].source->size();
  }
  shards.push_back(tensors.subspan(first));
  return shards;
}

std::string metadata_to_json(const Checkpoint& checkpoint) {
  const Value object = Value::map();
  for (const auto& [key, content] : checkpoint.metadata) object.add(key, content);
  return to_json(object, {.ascii = true});
}

void metadata_from_json(std::string_view json, Checkpoint& checkpoint) {
  const Value object = parse_json(json);
  for (const auto& [key, content] : object.entries()) checkpoint.metadata[key.str()] = content.str();
}

}  // namespace tensorkeep
