#include "tasks/export.h"

#include <set>

#include "conventions/base_models.h"
#include "conventions/configurations.h"
#include "conventions/file_names.h"
#include "formats/claims.h"
#include "io/paths.h"
#include "ops/dequantise.h"
#include "ops/fit.h"
#include "ops/model_only.h"
#include "ops/rename.h"
#include "saves/agreement.h"
#include "saves/survey.h"
#include "tasks/adapters.h"
#include "tasks/output_format.h"
#include "tasks/shared_output.h"
#include "tasks/trained_tokenizer.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/ops/select.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kNamesInNote = 12;

/// As TF.js and a distributed checkpoint are a folder of their own files.
bool is_always_folder(const Format& format, const std::string& output) {
  return format.extensions.empty() && !(format.opens_by_json && extension_of(output) == ".json");
}

/// `format` may be null, if it is yet to be settled.
bool is_folder_output(const Save& source, const Format* format, const std::string& output, FileSystem& fs) {
  if (names_a_folder(output, fs)) return true;
  return is_model_folder(source) && !names_a_file(output) && (!format || format->fits_model_folder);
}

/// A folder must open as what was written into it.
void require_no_rival(const OutputPlan& plan, const std::string& folder, FileSystem& fs) {
  const std::string written = base_name(plan.files.back().path);
  for (const std::string& name : fs.list(folder)) {
    const bool is_other_variant = main_file_preference(name) && variant_of(name) != variant_of(written) &&
                                  model_name_of(name) == model_name_of(written);
    if (!is_other_variant || !main_file_preference(written)) continue;
    fail(
        "{}: it holds {}, which would stay the old model beside the new {}\n  hint: remove that file, or choose "
        "another folder",
        folder, name, written);
  }
  for (const std::string_view name : main_file_names()) {
    if (name == written) return;
    if (!fs.is_file(join_path(folder, name)) || (plan.supersedes && plan.supersedes(std::string(name)))) continue;
    fail(
        "{}: it holds {}, which would be opened instead of the new {}\n  hint: remove that file, choose another "
        "folder, or give the new file's own path",
        folder, name, written);
  }
}

/// A file that the user names may be one of many that make up a model. It may be written as such a piece again.
void require_whole_model(const Save& save, const std::string& output, const Context& context) {
  const std::string& name = save.parts[0].file;
  const auto piece = as_piece(name);
  const bool has_all_pieces = !save.parts[0].refusal.empty() || !save.parts[0].pieces.empty();
  if (save.is_folder || has_all_pieces || (!piece && !contains(name, "-of-"))) return;
  const std::vector<std::string> names = context.fs->list(save.folder);
  // Any of GGUF's shards opens them all.
  const bool is_shard = !name.ends_with(".gguf") && has_checkpoint_extension(name) &&
                        std::ranges::any_of(find_claims(*context.fs, save.folder, names), [&](const Claim& claim) {
                          const bool lists_it = claim.main == name || std::ranges::count(claim.others, name) > 0;
                          return lists_it && claim.others.size() > (claim.lack.empty() ? 1 : 0);
                        });
  std::vector<PieceName> pieces;
  for (const std::string& other : names) {
    const auto other_piece = piece ? as_piece(other) : std::nullopt;
    if (other_piece && other_piece->whole == piece->whole) pieces.push_back(*other_piece);
  }
  if (!is_shard && (pieces.empty() || !are_pieces(pieces))) return;
  const bool stays_a_piece = as_piece(base_name(output)) || contains(base_name(output), "-of-");
  if ((is_shard || piece->is_certain) && !stays_a_piece) {
    fail(
        "{}: it is one piece of a sharded model\n  hint: name the folder, or the index, for the whole; or give the "
        "output a piece's name, such as {}",
        save.path, quote(name));
  }
  if (!stays_a_piece)
    context.note(text("{} may be only one piece of a model: there are others of its name", save.path));
}

class Exporter {
 public:
  Exporter(std::vector<PartOutput> outputs, const std::vector<Save>& sources, const std::string& output,
           const SaveOptions& options, const Context& context)
      : outputs_(std::move(outputs)),
        sources_(sources),
        output_(output),
        options_(options),
        context_(context),
        fs_(*context.fs) {
    // A pipeline keeps its layout even if only one of its components has weights.
    const bool keeps_layout = !outputs_[0].was_named && !outputs_[0].part.subfolder.empty() &&
                              sources_[0].parts.size() == 1 &&
                              std::ranges::any_of(sources_[0].files, lists_modules, &SaveFile::name) &&
                              is_folder_output(sources_[0], nullptr, output, fs_);
    flat_ = outputs_.size() == 1 && !keeps_layout;
    // The main part's file is written last, as it is what makes the folder a model.
    std::ranges::stable_partition(outputs_, [](const PartOutput& one) { return one.part.is_main; });
  }

  std::string write() {
    for (const PartOutput& one : outputs_) one.checkpoint.require_no_doubt();
    OutputPlan plan = plan_part(outputs_[0]);
    const std::string main_file = plan.files.back().path;
    for (PartOutput& other : std::span(outputs_).subspan(1)) plan.prepend(plan_part(other));
    std::vector<SideFile> side_files;
    if (takes_side_files_) side_files = side_files_of(sources_, outputs_, flat_);
    std::vector<std::string> copied = plan_side_files(side_files, outputs_, flat_, output_, plan, fs_);
    if (takes_side_files_) require_no_stale_side_files(side_files, copied, output_, fs_);
    Overwrite overwrite{.allowed = options_.force};
    for (const PartOutput& one : options_.in_place ? std::span<PartOutput>() : outputs_)
      overwrite.inputs.insert(overwrite.inputs.end(), one.checkpoint.files.begin(), one.checkpoint.files.end());
    for (const SideFile& file : side_files) {
      if (file.content && !file.source.empty() && !options_.in_place) overwrite.inputs.push_back(file.source);
    }
    for (const auto& [name, content] :
         takes_side_files_ ? decltype(Checkpoint::side_files)() : outputs_[0].checkpoint.side_files)
      notes_.push_back(
          text("its {} has changed, so the old one does not fit it; a folder, as in `-o out/`, gets the new", name));
    if (const Shard shard = Shard::parse(options_.shard); shard.count > 1) {
      std::string content;
      for (const PartOutput& one : outputs_) content += identify(one.checkpoint, fs_);
      write_shared_output(plan, overwrite, content, shard, context_);
    } else {
      write_output(plan, overwrite, context_);
    }
    // Notes wait until it is written: a refusal should not follow news of what was left out.
    for (const std::string& note : notes_) context_.note(note);
    for (const SideFile& file : side_files) {
      carried_over_.insert(file.source);
      if (file.content && std::erase(copied, file.name) > 0) context_.tally("rewritten", "file", {file.name});
    }
    context_.tally("copied", "file", copied);
    return flat_ ? usual_path_of(main_file) : output_;
  }

  void note_left_out() const {
    const Save& save = sources_[0];
    std::set<std::string> written;
    for (const PartOutput& one : outputs_) written.insert(one.part.name);
    std::map<FileKind, std::vector<std::string>> left_out;
    for (const SaveFile& file : save.files) {
      // The choice of a part has named the others, with all their files.
      const bool is_of_other_part = save.find_part(file.part) && !written.contains(file.part);
      const bool was_combined = file.kind == FileKind::kModel && written.contains(file.part);
      if (is_of_other_part || was_combined || !file.read_through.empty() ||
          carried_over_.contains(save.path_of(file.name)))
        continue;
      left_out[file.kind == FileKind::kUnknown ? FileKind::kSide : file.kind].push_back(file.name);
    }
    for (const auto& [kind, names] : left_out) {
      if (kind == FileKind::kModel) context_.tally("left out as a second copy", "file", names);
      if (kind == FileKind::kState) context_.tally(kLeftOutAsState, "file", names);
      if (kind != FileKind::kSide) continue;
      context_.note(text("left out {}{}", some_of(names, kNamesInNote),
                         is_folder_ ? "" : "; a folder, as in `-o out/`, gets side files too"));
      context_.tally("left out", "file", names);
    }
  }

 private:
  OutputPlan plan_part(PartOutput& one) {
    const Format& format = writable_format(output_format(one.checkpoint, output_, options_));
    is_folder_ = !flat_ || is_always_folder(format, output_) || is_folder_output(sources_[0], &format, output_, fs_);
    const Format* source_format = find_format(one.checkpoint.format);
    const bool fits_source = format.fits_model_folder || &format == source_format ||
                             (source_format && source_format->written_as == format.name);
    if (is_folder_ && fits_source && !is_always_folder(format, output_)) takes_side_files_ = true;
    const std::string folder = flat_ ? output_ : join_path(output_, one.part.subfolder);
    const std::string main_file = is_folder_ ? join_path(folder, file_name_for(one, format, source_format)) : output_;
    const Observer later{.on_note = [&](const std::string& note) { notes_.push_back(note); },
                         .on_tally = context_.on_tally};
    SaveOptions options = options_;
    if (!options.shard.empty() && !(format.can_shard && format.fits_model_folder))
      fail("--shard shares safetensors files, but the output would be {}\n  hint: give --to safetensors", format.name);
    if (!options.shard.empty() && !options.shard_size) options.shard_size = kSharedFileBytes;
    const bool is_module = !flat_ && !one.part.subfolder.empty() && sources_[0].find_file("modules.json");
    if (is_folder_ && options.shard_size && (is_module || !loader_reads_shards(base_name(main_file)))) {
      options.shard_size.reset();
      notes_.push_back(text("{} is not split, as its loader reads only one file", main_file));
    }
    OutputPlan plan = plan_checkpoint(one.checkpoint, format, main_file, options, later);
    // In a folder that is in use, it would change which checkpoint is the latest.
    if (const auto pointer = pointer_to(plan.files.back().path); pointer && is_folder_ && fs_.list(folder).empty())
      plan.files.insert(plan.files.begin(), {pointer->first, [content = pointer->second] { return Layout(content); }});
    if (is_folder_ && (flat_ || main_file_preference(base_name(main_file)))) require_no_rival(plan, folder, fs_);
    return plan;
  }

  /// Loaders look for "diffusion_pytorch_model" or "adapter_model", and tell the parts of a save by their names.
  std::string file_name_for(const PartOutput& one, const Format& format, const Format* source_format) {
    std::string name = base_name(one.part.file);
    if (source_format && source_format->is_run_step) {
      for (const SaveFile& file : sources_[0].files) name = weights_file_beside(file.name).value_or(name);
    }
    const bool is_loaders_name = main_file_preference(name).has_value();
    const bool keeps_kind_of_file = &format == source_format && has_checkpoint_extension(name) && !as_piece(name) &&
                                    !as_rank_file(name) && !format.opens_by_prefix;
    if (!format.fits_model_folder && keeps_kind_of_file)
      return flat_ && !is_loaders_name ? with_plain_stem(name) : name;
    // Without a configuration, it is the user's own script that looks for the file.
    if (keeps_kind_of_file && !is_loaders_name && sources_[0].is_folder && !sources_[0].find_file("config.json"))
      return name;
    // Under a loader's name, a training's whole state would load as a model that has none of its weights.
    const auto is_nested = [](const Tensor& tensor) { return !tensor.weight_set.empty(); };
    if (flat_ && keeps_kind_of_file && !is_loaders_name && std::ranges::any_of(one.checkpoint.tensors, is_nested))
      return with_plain_stem(name);
    if (flat_ && (!is_loaders_name || !format.fits_model_folder)) return std::string(format.default_file);
    if (keeps_kind_of_file && !is_loaders_name) return name;
    std::string plain = file_name_in_format(name, format.default_file);
    const std::string_view variant = is_loaders_name ? variant_of(name) : "";
    if (variant.empty()) return plain;
    const auto fits = [&](const Tensor& tensor) {
      return is_float(tensor.dtype) && variant_allows(variant, tensor.dtype);
    };
    if (!options_.shard_size && std::ranges::any_of(one.checkpoint.tensors, fits))
      return plain.insert(plain.rfind('.'), variant);
    notes_.push_back(text("{} became {}, so it is loaded without a variant", name, plain));
    return plain;
  }

  std::vector<PartOutput> outputs_;
  const std::vector<Save>& sources_;
  const std::string& output_;
  const SaveOptions& options_;
  const Context& context_;
  FileSystem& fs_;
  /// Whether there is one part, written at the top of the output.
  bool flat_;
  bool is_folder_ = false;
  bool takes_side_files_ = false;
  std::vector<std::string> notes_;
  std::set<std::string> carried_over_;
};

/// Null unless it says which class of model it is for: a training's own settings may have the same name.
Value model_configuration_of(const Save& save, const Part& part, FileSystem& fs) {
  const Value config = configuration_of(save, part, "config.json", fs);
  return config["model_type"].is_null() && config["_class_name"].is_null() ? Value() : config;
}

/// The weights must compute with the other folder's side files what they did with their own.
void require_same_function(const Save& own, const PartOutput& model, const Save& like,
                           std::vector<std::string> may_differ, const Context& context) {
  require_same_vocabulary(own, like, may_differ, context);
  const std::string name = "config.json";
  if (model.checkpoint.side_files.contains(name) || std::ranges::count(may_differ, name) > 0) return;
  const Value ours = model_configuration_of(own, model.part, *context.fs);
  const Value theirs = model_configuration_of(like, like.parts[0], *context.fs);
  if (ours.is_null() || theirs.is_null()) return;
  for (std::string& setting : settings_for_loaders(model.checkpoint)) may_differ.push_back(std::move(setting));
  require_same_settings(name, own.path_of(join_path(model.part.subfolder, name)), ours,
                        like.path_of(join_path(like.parts[0].subfolder, name)), theirs, may_differ, context);
}

/// For a folder that has no weights to show the names, so that only its configuration can.
void remove_foreign_start(Checkpoint& model, const Save& like, const Context& context) {
  const std::string start = foreign_start_of_names(model, model_configuration_of(like, like.parts[0], *context.fs));
  if (start.empty()) return;
  std::vector<std::string> others;
  for (const Tensor& tensor : model.tensors) {
    if (!tensor.name.starts_with(start)) others.push_back(tensor.name);
  }
  if (!others.empty()) {
    fail<MismatchError>(
        "the loader of {} would not know names that start with {}, and beside those there are {}\n  hint: leave these "
        "out with --drop; or, if it does know them, give --may-differ 'names'",
        like.path, quote(start), some_of(others));
  }
  rename_tensors(model, [&](const Tensor& tensor) { return tensor.name.substr(start.size()); });
  context.note(text("renamed the start {} to {}", quote(start), quote("")));
}

/// The first tokenizer among them, or else the first one's settings of generation.
std::optional<Save> trained_tokenizer_among(const std::vector<Save>& sources) {
  for (const Save& source : sources) {
    if (auto tokenizer = whole_tokenizer_in(source)) return tokenizer;
  }
  return generation_settings_in(sources[0]);
}

/// The folder that `options.like` names stands in for the model's own save, which is the first of `own_sources`.
std::string write_like(PartOutput given, const std::vector<Save>& own_sources, const std::string& output,
                       const SaveOptions& options, const Context& context) {
  FileSystem& fs = *context.fs;
  const Save& own = own_sources[0];
  Checkpoint& model = given.checkpoint;
  Save like = with_side_files(survey(fs, options.like), fs);
  exclude_output(like, output, fs);
  if (!like.inner_run.empty()) std::erase_if(like.parts, [](const Part& part) { return !part.is_main; });
  if (like.parts.size() > 1)
    fail("{}: it holds several models: {}\n  hint: give --like the folder of one", like.path,
         some_of(like.part_names()));
  if (like.parts.empty() && !is_model_folder(like))
    fail("{}: it holds neither a model nor its configuration", like.path);
  for (const SaveFile& file : own.files) {
    if (weights_file_beside(file.name) && !like.find_file(file.name))
      fail(
          "{}: it is an adapter, and {} is a whole model\n  hint: `tensorkeep merge` puts it into its base; or leave "
          "out --like, and load the result with PEFT",
          own.path, like.path);
  }
  if (like.parts.empty()) {
    like.parts.push_back({.name = "model", .file = "model", .is_main = true});
    // What save_pretrained() wrote has the loader's names.
    const bool has_own_names =
        main_file_preference(base_name(given.part.file)) && !model_configuration_of(own, given.part, fs).is_null();
    if (!has_own_names && std::ranges::count(options.may_differ, "names") == 0)
      remove_foreign_start(model, like, context);
    context.note(text("{} holds no weights, so the names were not checked: its loader must know ones such as {}",
                      like.path, quote(model.tensors.empty() ? "" : model.tensors[0].name)));
  } else {
    const Checkpoint pattern = open_part(fs, like, like.parts[0]);
    model = fit_to(std::move(model), select(pattern, {.model_only = true}), context);
    if (find_format(pattern.format)->is_whole_model) {
      require_same_origin(pattern, model);
      model.format = pattern.format;
      model.origin = pattern.origin;
    }
    // So that they are not replaced.
    model.files.insert(model.files.end(), pattern.files.begin(), pattern.files.end());
  }
  // One file gets no side files.
  if (!names_a_file(output)) require_same_function(own, given, like, options.may_differ, context);
  // What else lies in a training's folder is no part of the model.
  if (!like.inner_run.empty()) std::erase_if(like.files, [](const SaveFile& file) { return contains(file.name, "/"); });
  model.was_dequantised = std::ranges::none_of(model.tensors, holds_codes);
  const std::optional<Save> tokenizer = names_a_file(output) ? std::nullopt : trained_tokenizer_among(own_sources);
  const bool keeps_tokenizer = tokenizer && std::ranges::none_of(options.may_differ, holds_vocabulary);
  const std::vector<Save> sources =
      keeps_tokenizer ? with_trained_tokenizer(like, *tokenizer, model, context.without_notes()) : std::vector{like};
  const SaveOptions settled = for_model_folder(options, output);
  std::string written = Exporter({{like.parts[0], std::move(model)}}, sources, output, settled, context).write();
  std::vector<std::string> differing = differing_side_files(own, like, fs);
  std::erase_if(differing, [&](const std::string& name) { return !sources[0].find_file(name); });
  if (!differing.empty())
    context.note(text("took from {} what differs in {}: {}", like.path, own.path, some_of(differing, kNamesInNote)));
  return written;
}

void require_named_output(const std::string& output) {
  if (output.empty()) fail("the output's name is empty");
  if (output == "-") fail("a checkpoint cannot be written to standard output\n  hint: name a file");
}

}  // namespace

std::vector<PartChoice> parts_for_output(const Save& save, const std::string& wanted, const std::string& output,
                                         const SaveOptions& options, const Context& context) {
  require_named_output(output);
  const Format* format = options.format.empty() ? nullptr : &writable_format(options.format);
  const bool holds_several = options.like.empty() && is_folder_output(save, format, output, *context.fs) &&
                             !(format && is_always_folder(*format, output));
  if (!wanted.empty() || !holds_several || save.parts.size() < 2) {
    const PartChoice choice = choose_part(save, wanted, Purpose::kExport, context);
    require_whole_model(save, output, context);
    return {choice};
  }
  std::vector<PartChoice> all;
  all.reserve(save.parts.size());
  for (const Part& part : save.parts) all.push_back({&part});
  return all;
}

bool makes_model_folder(const Save& save, const Part& part, const Checkpoint& checkpoint, const std::string& output,
                        const SaveOptions& options, FileSystem& fs) {
  // Joined pieces get a loader's name, such as "model.safetensors", and the configuration may be copied in later.
  const bool is_for_loaders = options.format.empty() || writable_format(options.format).fits_model_folder;
  if (!part.pieces.empty() && is_for_loaders && names_a_folder(output, fs)) return true;
  const bool is_for_resuming = find_format(checkpoint.format)->is_run_step || !part.pieces.empty();
  return is_for_resuming && is_model_folder(save) && !names_a_file(output);
}

SaveOptions for_model_folder(SaveOptions options, const std::string& output) {
  if (options.format.empty() && !names_a_file(output)) options.format = "safetensors";
  return options;
}

std::string write_export(std::vector<PartOutput> outputs, const std::vector<Save>& sources, const std::string& output,
                         const SaveOptions& options, const Context& context) {
  if (!options.like.empty()) return write_like(std::move(outputs[0]), sources, output, options, context);
  std::vector<Save> with_tokenizer = sources;
  if (auto run = tokenizer_of_run(sources[0], *context.fs)) {
    if (std::ranges::any_of(sources, has_tokenizer))
      std::erase_if(run->files, [](const SaveFile& file) { return is_tokenizer_file(file.name); });
    with_tokenizer.push_back(*std::move(run));
  }
  Exporter exporter(std::move(outputs), with_tokenizer, output, options, context);
  std::string written = exporter.write();
  exporter.note_left_out();
  return written;
}

std::string save(Checkpoint checkpoint, const std::string& path, const SaveOptions& options, const Context& context) {
  require_named_output(path);
  const Part part{.name = "model", .file = base_name(checkpoint.path), .is_main = true};
  std::vector<Save> sources{{.path = checkpoint.path, .folder = folder_of(checkpoint.path), .parts = {part}}};
  if (!names_a_file(path) || context.fs->is_directory(path))
    sources[0] = with_side_files(std::move(sources[0]), *context.fs);
  std::vector<PartOutput> outputs;
  outputs.push_back({part, std::move(checkpoint)});
  return Exporter(std::move(outputs), sources, path, options, context).write();
}

}  // namespace tensorkeep
