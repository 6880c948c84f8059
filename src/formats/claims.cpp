#include "formats/claims.h"

#include <map>
#include <set>

#include "containers/json.h"
#include "containers/protobuf_text.h"
#include "conventions/file_names.h"
#include "core/pattern.h"
#include "formats/orbax/orbax.h"
#include "formats/step_names.h"
#include "formats/tf/checkpoint.h"
#include "io/partial_outputs.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

class ClaimFinder {
 public:
  ClaimFinder(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names)
      : fs_(fs), folder_(folder), unclaimed_(names.begin(), names.end()) {
    std::erase_if(unclaimed_, is_temporary_name);
  }

  std::vector<Claim> find() {
    claim_run_step();
    if (auto claim = orbax::find_claim(fs_, folder_, unclaimed_)) add(*std::move(claim));
    claim_saved_model();
    claim_distributed();
    claim_indexed_shards();
    claim_rank_files();
    claim_other_shards();
    claim_tensorflow_prefixes();
    return std::move(claims_);
  }

 private:
  bool has(const std::string& name) const { return unclaimed_.contains(name); }

  template <class Test>
  std::vector<std::string> names_if(const Test& test) const {
    std::vector<std::string> found;
    std::ranges::copy_if(unclaimed_, std::back_inserter(found), test);
    return found;
  }

  void add(Claim claim) {
    std::erase(claim.others, claim.main);
    unclaimed_.erase(claim.main);
    for (const std::string& name : claim.others) unclaimed_.erase(name);
    claims_.push_back(std::move(claim));
  }

  void claim_run_step() {
    const std::string manifest(kManifestName);
    const auto ranks = names_if(is_rank_file);
    if (!parse_attempt(base_name(folder_)) && (!has(manifest) || ranks.empty())) return;
    add({.main = manifest,
         .others = ranks,
         .reason = {Evidence::kStated, "the step's manifest lists it"},
         .lack = has(manifest) ? "" : "its manifest is missing",
         .is_run_step = true});
  }

  void claim_saved_model() {
    const auto graphs = names_if([](const std::string& name) {
      return name == "saved_model.pb" || name == "saved_model.pbtxt" || name == "keras_metadata.pb" ||
             name == "fingerprint.pb";
    });
    if (!has("saved_model.pb") && !has("saved_model.pbtxt")) return;
    Claim claim{has("saved_model.pb") ? "saved_model.pb" : "saved_model.pbtxt",
                graphs,
                {Evidence::kStated, "it is a part of the SavedModel"}};
    for (const std::string& name : fs_.list(join_path(folder_, "variables"))) {
      claim.others.push_back(join_path("variables", name));
      if (name == "variables.index") claim.main = claim.others.back();
    }
    unclaimed_.erase("variables");
    add(std::move(claim));
  }

  void claim_distributed() {
    const auto is_data = [](const std::string& name) { return name.ends_with(".distcp"); };
    Claim claim{".metadata", names_if(is_data), {Evidence::kStated, "it is a part of a distributed checkpoint"}};
    if (claim.others.empty() && !has(claim.main)) return;
    const std::vector<std::string> indexes = names_if(is_index_of_one_rank);
    if (!has(claim.main) && !indexes.empty()) {
      claim.main = indexes.front();
      claim.others.insert(claim.others.end(), indexes.begin(), indexes.end());
    } else if (!has(claim.main)) {
      claim.main = claim.others.front();
      claim.lack = ".metadata, the index of its shards, is missing";
    }
    add(std::move(claim));
  }

  void claim_rank_files() {
    const std::vector<std::string> files =
        names_if([](const std::string& name) { return as_rank_file(name).has_value(); });
    if (!files.empty())
      add({files.front(), files, {Evidence::kGuessed, "it is named as one rank's pieces of a model"}});
  }

  /// Nothing if the file is JSON without a map of weights. One that is damaged lists no shards, and says so when
  /// opened.
  std::optional<std::set<std::string>> shards_listed_in(const std::string& index) const {
    std::set<std::string> shards;
    try {
      const Value json = parse_json(fs_.read(join_path(folder_, index)));
      if (!json["weight_map"].is(Value::Kind::kMap)) return std::nullopt;
      for (const auto& [tensor, listed] : json["weight_map"].entries()) {
        for (const Value& file : listed.is_sequence() ? listed.items() : std::vector{listed}) shards.insert(file.str());
      }
    } catch (const DamagedError&) {
      shards.clear();
    }
    return shards;
  }

  /// "model.safetensors.index.json" and Keras's "model.weights.json".
  void claim_indexed_shards() {
    const auto is_index = [](const std::string& name) {
      return name.ends_with(".json") && (contains(name, ".index.") || name.ends_with(".weights.json"));
    };
    for (const std::string& index : names_if(is_index)) {
      const auto listed = shards_listed_in(index);
      if (!listed) continue;
      const auto is_shard = [&](const std::string& name) {
        if (!listed->empty()) return listed->contains(name);
        const auto shard = shard_name(name);
        return shard && index.starts_with(shard->stem + ".");
      };
      add({index, names_if(is_shard), {Evidence::kStated, text("{} lists it", index)}});
    }
  }

  struct ShardName {
    std::string stem;
    std::string extension;
  };

  /// "model-00001-of-00003.safetensors" and Keras's "model_00001.weights.h5", but not "epoch-3-of-10.pt".
  static std::optional<ShardName> shard_name(const std::string& name) {
    static const Pattern kShard(R"((?s)(.+?)(?:-0\d{2,}-of-\d+(\..+)|_0000\d(\.weights\.h5))$)");
    if (!contains(name, "-of-") && !name.ends_with(".weights.h5")) return std::nullopt;
    const auto parts = kShard.match(name);
    if (!parts) return std::nullopt;
    return ShardName{std::string((*parts)[1]), text("{}{}", (*parts)[2], (*parts)[3])};
  }

  /// Shards that no index lists. GGUF's need none; for the others the index is written last.
  void claim_other_shards() {
    std::map<std::pair<std::string, std::string>, std::vector<std::string>> sets;
    for (const std::string& name : unclaimed_) {
      // Without an index, only the first of Keras's shards tells them from saves that are numbered with five digits.
      const auto shard = shard_name(name);
      if (shard && (contains(name, "-of-") || (has(shard->stem + "_00000.weights.h5") && !claims_.empty())))
        sets[{shard->stem, shard->extension}].push_back(name);
    }
    for (const auto& [key, shards] : sets) {
      const std::string lack = key.second == ".gguf" ? "" : "the index of its shards is missing";
      add({shards.front(), shards, {Evidence::kGuessed, "it is named as one of several shards"}, "", lack});
    }
  }

  void claim_tensorflow_prefixes() {
    std::map<std::string, std::vector<std::string>> by_prefix;
    for (const std::string& name : unclaimed_) {
      if (!name.ends_with(".index") && !name.ends_with(".meta") && !contains(name, "-of-")) continue;
      if (const auto prefix = tf::prefix_of(name)) by_prefix[*prefix].push_back(name);
    }
    for (const auto& [prefix, files] : by_prefix) {
      Claim claim{files.front(), files, {Evidence::kStated, "it has the prefix of a TensorFlow checkpoint"}};
      const bool has_data = contains(files.front(), "-of-");
      if (has(prefix + ".index") && has_data) {
        claim.main = prefix + ".index";
      } else if (has(prefix)) {
        claim.main = prefix;
      } else if (!has_data) {
        // "faiss.index" is not TensorFlow's, and an index that has lost its data is known by its content.
        continue;
      } else if (contains(files.front(), ".data-")) {
        claim.lack = text("its index, {}.index, is missing", prefix);
      }
      add(std::move(claim));
    }
  }

  FileSystem& fs_;
  const std::string& folder_;
  std::set<std::string> unclaimed_;
  std::vector<Claim> claims_;
};

}  // namespace

std::vector<Claim> find_claims(FileSystem& fs, const std::string& folder, const std::vector<std::string>& names) {
  return ClaimFinder(fs, folder, names).find();
}

std::optional<std::string> main_file_of(FileSystem& fs, const std::string& path) {
  if (!fs.exists(path)) return tf::main_file(fs, path);
  if (base_name(path).starts_with("saved_model.pb")) {
    const std::string variables = join_path(folder_of(path), "variables/variables.index");
    return fs.is_file(variables) ? variables : path;
  }
  const auto prefix = tf::prefix_of(path);
  if (!prefix || path.ends_with(".index")) return path;
  const auto main = tf::main_file(fs, *prefix);
  if (!main && contains(base_name(path), ".data-"))
    damaged("{}: its index, {}.index, is missing", path, base_name(*prefix));
  return main.value_or(path);
}

std::optional<std::pair<std::string, std::string>> pointer_to(const std::string& main_file) {
  if (!main_file.ends_with(".index")) return std::nullopt;
  const std::string prefix = protobuf_quoted(base_name(usual_path_of(main_file)));
  return std::pair(join_path(folder_of(main_file), "checkpoint"),
                   text("model_checkpoint_path: {0}\nall_model_checkpoint_paths: {0}\n", prefix));
}

std::string usual_path_of(const std::string& main_file) { return without_suffix(main_file, ".index"); }

}  // namespace tensorkeep
