// The library's ObjectStore, over the module tensorkeep._remote.

#include "bindings.h"
#include "tensorkeep/io/object_store.h"

namespace tensorkeep::python {
namespace {

/// Returns `request(module)`, with the GIL held, and turns the module's OSError into the library's.
template <class Request>
auto ask_store(const Request& request) {
  const nb::gil_scoped_acquire gil;
  try {
    return request(nb::module_::import_("tensorkeep._remote"));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_OSError)) throw;
    throw IoError(nb::cast<std::string>(error.value().attr("strerror")), nb::cast<int>(error.value().attr("errno")));
  }
}

nb::bytes copy_of(ByteView bytes) { return nb::bytes(bytes.data(), bytes.size()); }

class PythonUpload final : public Upload {
 public:
  explicit PythonUpload(nb::object upload) : upload_(shared_object(std::move(upload))) {}
  PythonUpload(const PythonUpload&) = delete;
  PythonUpload& operator=(const PythonUpload&) = delete;
  ~PythonUpload() override {
    try {
      ask_store([&](const nb::module_&) { upload_->attr("close")(); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the error that led here is the one to report.
    }
  }

  void send(std::size_t part, std::uint64_t offset, ByteView bytes) override {
    ask_store([&](const nb::module_&) { upload_->attr("send")(part, offset, copy_of(bytes)); });
  }

  bool complete(bool replace) override {
    return ask_store([&](const nb::module_&) { return nb::cast<bool>(upload_->attr("complete")(replace)); });
  }

 private:
  std::shared_ptr<nb::object> upload_;
};

class PythonStore final : public ObjectStore {
 public:
  std::optional<ObjectInfo> stat(const std::string& url) override {
    return ask_store([&](const nb::module_& store) -> std::optional<ObjectInfo> {
      const nb::object found = store.attr("stat")(to_str(url));
      if (found.is_none()) return std::nullopt;
      return ObjectInfo{{nb::cast<bool>(found[0]), nb::cast<bool>(found[5]), nb::cast<std::uint64_t>(found[1]),
                         nb::cast<double>(found[2]), nb::cast<std::string>(found[3])},
                        nb::cast<std::string>(found[4])};
    });
  }

  std::vector<std::string> list(const std::string& url) override {
    return ask_store(
        [&](const nb::module_& store) { return nb::cast<std::vector<std::string>>(store.attr("names")(to_str(url))); });
  }

  SourcePtr get(const std::string& url, std::uint64_t offset, std::optional<std::uint64_t> size) override {
    return ask_store([&](const nb::module_& store) {
      const auto bytes = nb::cast<nb::bytes>(store.attr("get")(to_str(url), offset, size));
      return borrowed_source({static_cast<const std::byte*>(bytes.data()), bytes.size()}, shared_object(bytes));
    });
  }

  bool put(const std::string& url, ByteView bytes, bool replace) override {
    return ask_store([&](const nb::module_& store) {
      return nb::cast<bool>(store.attr("put")(to_str(url), copy_of(bytes), replace));
    });
  }

  std::unique_ptr<Upload> start_upload(const std::string& url) override {
    return ask_store([&](const nb::module_& store) {
      return std::make_unique<PythonUpload>(store.attr("start_upload")(to_str(url)));
    });
  }

  void remove(const std::string& url) override {
    ask_store([&](const nb::module_& store) { store.attr("remove")(to_str(url)); });
  }

  bool copy(const std::string& from, const std::string& to) override {
    return ask_store(
        [&](const nb::module_& store) { return nb::cast<bool>(store.attr("copy")(to_str(from), to_str(to))); });
  }
};

}  // namespace

void bind_remote(nb::module_& module) {
  set_remote_file_system(file_system_on(std::make_shared<PythonStore>()));
  module.def("is_url", is_url);
}

}  // namespace tensorkeep::python
