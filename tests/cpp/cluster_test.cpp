// What a cluster's machines and file systems do to a run.

#include <future>
#include <set>

#include "core/platform.h"
#include "io/paths.h"
#include "io/scratch_folder.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

using Cluster = OnDisk;

#if defined(__linux__)
TEST_F(Cluster, TheMemoryLeftIsTheLeastOfAnyGroupAboveTheProcess) {
  const auto fs = local_file_system();
  const ScratchFolder scratch(*fs, ::testing::TempDir() + "machine");
  const std::string root = scratch.path_of("root");
  const auto write = [&](const std::string& path, std::string_view content) { fs->write(root + path, content, true); };
  write("/proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  write("/proc/self/cgroup", "0::/slurm/job_1/step_0\n");
  EXPECT_EQ(platform::available_memory(root), 8000U * 1024);
  write("/sys/fs/cgroup/slurm/job_1/step_0/memory.max", "max\n");
  write("/sys/fs/cgroup/slurm/job_1/memory.max", "5000\n");
  write("/sys/fs/cgroup/slurm/job_1/memory.stat", "anon 600\nfile 3000\nshmem 400\n");
  write("/sys/fs/cgroup/slurm/job_2/memory.max", "10\n");
  EXPECT_EQ(platform::available_memory(root), 4000U);
  write("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/job_3\n");
  write("/sys/fs/cgroup/memory/job_3/memory.limit_in_bytes", "700\n");
  EXPECT_EQ(platform::available_memory(root), 700U);
}
#endif

/// As an NFS client, it goes on saying that a path is missing until the folder above it is listed.
class ForgetfulClient final : public FileSystem {
 public:
  explicit ForgetfulClient(std::shared_ptr<FileSystem> server) : server_(std::move(server)) {}

  std::optional<FileInfo> stat(const std::string& path) override {
    return is_missing(path) ? std::nullopt : server_->stat(path);
  }
  std::vector<std::string> list(const std::string& folder) override {
    if (is_missing(folder)) return {};
    std::erase_if(missing_, [&](const std::string& path) { return folder_of(path) == folder; });
    return server_->list(folder);
  }
  SourcePtr open(const std::string& path) override { return server_->open(path); }
  std::unique_ptr<OutputFile> create(const std::string& path, std::uint64_t size) override {
    std::erase_if(missing_, [&](const std::string& folder) { return path.starts_with(folder + "/"); });
    return server_->create(path, size);
  }
  void remove(const std::string& path) override { server_->remove(path); }
  void flush_removals(const std::string& folder) override { server_->flush_removals(folder); }

 private:
  bool is_missing(const std::string& path) {
    if (path == "/") return false;
    if (is_missing(folder_of(path))) return true;
    if (!server_->exists(path)) missing_.insert(path);
    return missing_.contains(path);
  }

  std::shared_ptr<FileSystem> server_;
  std::set<std::string> missing_;
};

TEST_F(Cluster, RanksMeetThoughTheirClientsRememberWhatWasMissing) {
  const auto take_part = [&](int rank) {
    Team team({rank, 2, 5}, std::make_shared<ForgetfulClient>(context.fs), "/run/.tensorkeep-ranks/save");
    const auto sum = [](const std::vector<Value>& all) { return Value(all[0].integer() + all[1].integer()); };
    return team.agree([&] { return Value(rank + 1); }, sum, {}).integer();
  };
  auto first = std::async(std::launch::async, take_part, 0);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_EQ(take_part(1), 3);
  EXPECT_EQ(first.get(), 3);
}

}  // namespace
}  // namespace tensorkeep::testing
