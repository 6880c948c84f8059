#include <chrono>

#include "bindings.h"
#include "frontend/cli/hints.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::python {
namespace {

nb::object errors(const char* name) { return nb::module_::import_("tensorkeep._errors").attr(name); }

/// Errors and notes end up on a terminal, and may quote any file.
std::string for_python(const std::string& message) { return printable_message(cli::in_python_terms(message)); }

void check_for_interrupt(std::uint64_t /*done*/, std::uint64_t /*total*/) {
  // Taking the GIL may mean waiting for another thread, so it is done only now and then.
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point checked;
  if (Clock::now() - checked < std::chrono::milliseconds(100)) return;
  checked = Clock::now();
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

const char* class_for(const Error& error) {
  if (dynamic_cast<const DamagedError*>(&error)) return "DamagedError";
  if (dynamic_cast<const MismatchError*>(&error)) return "MismatchError";
  if (dynamic_cast<const CheckFailedError*>(&error)) return "MismatchError";
  if (dynamic_cast<const NotFoundError*>(&error)) return "NotFoundError";
  return dynamic_cast<const ReplacedError*>(&error) ? "ReplacedError" : "Error";
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const auto* io = dynamic_cast<const IoError*>(&error);
    const nb::object message = to_str(for_python(without_credentials(error.what())));
    const nb::object exception = io ? errors("io_error")(io->code(), message) : errors(class_for(error))(message);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
  }
}

}  // namespace

Context warning_context() {
  Context context;
  context.on_progress = check_for_interrupt;
  context.on_note = [](const std::string& note) {
    const nb::gil_scoped_acquire gil;
    errors("warn")(to_str(for_python(note)));
  };
  return context;
}

Context Remarks::context() {
  Context context = warning_context();
  context.on_note = [this](const std::string& note) {
    notes.push_back(for_python(note));
    const nb::gil_scoped_acquire gil;
    const bool warns = note.starts_with(kWarning);
    errors(warns ? "warn" : "log")(to_str(notes.back().substr(warns ? kWarning.size() : 0)));
  };
  context.on_tally = [this](const Tally& tally) { account.add(tally); };
  return context;
}

void Remarks::sum_up() {
  if (const std::string summary = account.summary(); !summary.empty()) context().note(summary);
}

}  // namespace tensorkeep::python

NB_MODULE(_core, module) {
  using namespace tensorkeep::python;
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.attr("__version__") = TENSORKEEP_VERSION;
  bind_checkpoints(module);
  bind_packing(module);
  bind_tasks(module);
  bind_runs(module);
  bind_models(module);
  bind_remote(module);
  bind_inference(module);
}
