#include "store/copies.h"

#include <atomic>

#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

/// So that a copy which rots on the disk does not go on into new steps for ever.
constexpr double kSecondsBetweenChecks = 3600;

/// Takes a file's parts as if to write them, and compares them with what is stored.
class Comparer final : public OutputFile {
 public:
  explicit Comparer(SourcePtr stored) : stored_(std::move(stored)) {}

  std::size_t part_size() const override { return kChecksumBlock; }
  void write(std::uint64_t offset, ByteView part) override {
    if (!differs && read_range(*stored_, offset, part.size()) != chars_of(part)) differs = true;
  }
  void flush() override {}
  bool commit(bool /*replace*/) override { return false; }

  std::atomic<bool> differs = false;

 private:
  SourcePtr stored_;
};

bool looks_untouched(const FileInfo& before, const FileInfo& now) {
  return before.size == now.size && before.modified == now.modified && before.revision == now.revision;
}

}  // namespace

void Copies::look_back(const EarlierSteps& earlier, const std::string& new_step) {
  std::vector<std::string> wanted = earlier.newest;
  if (!earlier.kept.empty()) wanted.push_back(earlier.kept);
  std::erase_if(steps_, [&](const auto& step) { return std::ranges::count(wanted, step.first) == 0; });
  for (const std::string& step : wanted) {
    if (!steps_.contains(step)) steps_[step] = read_holders(step);
  }
  if (earlier.damage_reports != earlier_.damage_reports) {
    for (auto& [step, holders] : steps_) {
      for (auto& [content, holder] : holders) holder.seen = {};
    }
  }
  earlier_ = earlier;
  damaged_steps_.clear();
  steps_[new_step] = {};
}

Copies::Holders Copies::read_holders(const std::string& step) {
  std::map<std::string, std::shared_ptr<Copy>> known;
  for (const auto& other : steps_) {
    for (const auto& [content, holder] : other.second) known[holder.copy->token + content] = holder.copy;
  }
  Holders holders;
  try {
    const std::string folder = join_path(run_, step);
    for (const auto& [name, file] : read_step_summary(fs_, folder).files) {
      if (file.content.empty()) continue;
      std::shared_ptr<Copy>& copy = known[file.copy + file.content];
      if (!copy) copy = std::make_shared<Copy>(Copy{file.copy});
      holders.emplace(file.content, Holder{step, join_path(folder, name), copy});
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): what cannot be reused is written.
  }
  return holders;
}

bool Copies::is_sound(Holder& holder, const StepFile& file, const Observer& observer) {
  Copy& copy = *holder.copy;
  const auto info = copy.is_damaged ? std::nullopt : fs_.stat(holder.path);
  if (!info || info->is_link) return false;
  if (looks_untouched(holder.seen, *info) && now() - copy.checked_at < kSecondsBetweenChecks) return true;
  const SourcePtr stored = fs_.open(holder.path);
  Comparer comparer(stored);
  comparer.differs = stored->size() != file.layout().size();
  if (!comparer.differs) file.layout().write_to(comparer, [](std::uint64_t) {});
  if (comparer.differs) {
    copy.is_damaged = true;
    damaged_steps_.push_back(holder.step);
    observer.note(
        text("{} is damaged, so its content is written again\n  hint: `tensorkeep verify` shows which steps "
             "share it",
             holder.path));
    return false;
  }
  stored->verify();
  copy.checksums = file.checksums();
  copy.checked_at = now();
  holder.seen = *info;
  return true;
}

bool Copies::is_kept_elsewhere(const std::string& content, const Copy& copy) const {
  const auto kept = steps_.find(earlier_.kept);
  if (kept == steps_.end()) return false;
  const auto [first, last] = kept->second.equal_range(content);
  return std::any_of(first, last, [&](const auto& held) { return held.second.copy->token == copy.token; });
}

std::shared_ptr<const Copies::Copy> Copies::reuse(const StepFile& file, const std::string& content,
                                                  const std::string& step, const std::string& name,
                                                  const Observer& observer) {
  for (const std::string& earlier : earlier_.newest) {
    const auto found = steps_[earlier].find(content);
    if (found == steps_[earlier].end() || is_kept_elsewhere(content, *found->second.copy)) continue;
    Holder& holder = found->second;
    try {
      if (!is_sound(holder, file, observer)) continue;
      if (!fs_.clone(holder.path, join_path(join_path(run_, step), name))) continue;
    } catch (const Error&) {
      // The earlier step may be on its way out, or on a bad sector. A fault of the storage shows when we write.
      continue;
    }
    remember(content, step, name, holder.copy);
    return holder.copy;
  }
  return nullptr;
}

std::shared_ptr<const Copies::Copy> Copies::add(const StepFile& file, const std::string& content,
                                                const std::string& step, const std::string& name) {
  auto copy = std::make_shared<Copy>(Copy{random_token(), file.checksums(), now()});
  if (!content.empty()) remember(content, step, name, copy);
  return copy;
}

void Copies::remember(const std::string& content, const std::string& step, const std::string& name,
                      const std::shared_ptr<Copy>& copy) {
  const std::string path = join_path(join_path(run_, step), name);
  steps_[step].emplace(content, Holder{step, path, copy, fs_.stat(path).value_or(FileInfo())});
}

}  // namespace tensorkeep
