// The only program that links libhdf5. The library starts it; see containers/hdf5.h.
//
//   tensorkeep-h5 list OFFSET SIZE        the nodes of the file on standard input
//   tensorkeep-h5 read OFFSET SIZE PATH   one dataset's bytes
//   tensorkeep-h5 create                  nodes on standard input become a file at descriptor 3
//
// Exits with 1 for a damaged file, and with 2 for one that it refuses.

#include <sys/resource.h>

#include <cstdio>

#include "core/platform.h"
#include "h5_worker/handle.h"
#include "tensorkeep/core/text.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep::h5 {
namespace {

/// A loop in the library ends with SIGXCPU. Processor time is limited, not waiting: a slow disk is no damage.
void limit_resources(std::uint64_t file_size) {
  const rlim_t seconds = 3 + file_size / 2'000'000;
  const rlimit processor{seconds, seconds + 1};
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CPU, &processor);
  setrlimit(RLIMIT_CORE, &no_core);
}

std::string answer(const std::vector<std::string>& arguments) {
  H5dont_atexit();
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  H5PLset_loading_state(0);
  if (arguments.size() == 1 && arguments[0] == "create") {
    return create_skeleton(platform::path_of_descriptor(3),
                           decode_nodes(local_file_system()->open(platform::path_of_descriptor(0))));
  }
  if (arguments.size() < 3) fail("this program is a part of tensorkeep, which starts it when it meets an HDF5 file");
  const std::uint64_t size = std::stoull(arguments[2]);
  limit_resources(size);
  const hid_t file = open_input(std::stoull(arguments[1]), size);
  return arguments[0] == "list" ? encode_nodes(list_nodes(file, size)) : read_dataset(file, arguments.at(3));
}

}  // namespace

void library_failure() {
  std::string cause;
  const auto innermost = [](unsigned /*depth*/, const H5E_error2_t* error, void* out) {
    *static_cast<std::string*>(out) = error->desc ? error->desc : "";
    return herr_t{0};
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, innermost, &cause);
  damaged("the HDF5 library cannot read it: {}", printable(cause));
}

}  // namespace tensorkeep::h5

int main(int argc, char** argv) {
  int status = 0;
  try {
    const std::string output = tensorkeep::h5::answer({argv + 1, argv + argc});
    if (std::fwrite(output.data(), 1, output.size(), stdout) != output.size() || std::fflush(stdout) != 0) {
      tensorkeep::fail("the HDF5 worker cannot write its answer");
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    status = dynamic_cast<const tensorkeep::DamagedError*>(&error) ? 1 : 2;
  }
  std::_Exit(status);
}
