#include "targets.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <stdexcept>

#include "containers/json.h"
#include "containers/sorted_table.h"
#include "containers/tar.h"
#include "containers/yaml.h"
#include "containers/zip.h"
#include "formats/keras/keras.h"
#include "formats/manifest.h"
#include "formats/tfjs/tfjs.h"
#include "frontend/report/divergence.h"
#include "io/crc.h"
#include "io/cursor.h"
#include "io/paths.h"
#include "runs/curves.h"
#include "runs/list.h"
#include "store/ledger.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/inference.h"

namespace tensorkeep::fuzz {
namespace {

using Files = std::map<std::string, std::string>;

/// Read-only files in memory.
class MemoryFiles final : public FileSystem {
 public:
  explicit MemoryFiles(Files files) : files_(std::move(files)) {}

  std::optional<FileInfo> stat(const std::string& path) override {
    if (files_.contains(path)) return FileInfo{.size = files_[path].size(), .identity = path};
    return list(path).empty() ? std::nullopt : std::optional(FileInfo{.is_directory = true});
  }
  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names;
    for (const auto& file : files_) {
      if (file.first.starts_with(folder + "/"))
        names.emplace_back(split(std::string_view(file.first).substr(folder.size() + 1), '/')[0]);
    }
    std::erase(names, "");
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }
  SourcePtr open(const std::string& path) override {
    if (!files_.contains(path)) throw IoError(path, ENOENT);
    return memory_source(files_[path]);
  }
  std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t /*size*/) override {
    throw IoError(path, EROFS);
  }
  void remove(const std::string& path) override { throw IoError(path, EROFS); }
  void flush_removals(const std::string& /*folder*/) override {}

 private:
  Files files_;
};

template <class Action>
void attempt(const Action& action) {
  try {
    action();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a clear error is a right answer.
  }
}

Context over(Files files) { return {{}, std::make_shared<MemoryFiles>(std::move(files))}; }

/// An input may hold several files, with this between them.
std::vector<std::string> parts_of(std::string_view data) {
  constexpr std::string_view kBetween = "<<>>";
  std::vector<std::string> parts;
  for (std::size_t at = 0; (at = data.find(kBetween)) != std::string_view::npos;
       data.remove_prefix(at + kBetween.size()))
    parts.emplace_back(data.substr(0, at));
  parts.emplace_back(data);
  parts.resize(std::max<std::size_t>(parts.size(), 2));
  return parts;
}

/// From keys and values in turn, so that the fuzzer gets past the table's checksums.
std::string table_of(std::span<const std::string> parts) {
  std::map<std::string, std::string> entries;
  for (std::size_t i = 0; i + 1 < parts.size(); i += 2) entries[parts[i]] = parts[i + 1];
  return build_sorted_table(entries);
}

void exercise(const Files& files, const std::string& path) {
  // Larger tensors would only take longer.
  constexpr std::uint64_t kWorthReading = 1 << 18;
  const Context context = over(files);
  const Checkpoint checkpoint = open(path, context);
  attempt([&] { to_json(info(checkpoint, context)); });
  std::uint64_t elements = 0;
  for (const Tensor& tensor : checkpoint.tensors) elements += tensor.count();
  if (elements > kWorthReading) return;
  attempt([&] { scan(checkpoint, {.moments = true, .keep_going = true}); });
  attempt([&] { select(checkpoint, {.model_only = true}); });
  attempt([&] { select(checkpoint, {.drop = {".*[02468t]$"}, .rename = {{".", "x"}}}); });
  attempt([&] { scan(restructure(checkpoint, {.dequantise = true}, context), {.keep_going = true}); });
  // This fails only when it comes to create the file.
  attempt([&] { save(checkpoint, "/out", {}, context); });
  if (checkpoint.format == "graph") attempt([&] { freeze(path, "/out", {.graphs = {{"", {}, {"add"}}}}, context); });
}

std::string torch_zip(const std::string& pickle) {
  ZipWriter zip;
  zip.add("a/data.pkl", pickle);
  for (int key = 0; key < 8; ++key) zip.add(text("a/data/{}", key), std::string(512, static_cast<char>(key)));
  return read_all(*zip.finish().as_source());
}

void exercise_keras(const std::string& json) {
  auto origin = std::make_shared<keras::KerasOrigin>();
  origin->config = parse_json(json);
  origin->filing = json.size() % 2 ? keras::Filing::kByPosition : keras::Filing::kByName;
  origin->version = "3";
  origin->nodes = {{.path = ""}};
  const Checkpoint model{.origin = origin};
  attempt([&] { origin->describe(); });
  attempt([&] { keras::cut(model, std::nullopt, {}); });
  attempt([&] { keras::cut(model, "a", {}); });
  tfjs::layers_model_from_keras(model);
}

void exercise_run(const Files& files, const RunOptions& options) {
  const Context context = over(files);
  const Listing listing = list_run(*context.fs, "/run", options, Detail::kScores);
  plan_retention(listing, {.keep_last = 1});
  // With room for so few values, the curves are thinned out too.
  for (const Curve& curve : curves_of_run(*context.fs, "/run", listing, options, 40).curves)
    find_divergence(curve, true);
  resolve(listing, {}).order(listing.entries);
}

/// Gives each line of a journal its checksum.
std::string journal_of(std::string_view data) {
  std::string pack;
  int number = 0;
  for (const std::string_view line : split(data, '\n')) {
    const std::string body = text("1\t{}\t{}", number++, line);
    pack += text("{}\t{}\n", body, crc(Crc::kCastagnoli, bytes_of(body)));
  }
  return pack;
}

std::string event_file(std::span<const std::string> events) {
  std::string file;
  for (const std::string& event : events) {
    std::string length;
    append<std::uint64_t>(length, event.size());
    for (const std::string& field : {length, event})
      append(file += field, masked(crc(Crc::kCastagnoli, bytes_of(field))));
  }
  return file;
}

/// Gives each record its length and checksum.
std::string wandb_file(std::span<const std::string> records) {
  std::string file(":W&B\xe1\xbe\0", 7);
  for (const std::string& record : records) {
    const std::string piece = "\1" + record.substr(0, 4096);
    append(file, crc(Crc::kZip, bytes_of(piece)));
    append(file, static_cast<std::uint16_t>(piece.size() - 1));
    file += piece;
  }
  return file;
}

/// Gives each node of OCDBT in a file its checksum.
std::string with_node_checksums(std::string file) {
  for (std::size_t at = 0; (at = file.find("\x0c\xdb", at)) != std::string::npos && at + 16 <= file.size(); ++at) {
    const auto size = load<std::uint64_t>(&file[at + 4]);
    if (size >= 16 && size <= file.size() - at)
      store(&file[at + size - 4], crc(Crc::kCastagnoli, bytes_of(file).subspan(at, size - 4)));
  }
  return file;
}

std::string with_tar_checksums(std::string archive) {
  constexpr std::size_t kBlock = 512, kChecksum = 148;
  for (std::size_t at = 0; at + kBlock <= archive.size(); at += kBlock) {
    if (!looks_like_tar(std::string_view(archive).substr(at))) continue;
    archive.replace(at + kChecksum, 8, 8, ' ');
    unsigned sum = 0;
    for (const unsigned char byte : archive.substr(at, kBlock)) sum += byte;
    archive.replace(at + kChecksum, 6, text("{:06o}", sum));
  }
  return archive;
}

/// From paths and contents in turn.
Files folder_of_files(std::span<const std::string> parts, const std::function<std::string(const std::string&)>& make) {
  Files files;
  for (std::size_t i = 0; i + 1 < parts.size(); i += 2) files["/save/" + parts[i].substr(0, 255)] = make(parts[i + 1]);
  return files;
}

std::string agent_zip(const std::vector<std::string>& parts) {
  ZipWriter zip;
  zip.add("data", parts[0]);
  zip.add("policy.pth", torch_zip(parts[1]));
  zip.add("policy.optimizer.pth", torch_zip(parts.back()));
  return read_all(*zip.finish().as_source());
}

/// From a whole archive, or from a configuration and a pickle.
void exercise_nemo(const std::vector<std::string>& parts) {
  const Layout made =
      tar_of({{"model_config.yaml", Layout(parts[0])}, {"model_weights.ckpt", Layout(torch_zip(parts[1]))}});
  attempt([&] { parse_dumped_yaml(parts[0]); });
  exercise({{"/f.nemo", looks_like_tar(parts[0]) ? with_tar_checksums(parts[0]) : read_all(*made.as_source())}},
           "/f.nemo");
}

void exercise_search(std::vector<std::string> parts) {
  parts.resize(3);
  const Context context = over({{"/0", parts[0]},
                                {"/1", parts[1]},
                                {"/2", parts[2]},
                                {"/1.csv", parts[1]},
                                {"/k/wav.scp", parts[0]},
                                {"/k/segments", parts[1]},
                                {"/k/text", parts[2]}});
  Matrix scores(6, 4);
  for (std::size_t i = 0; i < scores.values.size(); ++i) scores.values[i] = static_cast<float>(i * 7 % 5);
  for (const DecodeOptions& options : {DecodeOptions{.labels = "/0", .lm = "/1"},
                                       {.labels = "/0", .lexicon = "/2"},
                                       {.graph = "/0"},
                                       {.labels = "/0", .hotwords_file = "/2"}})
    attempt([&] { Decoder(options, {}, context).ctc_all({scores}); });
  attempt([&] {
    const Vocabulary vocabulary = Vocabulary::read(*context.fs, "/0");
    vocabulary.decode(vocabulary.encode(parts[2], false));
  });
  attempt([&] { read_manifest(*context.fs, "/k"); });
  attempt([&] { with_athena_voice_config(Value::map({{"config", "/0"}}), context); });
  attempt([&] {
    count_errors(Value::map({{"text", parts[2]}}), read_manifest(*context.fs, "/1")[0].reference.value_or(""));
  });
  attempt([&] { read_scores("/1.csv", context); });
  attempt([&] { Cmvn::read(*context.fs, "/2").apply("a", scores); });
  options_from<TranscribeOptions>(with_athena_config(Value::map({{"config", "/0"}}), context));
}

/// The parts are a table's one block and its index, each with its compression, and with its checksum made right.
void exercise_table(const std::vector<std::string>& parts) {
  std::string file;
  std::string footer;
  for (const std::string& block : {parts[0], parts[1]}) {
    append_varint(footer, file.size());
    append_varint(footer, std::max<std::size_t>(block.size(), 1) - 1);
    append(file += block, masked(crc(Crc::kCastagnoli, bytes_of(block))));
  }
  footer.resize(40);
  const SortedTable table(memory_source(file + footer + "\x57\xfb\x80\x8b\x24\x75\x47\xdb"));
  table.for_each([&](std::string_view key, std::string_view) { table.find(key); });
}

void dispatch(std::string_view target, const std::string& data) {
  const std::vector<std::string> parts = parts_of(data);
  if (contains(" safetensors npz flax gguf onnx graph graph_text torch_files ", text(" {} ", target))) {
    // These differ in the files that they start from.
    exercise({{"/f", parts[0]}, {"/part", parts[1]}, {"/__0_0.distcp", parts[1]}}, "/f");
  } else if (target == "pickle") {
    exercise({{"/f", torch_zip(data)}}, "/f");
  } else if (target == "orbax") {
    exercise(folder_of_files(parts, with_node_checksums), "/save");
  } else if (target == "torch_pieces") {
    exercise(folder_of_files(parts, torch_zip), "/save");
  } else if (target == "safetensors_pieces") {
    exercise(folder_of_files(parts, std::identity()), "/save");
  } else if (target == "nemo") {
    exercise_nemo(parts);
  } else if (target == "sb3") {
    exercise({{"/f", agent_zip(parts)}}, "/f");
  } else if (target == "tf_checkpoint") {
    exercise({{"/f.index", table_of(std::span(parts).subspan(1))}, {"/f.data-00000-of-00001", parts[0]}}, "/f");
  } else if (target == "table") {
    exercise_table(parts);
  } else if (target == "json_formats") {
    const bool ours = parts[0].starts_with(R"({"format":"tensorkeep")");
    exercise({{"/f", ours ? sealed(parse_json(parts[0])) : parts[0]}, {"/part", parts[1]}}, "/f");
  } else if (target == "search_files") {
    exercise_search(parts);
  } else if (target == "keras_config") {
    exercise_keras(data);
  } else if (target == "logs") {
    const std::string log = data.starts_with('\t') ? "/tfevents" : "/log";
    exercise_run({{"/run/m-1.pt", ""}, {"/run/m-2.pt", ""}, {log, log == "/log" ? data : event_file(parts)}},
                 {.log = log});
  } else if (target == "wandb") {
    // An input is a whole file, or else records.
    const std::string file = data.starts_with(":W&B") ? data : wandb_file(parts);
    exercise_run({{"/run/m-1.pt", ""}, {"/run/m-2.pt", ""}, {"/run/run-a.wandb", file}}, {});
  } else if (target == "mlflow") {
    Files files{{"/run/m-1.pt", ""}, {"/run/m-2.pt", ""}};
    if (data.starts_with("SQLite")) {
      files.insert({{"/run/mlflow.db", parts[0]}, {"/run/mlflow.db-wal", parts[1]}});
    } else {
      const std::string run = "/run/mlruns/0/a/";
      files.insert({{"/run/mlruns/0/meta.yaml", "experiment_id: 0"},
                    {run + "meta.yaml", parts.back()},
                    {run + "params/output_dir", parts.back()},
                    {run + "metrics/loss", parts[0]},
                    {run + "metrics/epoch", parts[1]}});
    }
    exercise_run(files, {});
  } else if (target == "run_folder" && data.starts_with("writer")) {
    exercise_run({{text("/run/{}/0000000000.pack", kJournalFolder), journal_of(data)}}, {});
  } else if (target == "run_folder") {
    Files files{{"/run/checkpoint", parts[0]}, {"/run/n_best", parts[1]}};
    for (const std::string& name : std::span(parts).subspan(2)) files["/run/" + name.substr(0, 255)] = "";
    exercise_run(files, {});
  } else {
    throw std::invalid_argument(text("there is no fuzz target {}", quote(target)));
  }
}

}  // namespace

void run(std::string_view target, std::string_view data) {
  attempt([&] { dispatch(target, std::string(data)); });
}

}  // namespace tensorkeep::fuzz
