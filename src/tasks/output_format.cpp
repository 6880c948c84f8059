#include "tasks/output_format.h"

#include <set>

#include "containers/tree_json.h"
#include "conventions/foreign_outputs.h"
#include "conventions/roles.h"
#include "conventions/tensor_facts.h"
#include "core/numbers.h"
#include "core/tree.h"
#include "formats/format.h"
#include "formats/keras/keras.h"
#include "formats/tf/checkpoint.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/cast.h"
#include "tensorkeep/ops/select.h"

namespace tensorkeep {
namespace {

bool has_extension_of(const Format& format, const std::string& path) {
  return std::ranges::any_of(format.extensions,
                             [name = lower(path)](std::string_view extension) { return name.ends_with(extension); });
}

/// Such a name would otherwise get the input's format.
void refuse_misspelt_extension(const std::string& path) {
  constexpr std::size_t kShortest = 6;
  std::vector<std::string> known;
  for (const Format& format : formats()) known.insert(known.end(), format.extensions.begin(), format.extensions.end());
  const std::string extension = extension_of(path);
  if (const auto near = closest(extension, known); near && extension.size() >= kShortest)
    fail("{}: no format's name ends in {}\n  hint: did you mean {}? If not, give --to", path, extension, *near);
}

/// "best.tflite" would otherwise be a PyTorch file under a name that says it is not. An input that was read from such a
/// name shows that its user means the input's format by it, as some do by ".zip".
void refuse_foreign_extension(const Checkpoint& checkpoint, const std::string& path) {
  const std::string extension = extension_of(path);
  const auto what = foreign_format_of(extension);
  const Format* input = find_format(checkpoint.format);
  if (!what || (input && input->write && extension_of(checkpoint.path) == extension)) return;
  fail(
      "{}: a name that ends in {} means {}, which cannot be written\n  hint: end it in .safetensors or .pt, and export "
      "that with the format's own tools; or give --to",
      path, extension, *what);
}

/// Gives the checkpoint only dtypes that the format holds, widening where that loses nothing.
void fit_dtypes(Checkpoint& checkpoint, const Format& format, const Observer& observer) {
  auto dropped = drop_tensors(checkpoint, [&](const Tensor& tensor) {
    return is_text(tensor.dtype) &&
           (!format.holds(tensor.dtype) || (tensor.stored_name == tf::kObjectGraphKey && !format.holds_object_graph));
  });
  observer.tally(text("left out as {} has no strings", format.name), "tensor", dropped);
  // Every object-based checkpoint has this one, and only TensorFlow reads it.
  std::erase(dropped, tf::kObjectGraphKey);
  if (!dropped.empty())
    observer.note(text("left out {} of strings or variants, which {} cannot hold: {}",
                       count_of(dropped.size(), "tensor"), format.name, some_of(dropped)));
  std::set<std::string> old_types;
  const auto widened = convert_tensors(checkpoint, [&](const Tensor& tensor) {
    if (format.holds(tensor.dtype)) return tensor.dtype;
    old_types.emplace(name_of(tensor.dtype));
    if (can_widen(tensor.dtype) && !is_integer(tensor.dtype) && size_of(tensor.dtype) < 4) return DType::kFloat32;
    if (tensor.dtype == DType::kComplex32 && format.holds(DType::kComplex64)) return DType::kComplex64;
    fail("{}: tensor {} is {}, which {} cannot hold\n  hint: --drop it, or write another format", checkpoint.path,
         quote(tensor.name), name_of(tensor.dtype), format.name);
  });
  if (!widened.empty()) {
    observer.note(text("widened {} to float32, exactly: {} has no {}", count_of(widened.size(), "tensor"), format.name,
                       join({old_types.begin(), old_types.end()}, " or ")));
  }
}

void note_lost_values(const Checkpoint& checkpoint, const Format& format, const Observer& observer) {
  std::vector<std::string> left_out;
  if (format.keeps == Keeps::kPlainValues) plain_tree(checkpoint.tree, left_out);
  if (format.keeps == Keeps::kTensors) {
    visit(checkpoint.tree, [&](const Value& value, const std::string& path) {
      if (!value.has_node() && !value.is_null()) left_out.push_back(path);
      return !value.is(Value::Kind::kTensor) && !path.ends_with("_metadata");
    });
  }
  if (!left_out.empty()) {
    observer.note(text("left out {}, which {} cannot hold: {}",
                       count_of(left_out.size(), format.keeps == Keeps::kTensors ? "plain value" : "Python object"),
                       format.name, some_of(left_out)));
  }
  observer.tally("left out", "value", left_out);
}

void note_lost_origin(const Checkpoint& checkpoint, const Format& format, const Observer& observer) {
  const bool is_kept = format.keeps_origin ? format.keeps_origin(checkpoint)
                                           : find_format(checkpoint.format) == find_format(format.name);
  if (checkpoint.origin && !is_kept && !checkpoint.origin->summary().empty())
    observer.note(text("left out {}", checkpoint.origin->summary()));
}

void note_lost_metadata(const Checkpoint& checkpoint, const Format& format, const Observer& observer) {
  std::vector<std::string> keys;
  for (const auto& entry : checkpoint.metadata) {
    if (!format.keeps_metadata && entry.first != "format" && !entry.first.starts_with("tensorkeep."))
      keys.push_back(entry.first);
  }
  if (!keys.empty())
    observer.note(text("left out the metadata, which {} has no room for: {}", format.name, some_of(keys)));
}

void note_lost_ties(const Checkpoint& checkpoint, const Format& format, const Observer& observer) {
  if (format.handles_ties) return;
  const auto ties = checkpoint.ties();
  std::vector<std::string> copies;
  for (std::size_t i = 0; i < ties.size(); ++i) {
    if (ties[i] != i) copies.push_back(checkpoint.tensors[i].name);
  }
  observer.tally("stored twice, as the format has no ties", "tensor", copies);
}

void note_other_framework(const Checkpoint& checkpoint, const Format& format, const Observer& observer) {
  const Format* input = find_format(checkpoint.format);
  if (!input || input->framework == Framework::kUnknown || format.framework == Framework::kUnknown) return;
  if (input->framework == format.framework) return;
  observer.note(text("names, weight layouts and gate orders are still those of {}: they were not translated for {}",
                     name_of(input->framework), name_of(format.framework)));
}

/// Accelerate, and Transformers before version 5, refuse a file that has metadata but does not name its framework.
/// They take one with no metadata at all for PyTorch's, so that can stay as it is.
void add_framework_tag(Checkpoint& checkpoint) {
  if (checkpoint.metadata.contains("format")) return;
  const bool has_metadata = !checkpoint.metadata.empty() || !checkpoint.tree.is_null();
  const Format* input = find_format(checkpoint.format);
  const bool from_run = input && input->is_run_step;
  if (!has_metadata && !from_run && checkpoint.framework == Framework::kUnknown) return;
  const std::string_view tag = framework_tag(checkpoint, input && input->fits_model_folder);
  if (!tag.empty()) checkpoint.metadata["format"] = tag;
}

void check_options(const Format& format, const SaveOptions& options) {
  if (options.shard_size && !format.can_shard)
    fail("{} is not written in shards\n  hint: safetensors, tf and tfjs are", format.name);
  if (options.quantise && !format.can_quantise)
    fail("only tfjs is written quantised\n  hint: --dtype casts to another float type");
  if (options.quantise && options.quantise != DType::kFloat16 && options.quantise != DType::kUInt16 &&
      options.quantise != DType::kUInt8) {
    fail("TF.js weights are quantised as float16, uint16 or uint8");
  }
}

}  // namespace

bool names_a_file(const std::string& path) {
  return extension_of(path) == ".ckpt" ||
         std::ranges::any_of(formats(), [&](const Format& format) { return has_extension_of(format, path); });
}

bool names_a_folder(const std::string& path, FileSystem& fs) { return path.ends_with('/') || fs.is_directory(path); }

std::string output_format(const Checkpoint& checkpoint, const std::string& path, const SaveOptions& options) {
  if (!options.format.empty()) return std::string(writable_format(options.format).name);
  const Format* input = find_format(checkpoint.format);
  // Several formats have a JSON file for their main one.
  if (extension_of(path) == ".json" && input && (input->opens_by_json || has_extension_of(*input, ".json")) &&
      !path.ends_with(".index.json")) {
    return checkpoint.format;
  }
  for (const Format& format : formats()) {
    const bool is_any_json = extension_of(path) == ".json" && has_extension_of(format, ".json");
    if (format.has_common_extension && &format != input) continue;
    if (has_extension_of(format, path) && !is_any_json) return std::string(format.name);
  }
  if (extension_of(path) == ".ckpt" && (!input || input->is_run_step))
    return input && checkpoint.framework == Framework::kTensorFlow ? "tf" : "torch";
  if (extension_of(path) == ".json")
    fail("{}: the name does not tell which format to write\n  hint: give --to tfjs or --to deeplearn", path);
  if (!path.ends_with('/')) {
    refuse_foreign_extension(checkpoint, path);
    refuse_misspelt_extension(path);
  }
  if (input && input->write) return checkpoint.format;
  if (input && !input->written_as.empty()) return std::string(input->written_as);
  fail("{}: the name does not tell which format to write\n  hint: end it in .safetensors, .pt or .npz, or give --to",
       path);
}

std::string ending_for_trainer(const Checkpoint& step) {
  return is_loaded_whole(step, ".ckpt") ? ".ckpt" : keras::ending_for(step);
}

OutputPlan plan_checkpoint(Checkpoint& checkpoint, const Format& format, const std::string& main_file,
                           const SaveOptions& options, const Observer& observer) {
  for (const Tensor& tensor : checkpoint.tensors) {
    if (tensor.placement)
      fail("tensor {} is one rank's piece of a larger one\n  hint: save it in a run, from all ranks",
           quote(tensor.name));
  }
  check_options(format, options);
  if (format.holds_keras_model) checkpoint = keras::as_model(std::move(checkpoint));
  checkpoint.metadata.erase(keras::kPlanKey);
  fit_dtypes(checkpoint, format, observer);
  note_lost_values(checkpoint, format, observer);
  note_lost_origin(checkpoint, format, observer);
  note_lost_metadata(checkpoint, format, observer);
  note_lost_ties(checkpoint, format, observer);
  note_other_framework(checkpoint, format, observer);
  if (format.names_framework) add_framework_tag(checkpoint);
  return format.write(checkpoint, {main_file, options.shard_size, options.quantise, observer});
}

}  // namespace tensorkeep
