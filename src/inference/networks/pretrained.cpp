#include "inference/networks/pretrained.h"

#include "conventions/file_names.h"
#include "conventions/peft_settings.h"
#include "formats/format.h"
#include "saves/parts.h"
#include "tasks/adapters.h"
#include "tasks/locate.h"
#include "tasks/model_folder.h"
#include "tensorkeep/tasks/merge.h"

namespace tensorkeep {
namespace {

Save save_meant_by(const std::string& path, const NetworkOptions& options, const Context& context) {
  return with_side_files(save_at(locate(path, context, options.choice.run), context), *context.fs);
}

bool is_adapter_save(const Save& save) { return save.find_file(kAdapterConfigFile) != nullptr; }

bool describes_pretrained(const Save& save, FileSystem& fs) {
  return save.find_file("config.json") && !read_description(fs, save.path_of("config.json"))["model_type"].is_null();
}

/// Transformers' TensorFlow models have the same configuration.
bool is_for_tensorflow(const Save& save, const Context& context) {
  if (save.parts.empty()) return false;
  const Part& part = *choose_part(save, "", Purpose::kLook, context.without_notes()).part;
  return open_part(*context.fs, save, part).framework == Framework::kTensorFlow;
}

/// Whether from_pretrained would take just the weights that are meant from it.
bool loads_as_it_is(const Save& save, FileSystem& fs) {
  if (!save.is_folder || is_url(save.path) || save.parts.size() != 1) return false;
  const Part& part = save.parts[0];
  if (!part.pieces.empty() || std::ranges::count(main_file_names(), part.file) == 0) return false;
  return find_format(open_part(fs, save, part).format)->fits_model_folder;
}

/// The save's own folder, and that of the run that it is in.
void add_folders_of(const Save& save, std::vector<std::string>& folders, const Context& context) {
  folders.push_back(save.folder);
  const std::string above = is_url(save.folder) ? folder_of(save.folder) : join_path(save.folder, "..");
  try {
    if (locate(above, context.without_notes()).kind == Location::Kind::kRun) folders.push_back(above);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then it is no run.
  }
}

/// Writes a folder that loads, from `base`'s configuration and the chosen weights of `source`.
void write_chosen(const Save& base, const Save& weights, const std::string& source, const std::string& folder,
                  const NetworkOptions& options, const Context& context) {
  AverageOptions choice = options.choice;
  choice.edits.selection.model_only = true;
  SaveOptions how{.format = "safetensors"};
  Context quiet = context;
  quiet.on_note = [&](const std::string& note) {
    if (note.starts_with(kWarning)) context.note(note);
  };
  if (is_adapter_save(weights)) {
    const MergeOptions merging{
        .best = choice.best, .last = choice.last, .criterion = choice.criterion, .run = choice.run};
    Merge result = merge(base.path, {options.averages() ? source : weights.path}, folder, merging, how, quiet);
    if (options.averages()) note_inputs({.inputs = std::move(result.inputs), .metric = result.metric}, context);
    return;
  }
  if (!describes_pretrained(weights, *context.fs)) how.like = base.folder;
  if (options.averages()) {
    note_inputs(average({source}, folder, choice, how, quiet), context);
  } else {
    convert(weights.path, folder, choice.edits, how, quiet);
  }
}

}  // namespace

bool has_foreign_extractor(const Networks& networks, FileSystem& fs) {
  const std::string type = extractor_in(networks, fs)["feature_extractor_type"].str_or("");
  return !type.empty() && type != "Wav2Vec2FeatureExtractor" && type != "WhisperFeatureExtractor";
}

ModelParts open_pretrained(Networks& networks, PrivateFolder& scratch, const NetworkOptions& options,
                           const Runtime& runtime, const Context& context) {
  FileSystem& fs = *context.fs;
  const Context quiet = context.without_notes();
  const Save base = save_meant_by(networks.path, options, quiet);
  if (is_adapter_save(base))
    fail("{}: it is an adapter\n  hint: give its base's folder as MODEL, and it as --weights", networks.path);
  if (!describes_pretrained(base, fs) || is_for_tensorflow(base, context)) return {};
  if (!runtime.load_pretrained) fail("{}: the runtime cannot load Transformers' models", networks.path);
  if (!options.model.signature.empty() || !options.model.outputs.empty())
    fail("{}: --signature and --outputs are for graphs", networks.path);

  const std::string source = options.weights.empty() ? networks.path : options.weights;
  const Save weights = save_meant_by(source, options, options.averages() ? quiet : context);
  add_folders_of(weights, networks.side_folders, context);
  if (base.path != weights.path) add_folders_of(base, networks.side_folders, context);
  networks.folder = weights.folder;
  const bool is_ready = !options.averages() && options.choice.edits.part.empty() && !is_adapter_save(weights) &&
                        describes_pretrained(weights, fs) && loads_as_it_is(weights, fs);
  if (!is_ready) {
    networks.folder = scratch.path_of("model/");
    write_chosen(base, weights, source, networks.folder, options, context);
  }

  networks.computes_features = has_foreign_extractor(networks, fs);
  const std::string extractor = networks.computes_features ? folder_of(extractor_file_of(networks, fs)) : "";
  return with_context(source, [&] { return runtime.load_pretrained(networks.folder, extractor, options.model); });
}

}  // namespace tensorkeep
