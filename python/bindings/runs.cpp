#include <nanobind/stl/unique_ptr.h>

#include "bindings.h"
#include "core/platform.h"
#include "formats/step_names.h"
#include "store/memory_log.h"
#include "tasks/history.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::python {
namespace {

Backlog backlog_from(const std::string& name) {
  if (name != "newest" && name != "unscored" && name != "all")
    throw nb::value_error("start must be 'unscored', 'newest' or 'all'");
  if (name == "all") return Backlog::kAll;
  return name == "newest" ? Backlog::kNewest : Backlog::kUnevaluated;
}

void join_ranks(Run& run, int rank, int size, double timeout, const nb::object& all_gather) {
  Ranks ranks{rank, size, timeout};
  if (!all_gather.is_none()) {
    ranks.all_gather = [gather = shared_object(all_gather)](const std::string& message) {
      const nb::gil_scoped_acquire gil;
      return nb::cast<std::vector<std::string>>((*gather)(message));
    };
  }
  without_gil([&] { run.join_ranks(ranks); });
}

Sweep open_sweep(const std::vector<std::string>& paths, const Settings& settings) {
  const RunOptions options = run_options_from(settings);
  return Sweep(runs_in(paths, options, warning_context()), options, warning_context());
}

void bind_run(nb::module_& module) {
  nb::class_<Run>(module, "Run")
      .def("__init__",
           [](Run* run, const nb::bytes& folder, const nb::dict& options) {
             const Settings given(from_python(options));
             RunSettings settings{retention_from(given), run_options_from(given)};
             given.read("memory_limit", settings.memory_limit);
             new (run) Run(to_string(folder), settings, warning_context());
           })
      .def("join", join_ranks, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("any", &Run::any, Unlocked())
      .def("abandon_save", &Run::abandon_save, Unlocked())
      .def("save",
           [](Run& run, std::int64_t step, const Checkpoint& state, const Metrics& metrics, const nb::dict& files) {
             SideFiles side_files;
             for (const auto& [name, content] : files)
               side_files[to_string(nb::cast<nb::bytes>(name))] = to_string(nb::cast<nb::bytes>(content));
             without_gil([&] { run.save(step, state, metrics, std::move(side_files)); });
           })
      .def("wait", &Run::wait, Unlocked())
      .def("close", &Run::close, Unlocked())
      .def("resume",
           [](Run& run, const nb::callable& load, double wait) {
             const nb::object damaged = nb::module_::import_("tensorkeep._errors").attr("DamagedError");
             const nb::object mismatch = nb::module_::import_("tensorkeep._errors").attr("MismatchError");
             const nb::gil_scoped_release release;
             return run.resume(
                 [&](const Checkpoint& checkpoint) {
                   const nb::gil_scoped_acquire gil;
                   try {
                     load(nb::cast(checkpoint, nb::rv_policy::copy));
                   } catch (const nb::python_error& error) {
                     if (error.matches(damaged)) throw DamagedError(nb::str(error.value()).c_str());
                     if (error.matches(mismatch)) throw MismatchError(nb::str(error.value()).c_str());
                     throw;
                   }
                 },
                 wait);
           })
      .def("open_step", &Run::open_step, Unlocked())
      .def("report_damage",
           [](Run& run, const nb::bytes& message) {
             without_gil([&, said = to_string(message)] { run.report_damage(said); });
           })
      .def("open_best", &Run::open_best, Unlocked())
      .def(
          "latest",
          [](Run& run, double older_than, bool or_newest, double wait, std::optional<double> pin) {
            return run.latest({older_than, or_newest, wait, pin});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), Unlocked())
      .def("best",
           [](Run& run, std::size_t count, const nb::dict& options) {
             return without_gil([&, by = criterion_from(from_python(options))] { return run.best(count, by).entries; });
           })
      .def(
          "history", [](Run& run) { return run.history().entries; }, Unlocked())
      .def("score", nb::overload_cast<std::int64_t, const Metrics&>(&Run::score), Unlocked())
      .def("score", nb::overload_cast<const Entry&, const Metrics&>(&Run::score), Unlocked())
      .def("pin", &Run::pin, nb::arg(), nb::arg().none(), Unlocked())
      .def("unpin", &Run::unpin, Unlocked())
      .def("unpin_recovered", &Run::unpin_recovered, Unlocked())
      .def("repair",
           [](Run& run, bool apply) {
             return to_python(to_value(without_gil([&] { return run.repair(apply); }), apply));
           })
      .def("prune",
           [](Run& run, const nb::dict& options, bool apply) {
             std::vector<Entry> deleted;
             for (const Verdict& verdict :
                  without_gil([&, rules = retention_from(from_python(options))] { return run.prune(rules, apply); })) {
               if (verdict.reason.empty()) deleted.push_back(verdict.entry);
             }
             return deleted;
           })
      .def("watch", [](Run& run, const std::string& start, double lease,
                       const std::string& metric) { return run.watch(backlog_from(start), lease, metric); })
      .def("report",
           [](const Run& run, const nb::bytes& path) {
             without_gil([&, to = to_string(path)] {
               const RunSettings& settings = run.settings();
               const ReportOptions options{
                   .run = settings.reading, .criterion = settings.retention.criterion, .retention = settings.retention};
               Reporter(run.folder(), options, warning_context()).write(to, true);
             });
           })
      .def(
          "record_memory",
          [](const Run& run, std::int64_t epoch, std::uint64_t resident, std::uint64_t peak,
             const std::string& growth) {
            record_memory(*default_file_system(), run.folder(), {epoch, resident, peak, growth});
          },
          Unlocked());

  module.def("sweep_best", [](const std::vector<nb::bytes>& paths, std::size_t count, const nb::dict& options) {
    const Settings settings(from_python(options));
    return without_gil([&, runs = to_strings(paths)] {
      return open_sweep(runs, settings).best(count, criterion_from(settings)).entries;
    });
  });
  module.def("sweep_history", [](const std::vector<nb::bytes>& paths, const nb::dict& options) {
    const Settings settings(from_python(options));
    const std::vector<Listing> listings =
        without_gil([&, runs = to_strings(paths)] { return open_sweep(runs, settings).history(); });
    nb::dict entries;
    for (const Listing& listing : listings) entries[to_str(listing.folder)] = listing.entries;
    return entries;
  });
  module.def("sweep_report", [](const std::vector<nb::bytes>& paths, const nb::bytes& page, const nb::dict& options) {
    const Settings settings(from_python(options));
    without_gil([&, runs = to_strings(paths), to = to_string(page)] {
      Reporter::of_sweep(runs, {run_options_from(settings), criterion_from(settings)}, warning_context())
          .write(to, true);
    });
  });

  nb::class_<Watcher>(module, "Watcher")
      .def("next", &Watcher::next, Unlocked())
      .def("learn", &Watcher::learn)
      .def("release", &Watcher::release, Unlocked());

  nb::class_<Saver>(module, "Saver")
      .def("__init__", [](Saver* saver) { new (saver) Saver(warning_context()); })
      .def("save",
           [](Saver& saver, const Checkpoint& state, const nb::bytes& path, const nb::dict& options) {
             const Saver::Job job = [to = to_string(path), how = save_options_from(from_python(options))](
                                        const Checkpoint& copy, const Observer& observer) {
               save(copy, to, how, {observer});
             };
             without_gil([&] { saver.submit(state, job); });
           })
      .def("wait", &Saver::wait, Unlocked())
      .def("close", &Saver::close, Unlocked());
}

}  // namespace

void bind_runs(nb::module_& module) {
  nb::class_<Entry>(module, "Entry").def("fields", [](const Entry& entry) { return to_python(to_value(entry)); });
  bind_run(module);
  module.attr("DEFAULT_WAIT") = LatestOptions::kDefaultWait;
  module.def("read_side_files", [](const nb::bytes& path, const nb::bytes& name) {
    const SideFiles files =
        without_gil([from = to_string(path), as = to_string(name)] { return read_side_files(from, as); });
    nb::dict contents;
    for (const auto& [in_step, content] : files)
      contents[nb::bytes(in_step.data(), in_step.size())] = nb::bytes(content.data(), content.size());
    return contents;
  });
  module.def("check_side_file_name", [](const nb::bytes& name) { check_side_file_name(to_string(name)); });
  module.def("memory_use", [] {
    const platform::MemoryUse use = platform::memory_use();
    return nb::make_tuple(use.resident, use.peak);
  });
  module.def("steady_growth", [](const std::vector<std::uint64_t>& resident) {
    const std::optional<SteadyGrowth> growth = steady_growth(resident);
    return growth ? std::optional(std::pair(growth->bytes_an_epoch, growth->sample)) : std::nullopt;
  });
  module.def("parse_duration", parse_duration);
}

}  // namespace tensorkeep::python
