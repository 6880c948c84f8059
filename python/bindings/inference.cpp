#include <nanobind/stl/shared_ptr.h>

#include "bindings.h"

namespace tensorkeep::python {
namespace {

using Texts = std::vector<std::string>;

template <class Options>
Options parsed(const nb::dict& options) {
  const nb::gil_scoped_acquire gil;
  return options_from<Options>(from_python(options));
}

template <class Work>
nb::object value_of(const Work& work) {
  return to_python(without_gil(work));
}

nb::object values_of(const std::vector<Hypotheses>& results) {
  const Value list = Value::list();
  for (const Hypotheses& one : results) list.push_back(to_value(one));
  return to_python(list);
}

/// From a function that takes lists of tokens, and gives a row of scores for each.
Step step_from(const nb::handle& function) {
  if (function.is_none()) return {};
  return [function](const std::vector<Prefix>& prefixes, Matrix& scores) {
    std::vector<std::vector<int>> rows;
    rows.reserve(prefixes.size());
    for (const Prefix& prefix : prefixes) rows.push_back(prefix.tokens);
    const nb::gil_scoped_acquire gil;
    scores = log_probabilities(matrix_from(function(rows)));
  };
}

/// Each input is a path, or a tensorkeep._runtime.Recording.
std::vector<Clip> clips_from(const Transcriber& transcriber, const nb::list& inputs,
                             const std::optional<Texts>& references) {
  std::vector<Clip> clips;
  for (const nb::handle input : inputs) {
    if (nb::isinstance<nb::bytes>(input)) {
      const std::string path = to_string(nb::cast<nb::bytes>(input));
      std::ranges::move(without_gil([&] { return transcriber.clips_of(path); }), std::back_inserter(clips));
      continue;
    }
    Clip clip{.path = text("array {}", clips.size()), .own_rate = nb::cast<int>(input.attr("rate"))};
    clip.open = [recording = shared_object(nb::borrow(input))](int rate) {
      const nb::gil_scoped_acquire gil;
      return audio_stream_from(recording->attr("blocks")(rate));
    };
    clips.push_back(std::move(clip));
  }
  if (!references) return clips;
  if (references->size() != clips.size())
    fail("there are {} for {}", count_of(references->size(), "reference"), count_of(clips.size(), "recording"));
  for (std::size_t i = 0; i < clips.size(); ++i) clips[i].reference = (*references)[i];
  return clips;
}

void bind_search(nb::module_& module) {
  nb::class_<Vocabulary>(module, "Vocabulary")
      .def(nb::init<Texts>())
      .def_static(
          "read",
          [](const nb::bytes& path) {
            return without_gil([from = to_string(path)] { return Vocabulary::read(*default_file_system(), from); });
          })
      .def("names", &Vocabulary::names)
      .def("blank", &Vocabulary::blank)
      .def("encode",
           [](const Vocabulary& vocabulary, std::string_view sentence) { return vocabulary.encode(sentence, false); })
      .def("decode", [](const Vocabulary& vocabulary, const std::vector<int>& ids) { return vocabulary.decode(ids); });

  nb::class_<LanguageModel>(module, "LanguageModel").def("score_sentence", &LanguageModel::score_sentence, Unlocked());
  module.def("open_language_model", [](const nb::bytes& path) {
    return without_gil(
        [from = to_string(path)] { return open_language_model(from, python_runtime(), *default_file_system()); });
  });

  nb::class_<Decoder>(module, "Decoder")
      .def(
          "__init__",
          [](Decoder* decoder, const nb::dict& options) {
            new (decoder) Decoder(parsed<DecodeOptions>(options), python_runtime(), warning_context());
          },
          Unlocked())
      .def("ctc",
           [](Decoder& decoder, const nb::list& arrays) {
             std::vector<Matrix> scores;
             for (const nb::handle array : arrays) scores.push_back(matrix_from(array));
             return values_of(without_gil([&] { return decoder.ctc_all(std::move(scores)); }));
           })
      .def(
          "attention",
          [](Decoder& decoder, const nb::handle& function, std::size_t limit, const nb::handle& ctc,
             const nb::handle& lm) {
            const auto ctc_scores = ctc.is_none() ? std::nullopt : std::optional(matrix_from(ctc));
            return value_of([&, step = step_from(function), neural_lm = step_from(lm)] {
              Matrix first;
              step({Prefix()}, first);
              decoder.fit(first.columns, true);
              return to_value(decoder.attention(step, limit, ctc_scores, neural_lm));
            });
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
}

void bind_speech(nb::module_& module) {
  nb::class_<Transcriber>(module, "Transcriber")
      .def("__init__",
           [](Transcriber* transcriber, const std::string& model, const nb::dict& parts, const nb::dict& options) {
             const Value given = from_python(options);
             ModelParts loaded = parts_from(parts);
             const nb::gil_scoped_release release;
             const Context context = warning_context();
             auto how = options_from<TranscribeOptions>(with_athena_config(given, context));
             how.network.given = std::move(loaded);
             new (transcriber) Transcriber(model, std::move(how), python_runtime(), context);
           })
      .def(
          "transcribe",
          [](Transcriber& transcriber, const nb::list& inputs, const std::optional<Texts>& references) {
            if (inputs.empty() && !references) return value_of([&] { return transcriber.transcribe({}); });
            const std::vector<Clip> clips = clips_from(transcriber, inputs, references);
            return value_of([&] { return transcriber.transcribe_clips(clips); });
          },
          nb::arg(), nb::arg().none());
  module.def("merge_scores", [](const nb::list& parts) { return to_python(merge_scores(from_python(parts).items())); });
  module.def("error_rates", [](const std::vector<std::pair<std::string, std::string>>& pairs) {
    const Value utterances = Value::list();
    for (const auto& [reference, heard] : pairs) {
      utterances.push_back(Value::map({{"text", heard}}));
      count_errors(utterances.items().back(), reference);
    }
    return to_python(with_totals(utterances, {}, 0));
  });

  nb::class_<Synthesizer>(module, "Synthesizer")
      .def("__init__",
           [](Synthesizer* synthesizer, const std::string& model, const nb::dict& parts, const nb::dict& options) {
             const Value given = from_python(options);
             ModelParts loaded = parts_from(parts);
             const nb::gil_scoped_release release;
             const Context context = warning_context();
             const Value all = with_athena_voice_config(given, context);
             // Python's methods are given their sentences and their folder.
             for (const char* name : {"manifest", "output"}) {
               if (given[name].is_null()) all.erase(name);
             }
             auto how = options_from<SynthesizeOptions>(all);
             how.network.given = std::move(loaded);
             new (synthesizer) Synthesizer(model, std::move(how), python_runtime(), context);
           })
      .def("speak",
           [](Synthesizer& synthesizer, const std::string& sentence) {
             Speech speech = without_gil([&] { return synthesizer.speak(sentence); });
             return nb::make_tuple(array_of(std::move(speech.samples)), speech.rate, speech.cut_off);
           })
      .def("write", [](Synthesizer& synthesizer, const Texts& sentences, const std::string& folder, bool force) {
        return value_of([&] { return synthesizer.write(sentences, folder, force); });
      });
  module.def("griffin_lim", [](const nb::handle& spectrogram, const nb::dict& options) {
    return array_of(without_gil([&, frames = matrix_from(spectrogram)] {
      return parsed<Vocoder>(options).samples(frames, "global", *default_file_system());
    }));
  });
}

void bind_text(nb::module_& module) {
  nb::class_<Generator>(module, "Generator")
      .def("__init__",
           [](Generator* generator, const std::string& model, const nb::dict& parts, const nb::dict& options) {
             auto how = parsed<TextModelOptions>(options);
             how.network.given = parts_from(parts);
             const nb::gil_scoped_release release;
             new (generator) Generator(model, std::move(how), python_runtime(), warning_context());
           })
      .def(
          "generate",
          [](Generator& generator, const Texts& inputs, const nb::dict& options) {
            return values_of(without_gil([&] { return generator.generate(inputs, parsed<GenerateOptions>(options)); }));
          })
      .def("score", [](Generator& generator, const Texts& texts,
                       const Texts& sources) { return value_of([&] { return generator.score(texts, sources); }); })
      .def("classify",
           [](Generator& generator, const Texts& texts) { return value_of([&] { return generator.classify(texts); }); })
      .def("save_attention", &Generator::save_attention, Unlocked());
}

}  // namespace

void bind_inference(nb::module_& module) {
  bind_search(module);
  bind_speech(module);
  bind_text(module);
}

}  // namespace tensorkeep::python
