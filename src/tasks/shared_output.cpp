#include "tasks/shared_output.h"

#include <numeric>
#include <set>

#include "formats/format.h"
#include "io/content_hash.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/store/team.h"

namespace tensorkeep {
namespace {

/// A rank is waited for as long as its share would take at this speed, besides the usual timeout.
constexpr double kSlowestBytesPerSecond = 10e6;

class SharedOutput {
 public:
  SharedOutput(const OutputPlan& plan, const Overwrite& overwrite, const Shard& shard, const Context& context)
      : plan_(plan), overwrite_(overwrite), shard_(shard), context_(context), fs_(*context.fs) {
    for (const auto& inner : plan.inner) main_files_.insert(inner.first);
    main_files_.insert(plan.files.back().path);
    for (const PlannedFile& file : plan.files) sizes_.push_back(file.layout().size());
    share_files();
  }

  void write(const std::string& content) {
    refuse_unexpanded_home(plan_.files.back().path, fs_);
    const std::string& main_file = plan_.files.back().path;
    Ranks ranks{.rank = static_cast<int>(shard_.index), .size = static_cast<int>(shard_.count)};
    ranks.timeout += static_cast<double>(largest_share_) / kSlowestBytesPerSecond;
    Team team(ranks, context_.fs, join_path(folder_of(main_file), text(".{}.tk-ranks", base_name(main_file))));
    const auto nothing = [](const std::vector<Value>&) { return Value(); };
    try {
      team.agree([&] { return fingerprint(content); }, [&](const std::vector<Value>& all) { return prepare(all); },
                 context_);
      team.agree([&] { return write_share(); }, nothing, context_);
      team.agree([&] { return write_main_files(); }, nothing, context_);
    } catch (const Error&) {
      team.disband();
      throw;
    }
    team.disband();
  }

 private:
  /// The largest file goes to the rank that has the least so far.
  void share_files() {
    std::vector<std::size_t> order(sizes_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::size_t file) { return sizes_[file]; });
    std::vector<std::uint64_t> loads(std::min(shard_.count, order.size()));
    for (const std::size_t file : order) {
      largest_share_ = std::max(largest_share_, sizes_[file]);
      if (has_to_wait(file)) continue;
      const auto rank = static_cast<std::size_t>(std::ranges::min_element(loads) - loads.begin());
      loads[rank] += sizes_[file];
      largest_share_ = std::max(largest_share_, loads[rank]);
      if (rank == shard_.index) own_files_.push_back(file);
    }
  }

  bool has_to_wait(std::size_t file) const { return main_files_.contains(plan_.files[file].path); }

  Value fingerprint(std::string content) const {
    for (std::size_t i = 0; i < sizes_.size(); ++i)
      content += text("\n{} {}", base_name(plan_.files[i].path), sizes_[i]);
    return hash_of(bytes_of(content));
  }

  /// Runs on rank 0, while the others wait.
  Value prepare(const std::vector<Value>& fingerprints) {
    const auto other = std::ranges::find_if(fingerprints, [&](const Value& one) { return one != fingerprints[0]; });
    if (other != fingerprints.end()) {
      fail(
          "rank {} has other inputs or options than rank 0\n  hint: give all the same command; if the run is live, "
          "name its checkpoints",
          other - fingerprints.begin());
    }
    const std::vector<std::string> superseded = require_writable(plan_, {true, overwrite_.inputs}, fs_);
    std::set<std::string> old_outputs = main_files_;
    old_outputs.insert(plan_.old_main_files.begin(), plan_.old_main_files.end());
    for (const std::string& path : main_files_) old_outputs.insert(without_suffix(path, ".index.json"));
    for (const std::string& path : old_outputs) {
      // No stroke replaces files that several machines write.
      if (fs_.exists(path))
        fail("{}: exists already, and --shard replaces no model\n  hint: choose another name, or remove it first",
             path);
    }
    require_writable(plan_, overwrite_, fs_);
    for (const std::string& path : superseded) fs_.remove(path);
    if (shard_.count > sizes_.size() - main_files_.size())
      context_.note("there are more ranks than files to share; a smaller --shard-size gives work to all");
    return {};
  }

  void write_file(std::size_t file) const {
    const OutputPlan one{.files = {plan_.files[file]}, .bytes = sizes_[file]};
    write_output(one, overwrite_, context_);
  }

  /// After a failure the files stay, without an index: no rank can know that rank 0 is not about to list them.
  Value write_share() const {
    for (const std::size_t file : own_files_) write_file(file);
    return {};
  }

  Value write_main_files() const {
    for (std::size_t file = 0; file < sizes_.size() && shard_.index == 0; ++file) {
      if (has_to_wait(file)) write_file(file);
    }
    return {};
  }

  const OutputPlan& plan_;
  const Overwrite& overwrite_;
  Shard shard_;
  const Context& context_;
  FileSystem& fs_;
  std::set<std::string> main_files_;
  std::vector<std::uint64_t> sizes_;
  std::vector<std::size_t> own_files_;
  std::uint64_t largest_share_ = 0;
};

}  // namespace

std::string identify(const Checkpoint& model, FileSystem& fs) {
  constexpr std::size_t kSampledTensors = 16;
  constexpr std::uint64_t kSampledBytes = 1024;
  std::string content = metadata_to_json(model);
  for (const std::string& file : model.files) {
    const FileInfo info = fs.stat(file).value_or(FileInfo());
    content += text("\n{} {} {} {}", base_name(file), info.size, info.modified, info.revision);
  }
  const std::size_t stride = model.tensors.size() / kSampledTensors + 1;
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    const Tensor& tensor = model.tensors[i];
    content += text("\n{} {} {} {} {}", tensor.name, tensor.stored_name, name_of(tensor.role), name_of(tensor.dtype),
                    to_string(tensor.shape));
    // A file may have been replaced since it was opened.
    if (i % stride == 0) content += read_range(*tensor.source, 0, std::min(tensor.source->size(), kSampledBytes));
  }
  return hash_of(bytes_of(content));
}

void write_shared_output(const OutputPlan& plan, const Overwrite& overwrite, const std::string& content,
                         const Shard& shard, const Context& context) {
  SharedOutput(plan, overwrite, shard, context).write(content);
}

}  // namespace tensorkeep
