#include "conventions/file_names.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/pattern.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using namespace std::string_view_literals;

constexpr std::array kCheckpointExtensions = {".safetensors"sv, ".pt"sv,   ".pth"sv,  ".ckpt"sv,
                                              ".chkpt"sv,       ".h5"sv,   ".hdf5"sv, ".keras"sv,
                                              ".msgpack"sv,     ".flax"sv, ".gguf"sv, ".onnx"sv};
/// Other files have these too.
constexpr std::array kSharedExtensions = {".bin"sv, ".tar"sv, ".npz"sv, ".npy"sv, ".pb"sv, ".pkl"sv, ".model"sv};
constexpr std::array kExportExtensions = {".onnx"sv, ".onnx_data"sv, ".gguf"sv,   ".pb"sv,       ".tflite"sv,
                                          ".ot"sv,   ".mlmodel"sv,   ".engine"sv, ".pdparams"sv, ".nemo"sv};
constexpr std::array kArrayExtensions = {".npz"sv, ".npy"sv, ".pkl"sv};

constexpr std::array kMainFiles = {
    "variables/variables.index"sv,                       // A SavedModel
    "saved_model.pb"sv,                                  // One without variables
    "saved_model.pbtxt"sv,                               //
    "model.safetensors"sv,                               // Transformers, Accelerate
    "model.safetensors.index.json"sv,                    //
    "adapter_model.safetensors"sv,                       // PEFT
    "diffusion_pytorch_model.safetensors"sv,             // Diffusers
    "diffusion_pytorch_model.safetensors.index.json"sv,  //
    "pytorch_lora_weights.safetensors"sv,                //
    "pytorch_model.bin"sv,                               // The same, before safetensors
    "pytorch_model.bin.index.json"sv,                    //
    "adapter_model.bin"sv,                               //
    "diffusion_pytorch_model.bin"sv,                     //
    "flax_model.msgpack"sv,                              // Transformers with Flax
    "tf_model.h5"sv,                                     // Transformers with TensorFlow
    ".metadata"sv,                                       // PyTorch's distributed checkpoints
    "_METADATA"sv,                                       // Orbax
    "model.json"sv,                                      // TensorFlow.js, Keras
    "weights_manifest.json"sv,                           // TensorFlow.js
    "manifest.json"sv,                                   // Our steps, deeplearn.js
};

/// Stems that all mean "the model of this folder".
constexpr std::array kModelStems = {""sv,           "model"sv,        "pytorch_model"sv, "tf_model"sv,
                                    "flax_model"sv, "saved_model"sv,  "variables"sv,     "weights_manifest"sv,
                                    "manifest"sv,   "consolidated"sv, "model_states"sv,  "model_optim_rng"sv,
                                    "_METADATA"sv};

template <class Table>
bool is_in_table(const Table& table, std::string_view word) {
  return std::ranges::find(table, word) != table.end();
}

/// "model" for "model.fp16.safetensors" and for "model.safetensors.index.json"; "net-1.5" for "net-1.5.pth.tar".
std::string stem_of(std::string_view name) {
  static const Pattern kEnding(R"((?ix)
      (\.(fp16|fp32|bf16|non_ema|weights))?            # model.fp16.safetensors, model.weights.h5
      \.(?: (safetensors|bin)\.index(\.\w+)?\.json     # model.safetensors.index.json
          | (pth|pt|ckpt)\.(tar|index)                 # net.pth.tar, model.ckpt.index
          | [a-z]\w* ) $)");
  const auto ending = kEnding.search(name);
  return std::string(name.substr(0, name.size() - (ending ? ending->front().size() : 0)));
}

}  // namespace

bool has_checkpoint_extension(std::string_view name) {
  // Stable-Baselines' "rl_model_500_steps.zip" and "best_model.zip". Other zips are archives.
  if (name.ends_with("_steps.zip") || name.ends_with("model.zip")) return true;
  const std::string extension = extension_of(name);
  return is_in_table(kCheckpointExtensions, extension) || is_in_table(kSharedExtensions, extension);
}

std::string ending_of(std::string_view name) { return std::string(name.substr(stem_of(name).size())); }

bool is_surely_checkpoint(std::string_view name) {
  if (is_in_table(kCheckpointExtensions, extension_of(name)) || name.ends_with(".pth.tar")) return true;
  return main_file_preference(name) && !may_be_manifest(name);
}

bool is_export(std::string_view name) {
  return is_in_table(kExportExtensions, extension_of(name)) || name.starts_with("openvino_model");
}

bool is_array_data(std::string_view name) { return is_in_table(kArrayExtensions, extension_of(name)); }

std::span<const std::string_view> main_file_names() { return kMainFiles; }

std::optional<std::size_t> main_file_preference(std::string_view name) {
  const auto place_of = [](std::string_view wanted) {
    return static_cast<std::size_t>(std::ranges::find(kMainFiles, wanted) - kMainFiles.begin());
  };
  if (place_of(name) < kMainFiles.size()) return place_of(name);
  if (variant_of(name).empty()) return std::nullopt;
  const std::size_t place = place_of(replace_all(name, variant_of(name), ""));
  if (place < kMainFiles.size()) return kMainFiles.size() + place;
  return std::nullopt;
}

std::string_view variant_of(std::string_view name) {
  for (const std::string_view variant : {".fp16"sv, ".bf16"sv, ".fp32"sv, ".non_ema"sv}) {
    if (contains(name, text("{}.", variant))) return variant;
  }
  return {};
}

bool variant_allows(std::string_view variant, DType dtype) {
  if (variant == ".fp16") return dtype == DType::kFloat16;
  if (variant == ".bf16") return dtype == DType::kBFloat16;
  return variant != ".fp32" || dtype == DType::kFloat32;
}

bool may_be_manifest(std::string_view name) {
  return name == "model.json" || name == "manifest.json" || name.ends_with("weights_manifest.json");
}

std::string model_name_of(std::string_view file_name) {
  std::string stem = stem_of(base_name(file_name));
  if (is_in_table(kModelStems, stem) || stem == "diffusion_pytorch_model" || as_rank_file(base_name(file_name)))
    return "model";
  return stem;
}

std::string file_name_in_format(std::string_view file_name, std::string_view default_file) {
  const std::string stem = stem_of(base_name(file_name));
  if (is_in_table(kModelStems, stem)) return std::string(default_file);
  return stem + extension_of(default_file);
}

std::string with_plain_stem(std::string_view file_name) {
  return text("model{}", file_name.substr(stem_of(file_name).size()));
}

std::optional<std::string_view> weights_file_beside(std::string_view side_file) {
  if (side_file == "adapter_config.json") return "adapter_model.safetensors";
  return std::nullopt;
}

bool names_by_chance(std::string_view name) {
  constexpr std::size_t kUuidLength = 36;
  static const Pattern kUuid(R"([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$)");
  return name.size() == kUuidLength && kUuid.match(name);
}

bool loader_reads_shards(std::string_view file_name) {
  return !file_name.starts_with("adapter_model.") && !file_name.starts_with("pytorch_lora_weights.");
}

std::size_t mentions_of_moving_average(std::string_view name) {
  static const Pattern kWord(R"((?i)(?<![a-z])(?<!non_)(ema|swa)(?![a-z]|_\w+=))");
  return kWord.find_all(name).size();
}

bool names_moving_average(std::string_view name) { return mentions_of_moving_average(name) > 0; }

bool names_optimizer_or_scheduler(std::string_view name) {
  static const Pattern kWord(
      R"((?i)(?<![a-z])(optim(i[sz]er)?s?|sched(uler)?s?|scaler|replay_buffer|vecnormalize)(?![a-z]))");
  // Megatron's "model_optim_rng.pt" holds the model too.
  return kWord.search(name) && !contains(name, "model_optim") && !contains(name, "model_and_");
}

bool names_training_state(std::string_view name) {
  static const Pattern kState(R"((?ix) (?<![a-z]) (?:
        rng | random_states?                      # rng_state_0.pth, random_states_0.pkl
      | opt_state                                 # An item of Orbax
      | training_args                             # training_args.bin
      | custom_checkpoint | sampler | dl_state    # Accelerate: custom_checkpoint_0.pkl, sampler.bin
      | data_?loader | extra_state                # dataloader-TRAIN.ckpt, extra_state_world_size_2_rank_0.pt
      | ^ (?: brain | counter | epoch_counter ) (?= \.ckpt )  # SpeechBrain
      ) (?![a-z]))");
  return names_optimizer_or_scheduler(name) || (kState.search(name) && !contains(name, "model_optim"));
}

bool names_training_record(std::string_view name) {
  static const Pattern kRecord(R"((?x) (?:
        trainer_state\.json | (all|train|eval|test|predict)_results\.json  # Hugging Face's Trainer
      | CKPT\.yaml                                                         # SpeechBrain
      | latest | last_checkpoint | latest_checkpointed_iteration\.txt | checkpoint  # Which save is the latest
      | metrics(\.(json|csv))?                                             # A save's scores
      | zero_to_(fp32|torch)\.py                                           # DeepSpeed copies these into each save
      | commit_success\.txt | _CHECKPOINT_METADATA                         # Orbax
      | .*tfevents.* | .*\.log | wandb | mlruns | mlflow\.db | runs | logs # Logs
      | tensorkeep-journal | __pycache__
      ) $)");
  return kRecord.match(name).has_value();
}

bool names_copy_for_resuming(std::string_view name) {
  static const Pattern kCopy(R"(global_step\d+$|pytorch_model_fsdp)");
  return kCopy.match(name).has_value();
}

bool names_collection(std::string_view name) { return name == "params" || name == "batch_stats"; }

bool names_model_states(std::string_view name) { return name.ends_with("model_states.pt"); }

bool holds_master_weights(std::string_view name) {
  return contains(name, "zero_pp_rank_") && contains(name, "optim_states");
}

bool names_side_file(std::string_view name) {
  static const Pattern kSide(R"((?ix)
        \. (json | ya?ml | toml | ini | cfg) $                    # config.json
      | \. (txt | jinja | codes | vocab | spm | tiktoken | arpa) $  # merges.txt, bpe.codes
      | (tokenizer | spiece | sentencepiece | bpe) [\w.-]* \.model  # tokenizer.model, sentencepiece.bpe.model
      | ^ normali[sz]er \.ckpt $                                  # SpeechBrain's statistics of its features
      | \. (py | md | png | jpe?g | wav) $ | ^ (licen[sc]e | notice)  # modeling_own.py, README.md
  )");
  return kSide.search(name).has_value();
}

bool names_score_file(std::string_view name) {
  static const Pattern kScores(R"(((eval|val|valid)_)?(metrics|results|scores|meta|metadata)\.json$)");
  return kScores.match(name).has_value();
}

bool names_pointer_to_best(std::string_view name) {
  static const Pattern kPointer(
      R"((?i)((best|model|checkpoint|ckpt|epoch|path|info|metrics?|results?)[_-]?)+(\.\w+)?$)");
  return kPointer.match(name).has_value();
}

bool module_has_weights(std::string_view type) {
  const std::string_view name = type.substr(type.rfind('.') + 1);
  return name == "Transformer" || name == "Dense" || name == "StaticEmbedding" || name == "LayerNorm";
}

bool configures_model(std::string_view name) {
  return name == "config.json" || name == "adapter_config.json" || lists_modules(name);
}

bool lists_modules(std::string_view name) { return name == "modules.json" || name == "model_index.json"; }

bool marks_save(std::string_view name) {
  constexpr std::array kMarkers = {
      "trainer_state.json"sv,    // Hugging Face's Trainer
      "random_states_0.pkl"sv,   // Accelerate
      "CKPT.yaml"sv,             // SpeechBrain
      "_CHECKPOINT_METADATA"sv,  // Orbax
  };
  return is_in_table(kMarkers, name);
}

std::optional<PieceName> as_piece(std::string_view name) {
  static const Pattern kNumbered(R"((?ix) [_.-]? (?<![a-z]) (?:
        ( zero_pp_rank_ | mp_rank_ | consolidated\.       # mp_rank_00_model_states.pt, consolidated.00.pth
        | world_size_ (\d+) _rank_                        # model_world_size_2_rank_0.pt
        | (?: layer | model ) _ (?= \d+ - .* model_states)  # layer_01-model_00-model_states.pt
        | layer_ (?= \d+ _expert_ ) | expert_ )           # layer_0_expert_1_mp_rank_00_model_states.pt
      | (?: rank | shard | tp | pp | layer ) [_=-]?       # step100_rank1.pt, model_tp0.pt
      ) (\d+) (?: _\d{3} (?= / | $) )?                    # mp_rank_00_001/
  )");
  const auto numbers = kNumbered.find_all(name);
  // The format joins those itself.
  if (numbers.empty() || as_rank_file(base_name(name))) return std::nullopt;
  PieceName piece;
  std::size_t done = 0;
  for (const Pattern::Groups& number : numbers) {
    const auto start = static_cast<std::size_t>(number[0].data() - name.data());
    piece.whole += name.substr(done, start - done);
    done = start + number[0].size();
    piece.index = std::max(piece.index, parse_int(number[3]).value_or(0));
    if (!number[1].empty()) piece.is_certain = true;
    if (!number[2].empty()) piece.count = parse_int(number[2]);
    if (number[1] == "zero_pp_rank_" || number[1] == "layer_") piece.is_never_whole = true;
  }
  piece.whole += name.substr(done);
  piece.numbers_ranks = piece.is_certain && !contains(name, "layer_") && !contains(name, "expert_");
  // What is left of "global_step1/mp_rank_00_model_states.pt" must equal what is left of its "layer_01-" neighbour.
  for (const std::string_view left_over : {"/_", "/-", "//"}) piece.whole = replace_all(piece.whole, left_over, "/");
  piece.whole.erase(0, piece.whole.find_first_not_of("_-/"));
  return piece;
}

std::optional<RankFileName> as_rank_file(std::string_view name) {
  static const Pattern kName(R"(shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors$)");
  const auto parts = name.starts_with("shard-") ? kName.match(name) : std::nullopt;
  if (!parts) return std::nullopt;
  const auto number = [&](std::size_t group) { return parse_int((*parts)[group]).value_or(0); };
  return RankFileName{number(1), number(2), number(3)};
}

bool are_pieces(const std::vector<PieceName>& names) {
  const PieceName& first = names.front();
  if (names.size() == 1)
    return first.is_never_whole || (first.is_certain && (first.index > 0 || first.count.value_or(1) > 1));
  if (std::ranges::any_of(names, &PieceName::is_certain)) return true;
  std::set<std::int64_t> indices;
  for (const PieceName& name : names) indices.insert(name.index);
  // No adapter has rank 0, and no network 0 layers.
  if (*indices.begin() == 0) return true;
  return *indices.begin() == 1 && *indices.rbegin() == std::ssize(indices);
}

}  // namespace tensorkeep
