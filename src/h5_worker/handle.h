#pragma once

#include <hdf5.h>

#include <string>
#include <string_view>
#include <vector>

#include "containers/hdf5.h"

namespace tensorkeep::h5 {

/// Throws DamagedError with the HDF5 library's own innermost message.
[[noreturn]] void library_failure();

template <class Result>
Result check(Result result) {
  if (result < 0) library_failure();
  return result;
}

/// Owns an HDF5 identifier of any kind.
class Handle {
 public:
  explicit Handle(hid_t id) : id_(check(id)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { H5Idec_ref(id_); }

  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

/// Opens `size` bytes at `offset` of standard input.
hid_t open_input(std::uint64_t offset, std::uint64_t size);
std::vector<Hdf5Node> list_nodes(hid_t file, std::uint64_t file_size);
/// A dataset's bytes, in the file's own byte order.
std::string read_dataset(hid_t file, const std::string& path);

/// Writes the structure to `path`, and returns the offset of each dataset.
std::string create_skeleton(const std::string& path, const std::vector<Hdf5Node>& nodes);

}  // namespace tensorkeep::h5
