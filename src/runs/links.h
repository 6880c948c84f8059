#pragma once

#include <map>
#include <optional>
#include <string>

#include "tensorkeep/facts/listing.h"

namespace tensorkeep {

/// The symbolic links in and around a run, so that pruning leaves none dangling. Stores have no links.
class Links {
 public:
  enum class Reach : std::uint8_t {
    kBesideSaves,  ///< In the run's folder and its subfolders, but not in the saves. Quick enough for every save.
    kEverywhere,   ///< Also in the saves, and directly in the folder above.
  };

  /// `folder` is the one that the user named, which `listing.folder` is or lies in.
  Links(FileSystem& fs, const std::string& folder, const Listing& listing, Reach reach);

  /// A link, from outside a save, to it or to anything in it.
  std::optional<std::string> link_to(const Entry& entry) const;

 private:
  struct Link {
    std::string path;
    /// The name of the save that it lies in, or is. Empty if none.
    std::string save;
  };

  void collect(const std::string& folder, const std::string& save, int depth);
  void note_dangling_link(const std::string& path);
  std::optional<std::string> link_into(const std::string& path, const std::string& save, int depth) const;

  FileSystem& fs_;
  std::string run_folder_;
  Reach reach_;
  /// From the path of each save, or of a file of one, to the save's name.
  std::map<std::string, std::string> saves_;
  /// By the identity of the target.
  std::multimap<std::string, Link> links_;
  /// Links that went stale when the run was moved, by each name in the path that they hold.
  std::map<std::string, std::string> dangling_;
};

}  // namespace tensorkeep
