#include "io/paths.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kFileScheme = "file://";

class Router final : public FileSystem {
 public:
  std::shared_ptr<FileSystem> remote;

  std::optional<FileInfo> stat(const std::string& path) override { return of(path).stat(plain(path)); }
  std::vector<std::string> list(const std::string& folder) override { return of(folder).list(plain(folder)); }
  SourcePtr open(const std::string& path) override { return of(path).open(plain(path)); }
  std::string read(const std::string& path) override { return of(path).read(plain(path)); }
  std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t size) override {
    return of(path).create(plain(path), size);
  }
  void remove(const std::string& path) override { of(path).remove(plain(path)); }
  void flush_removals(const std::string& folder) override { of(folder).flush_removals(plain(folder)); }
  bool clone(const std::string& from, const std::string& to) override {
    return &of(from) == &of(to) && of(to).clone(plain(from), plain(to));
  }
  bool commit_together(const std::string& folder, const std::vector<OutputFile*>& files,
                       const std::vector<std::string>& obsolete) override {
    std::vector<std::string> paths(obsolete.size());
    std::ranges::transform(obsolete, paths.begin(), plain);
    return of(folder).commit_together(plain(folder), files, paths);
  }
  void clear_partial_outputs(const std::string& folder) override { of(folder).clear_partial_outputs(plain(folder)); }

 private:
  static std::string plain(const std::string& path) {
    return path.substr(path.starts_with(kFileScheme) ? kFileScheme.size() : 0);
  }

  FileSystem& of(const std::string& path) const {
    if (!is_url(plain(path))) return *local_;
    // Locations go into messages, and into the metadata of averages.
    if (const std::string shown = without_credentials(path); shown != path)
      fail(
          "{}: a URL may hold no password and no query\n  hint: give credentials through the environment, or the "
          "store's own configuration",
          shown);
    if (path.find("::") < path.find("://"))
      fail("{}: a chain of URLs cannot be used\n  hint: give the store's own URL, which follows the last \"::\"", path);
    if (!remote) fail("{}: a URL can be opened only from Python, or after set_remote_file_system()", path);
    return *remote;
  }

  std::shared_ptr<FileSystem> local_ = local_file_system();
};

const std::shared_ptr<Router>& router() {
  static const auto kRouter = std::make_shared<Router>();
  return kRouter;
}

}  // namespace

std::shared_ptr<FileSystem> default_file_system() { return router(); }

void set_remote_file_system(std::shared_ptr<FileSystem> remote) { router()->remote = std::move(remote); }

}  // namespace tensorkeep
