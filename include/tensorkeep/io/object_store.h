#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

struct ObjectInfo : FileInfo {
  /// Changes when the object is replaced.
  std::string version;
};

/// An object that is sent in parts. Destroying it before complete() aborts it.
class Upload {
 public:
  Upload() = default;
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  virtual ~Upload() = default;

  /// Parts count from 0, and may come in any order, from several threads.
  virtual void send(std::size_t part, std::uint64_t offset, ByteView bytes) = 0;
  /// Without `replace`, returns false if the name is taken.
  virtual bool complete(bool replace) = 0;
};

/// The requests that a bucket answers. The client behind it signs and retries them; Python's is fsspec.
/// Methods throw IoError, and are called from several threads at once.
class ObjectStore {
 public:
  ObjectStore() = default;
  ObjectStore(const ObjectStore&) = delete;
  ObjectStore& operator=(const ObjectStore&) = delete;
  virtual ~ObjectStore() = default;

  virtual std::optional<ObjectInfo> stat(const std::string& url) = 0;
  virtual std::vector<std::string> list(const std::string& url) = 0;
  /// Up to `size` bytes; with no size, the whole object.
  virtual SourcePtr get(const std::string& url, std::uint64_t offset, std::optional<std::uint64_t> size) = 0;
  /// Without `replace`, returns false if the name is taken.
  virtual bool put(const std::string& url, ByteView bytes, bool replace) = 0;
  virtual std::unique_ptr<Upload> start_upload(const std::string& url) = 0;
  /// An object, or all below a prefix.
  virtual void remove(const std::string& url) = 0;
  /// Copies an object inside the store, and returns when the copy is whole. False if the store cannot.
  virtual bool copy(const std::string& /*from*/, const std::string& /*to*/) { return false; }
};

/// Reads in parallel ranges through a bounded cache, and writes in parallel parts.
std::shared_ptr<FileSystem> file_system_on(std::shared_ptr<ObjectStore> store);

/// A Source over one version of an object.
SourcePtr open_object(std::shared_ptr<ObjectStore> store, const std::string& url, const ObjectInfo& info);

}  // namespace tensorkeep
