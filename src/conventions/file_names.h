#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorkeep/core/dtype.h"

// What the name of a file inside a save suggests. Content has the last word wherever it can be read.

namespace tensorkeep {

/// Whether a file of that name may hold tensors: "a.pt", but also "spiece.model" and "stats.pkl".
bool has_checkpoint_extension(std::string_view name);
/// All that tells a file's format: ".pth.tar" for "net-1.5.pth.tar", and ".weights.h5" for "model.weights.h5".
std::string ending_of(std::string_view name);
/// Whether nothing but a checkpoint has such a name, so that other content is damage.
bool is_surely_checkpoint(std::string_view name);
/// A form in which a model is deployed rather than trained: "model.onnx", "q4.gguf".
bool is_export(std::string_view name);
/// Arrays that lie beside a model as data, such as "feats_stats.npz".
bool is_array_data(std::string_view name);

/// The names under which loaders look for a folder's model, in order of preference.
std::span<const std::string_view> main_file_names();
/// The place of a name in main_file_names(). A variant such as "model.fp16.safetensors" comes after all of those.
std::optional<std::size_t> main_file_preference(std::string_view name);
/// ".fp16" for "model.fp16.safetensors", which a loader takes only when asked for that variant. Else empty.
std::string_view variant_of(std::string_view name);
/// Whether weights of this dtype may go under a variant's name.
bool variant_allows(std::string_view variant, DType dtype);
/// A JSON file that may list weights, and may as well be something else: "model.json", "manifest.json".
bool may_be_manifest(std::string_view name);
/// "model" for "pytorch_model.bin.index.json", "model_1" for "model_1.safetensors", "net" for "net.pth.tar".
std::string model_name_of(std::string_view file_name);
/// What to call a model's file when it is written in the format whose usual file is `default_file`.
std::string file_name_in_format(std::string_view file_name, std::string_view default_file);
/// "model.weights.h5" for "epoch-03.weights.h5".
std::string with_plain_stem(std::string_view file_name);
/// What the loader that reads this side file calls the weights, where that is not "model.safetensors".
std::optional<std::string_view> weights_file_beside(std::string_view side_file);
/// Whether it is a UUID, as the files in NeMo's "context/" are named.
bool names_by_chance(std::string_view name);

/// PEFT and diffusers' LoRA loaders read one file only.
bool loader_reads_shards(std::string_view file_name);
/// "unet_ema", "ema_model".
bool names_moving_average(std::string_view name);
/// An experiment called "asr_ema" has one in each name, and two in that of its average, "asr_ema-EMA.ckpt".
std::size_t mentions_of_moving_average(std::string_view name);

/// An optimizer, scheduler, generator or data loader, as a file or a folder: "optimizer.pt", "rng_state_0.pth".
bool names_training_state(std::string_view name);
/// Of those, the ones that are kept once for each save, and never once for each rank.
bool names_optimizer_or_scheduler(std::string_view name);
/// The Trainer's log so far lies in each of its saves under this name: a JSON file, or JSON text in one of our steps.
inline constexpr std::string_view kLogInSave = "trainer_state";

/// What a trainer writes about the training: "trainer_state.json", "events.out.tfevents.1", "wandb".
bool names_training_record(std::string_view name);
/// The weights once more, in the form that a distributed trainer resumes from: "global_step10", "pytorch_model_fsdp_0".
bool names_copy_for_resuming(std::string_view name);
/// DeepSpeed's optimizer files, which also hold the float32 weights.
bool holds_master_weights(std::string_view name);
/// DeepSpeed's "mp_rank_00_model_states.pt" and "layer_01-model_states.pt".
bool names_model_states(std::string_view name);
/// Configuration, tokenizer, code, documentation or pictures.
bool names_side_file(std::string_view name);
/// A file in a save's folder that may hold its scores: "metrics.json", "eval_results.json".
bool names_score_file(std::string_view name);

/// "best.txt" or "best_checkpoint.json", but not "best_config.yaml", which may name a save for another reason.
bool names_pointer_to_best(std::string_view name);
/// Whether a module of this type in "modules.json" has a file of weights: "sentence_transformers.models.Dense".
bool module_has_weights(std::string_view type);
/// A file that makes a folder one that `from_pretrained` loads: "config.json", "model_index.json".
bool configures_model(std::string_view name);
/// A file that lists the subfolders that make up one model: "modules.json", "model_index.json".
bool lists_modules(std::string_view name);
/// A file that a trainer puts in each save's folder: "trainer_state.json", "random_states_0.pkl".
bool marks_save(std::string_view name);

/// A name that numbers ranks or shards: "mp_rank_01_model_states.pt", "consolidated.00.pth", "model_tp1.pt".
struct PieceName {
  /// The name without those numbers: the same for all pieces of one model.
  std::string whole;
  /// The highest of those numbers.
  std::int64_t index = 0;
  /// Whether the name can mean nothing else. "rank8" may also be an adapter's rank, and "layer2" a depth.
  bool is_certain = false;
  /// Whether even the only such file is no model by itself, as under ZeRO-3.
  bool is_never_whole = false;
  /// Whether its numbers are those of ranks, so that none may be skipped.
  bool numbers_ranks = false;
  /// How many pieces the name says that there are.
  std::optional<std::int64_t> count;
};

/// `name` may be a path within a save, as in "mp_rank_00/model_optim_rng.pt".
std::optional<PieceName> as_piece(std::string_view name);

/// Whether files with one PieceName::whole are pieces: certainly, or because their numbers start at 0, or run from 1
/// with no gap.
bool are_pieces(const std::vector<PieceName>& names);

/// "shard-00002-model-00001-of-00004.safetensors": the second rank's pieces for the first of four files.
struct RankFileName {
  std::int64_t rank = 0;
  std::int64_t number = 0;
  std::int64_t count = 0;
};
std::optional<RankFileName> as_rank_file(std::string_view name);

/// "__3.metadata", of a distributed checkpoint whose ranks did not meet.
inline bool is_index_of_one_rank(std::string_view name) {
  return name.starts_with("__") && name.ends_with(".metadata");
}

/// "params" or "batch_stats", which are one Flax model together.
bool names_collection(std::string_view name);

}  // namespace tensorkeep
