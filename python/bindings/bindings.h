#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "containers/json.h"
#include "frontend/account.h"
#include "frontend/options.h"
#include "io/paths.h"
#include "tensorkeep/inference.h"

// The private module tensorkeep._core. Its signatures are in _core.pyi; the package wraps and documents them.

namespace tensorkeep::python {

namespace nb = nanobind;

/// Paths cross as bytes, which need not be UTF-8.
inline std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline std::vector<std::string> to_strings(const std::vector<nb::bytes>& all) {
  std::vector<std::string> strings;
  strings.reserve(all.size());
  for (const nb::bytes& bytes : all) strings.push_back(to_string(bytes));
  return strings;
}
nb::object to_str(std::string_view utf8);

/// Returns `work()`, with other Python threads running meanwhile.
template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release release;
  return work();
}

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// An object that may be let go of without the GIL.
inline std::shared_ptr<nb::object> shared_object(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

/// From None, or (whole shape, start).
inline std::optional<Placement> placement_from(const nb::handle& given) {
  return given.is_none() ? std::nullopt
                         : std::optional(Placement{nb::cast<Shape>(given[0]), nb::cast<Shape>(given[1])});
}

/// Notes become warnings, and Ctrl-C cancels. Holds no Python object, so it may be copied without the GIL.
Context warning_context();

/// What an export has said.
struct Remarks {
  std::vector<std::string> notes;
  Account account;

  /// As warning_context(), but notes go to the package's logger, and all is kept here.
  Context context();
  /// Once the export is done: makes the account's summary the last note.
  void sum_up();
};

/// `leaf(name, is_numpy)` gives the object for a tensor, and `build(opaque)` that for a pickled class or object.
nb::object to_python(const Value& value, const nb::handle& leaf = nb::none(), const nb::handle& build = nb::none());

/// From keywords: plain values, paths, and sequences and mappings of those.
Value from_python(const nb::handle& given);

using WritableArray = nb::ndarray<nb::c_contig, nb::device::cpu>;
inline ByteSpan memory_of(const WritableArray& array) {
  return {static_cast<std::byte*>(array.data()), array.nbytes()};
}

/// A Source, as Python holds it.
struct Data {
  SourcePtr source;
};

Runtime python_runtime();
/// From a tensorkeep.Model. The result may be used, and destroyed, from any thread.
std::unique_ptr<Model> model_from(nb::object model);
/// From a dict of those.
ModelParts parts_from(const nb::handle& parts);
/// From an iterator that gives blocks of samples and then empty ones; or, as a text, why it cannot.
AudioStream audio_stream_from(nb::object iterator);
Matrix matrix_from(const nb::handle& array);
/// A read-only NumPy array.
nb::object array_of(std::vector<float> values);

void bind_inference(nb::module_& module);
void bind_checkpoints(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_tasks(nb::module_& module);
void bind_runs(nb::module_& module);
void bind_models(nb::module_& module);
void bind_remote(nb::module_& module);

}  // namespace tensorkeep::python
