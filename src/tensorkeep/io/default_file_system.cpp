#include "tensorkeep/core/text.h"
#include "tensorkeep/io/file_system.h"
#include "tensorkeep/io/paths.h"

namespace tensorkeep {
namespace {

class Router final : public FileSystem {
 public:
  std::shared_ptr<FileSystem> remote;

  std::optional<FileInfo> stat(const std::string& path) override { return of(path).stat(path); }
  std::vector<std::string> list(const std::string& folder) override { return of(folder).list(folder); }
  SourcePtr open(const std::string& path) override { return of(path).open(path); }
  std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t size) override {
    return of(path).create(path, size);
  }
  void remove(const std::string& path) override { of(path).remove(path); }
  void flush_removals(const std::string& folder) override { of(folder).flush_removals(folder); }

 private:
  FileSystem& of(const std::string& path) const {
    if (!is_url(path)) return *local_;
    if (!remote) fail("a URL can be opened only from Python, or after set_remote_file_system()");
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
