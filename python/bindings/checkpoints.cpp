#include "bindings.h"
#include "core/pages.h"
#include "core/views.h"
#include "tensorkeep/core/parallel.h"

namespace tensorkeep::python {
namespace {

using ObjectNode = std::pair<std::vector<std::pair<std::string, std::size_t>>, std::vector<std::string>>;
using Block = std::shared_ptr<std::byte>;

nb::object array_over(const Block& block, std::size_t size) {
  const nb::capsule owner(new Block(block), [](void* held) noexcept { delete static_cast<Block*>(held); });
  return nb::cast(nb::ndarray<nb::numpy, std::uint8_t>(block.get(), {size}, owner));
}

nb::list describe_tensors(const Checkpoint& checkpoint) {
  nb::list described;
  const auto ties = checkpoint.ties();
  // A restore compares the shapes, and gets its sources from `match`.
  const auto refuse = [doubted = Checkpoint{.path = checkpoint.path, .doubt = checkpoint.doubt}] {
    doubted.require_no_doubt();
    return SourcePtr();
  };
  for (std::size_t i = 0; i < ties.size(); ++i) {
    const Tensor& tensor = checkpoint.tensors[i];
    const SourcePtr source =
        checkpoint.doubt.empty() ? tensor.source : deferred_source(tensor.source->size(), refuse, Access::kAny);
    described.append(nb::make_tuple(to_str(tensor.name), name_of(tensor.dtype), nb::tuple(nb::cast(tensor.shape)),
                                    name_of(tensor.role), Data{source}, ties[i]));
  }
  return described;
}

nb::list strings_of(const Checkpoint& checkpoint, std::size_t index) {
  nb::list strings;
  for (const std::string& string : without_gil(checkpoint.tensors.at(index).strings))
    strings.append(nb::bytes(string.data(), string.size()));
  return strings;
}

using Wanted = std::vector<std::pair<Data, WritableArray>>;

std::vector<ReadRequest> requests_for(const Wanted& wanted) {
  std::vector<ReadRequest> requests;
  for (const auto& [data, array] : wanted) {
    if (array.nbytes() != data.source->size()) throw nb::value_error("the buffer's size is not the tensor's");
    requests.push_back({data.source, memory_of(array)});
  }
  return requests;
}

nb::tuple match(const Checkpoint& checkpoint, const nb::list& wanted, const std::vector<ObjectNode>& objects,
                const nb::dict& options) {
  const Settings settings(from_python(options));
  DestinationGroup group{.ignored = settings.all("ignored")};
  settings.read("place", group.place);
  settings.read("is_the_model", group.is_the_model);
  for (const nb::handle one : wanted) {
    // The address only tells which are tied.
    auto* address =
        reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(one[3]));  // NOLINT(performance-no-int-to-ptr)
    group.destinations.push_back({nb::cast<std::string>(one[0]),
                                  parse_dtype(nb::cast<std::string>(one[1])),
                                  nb::cast<Shape>(one[2]),
                                  {address, address ? 1U : 0U}});
  }
  for (const auto& [children, keys] : objects) {
    tf::ObjectGraph::Node& node = group.objects.emplace_back(tf::ObjectGraph::Node{.keys = keys});
    for (const auto& [name, child] : children) node.children.push_back({name, child});
  }
  const RestoreOptions rules{.rename = edits_from(settings).selection.rename};
  const Matches matches = match_destinations(checkpoint, group, rules, warning_context());
  nb::list sources;
  for (const SourcePtr& source : matches.sources) sources.append(source ? nb::cast(Data{source}) : nb::none());
  return nb::make_tuple(sources, matches.problems);
}

/// Flat bytes as a DLPack tensor, which, unlike NumPy's own, may be bfloat16.
nb::object exported(const nb::object& memory, const std::string& dtype_name, const std::vector<std::size_t>& shape) {
  using Code = nb::dlpack::dtype_code;
  const DType dtype = parse_dtype(dtype_name);
  const std::map<DTypeKind, Code> codes{{DTypeKind::kBool, Code::Bool},
                                        {DTypeKind::kSigned, Code::Int},
                                        {DTypeKind::kUnsigned, Code::UInt},
                                        {DTypeKind::kFloat, dtype == DType::kBFloat16 ? Code::Bfloat : Code::Float},
                                        {DTypeKind::kComplex, Code::Complex}};
  if (!codes.contains(kind_of(dtype))) throw nb::buffer_error("this dtype does not go through DLPack; use numpy()");
  const nb::dlpack::dtype type{static_cast<std::uint8_t>(codes.at(kind_of(dtype))),
                               static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
  return nb::ndarray<nb::array_api>(nb::cast<WritableArray>(memory).data(), shape.size(), shape.data(), memory, nullptr,
                                    type)
      .cast();
}

/// NumPy arrays of bytes.
nb::list allocate(const std::vector<std::size_t>& sizes) {
  const std::vector<Block> blocks = allocate_side_by_side(sizes);
  nb::list arrays;
  for (std::size_t i = 0; i < sizes.size(); ++i) arrays.append(array_over(blocks[i], sizes[i]));
  return arrays;
}

/// None if it cannot be mapped.
nb::object mapped(const Data& data, std::size_t alignment) {
  const Block block = map_privately(*data.source, alignment);
  return block ? array_over(block, data.source->size()) : nb::none();
}

void prove(const std::vector<Data>& all) {
  std::vector<SourcePtr> sources;
  sources.reserve(all.size());
  for (const Data& data : all) sources.push_back(data.source);
  without_gil([&] { prove_readable(sources, warning_context()); });
}

}  // namespace

void bind_checkpoints(nb::module_& module) {
  nb::class_<Data>(module, "Data")
      .def_prop_ro("size", [](const Data& data) { return data.source->size(); })
      .def("box",
           [](const Data& data, std::size_t element_size, const Shape& whole_shape, const Shape& start,
              const Shape& shape) { return Data{box_within(data.source, element_size, whole_shape, start, shape)}; })
      .def("stepped_box", [](const Data& data, std::size_t element_size, const Shape& whole_shape, const Shape& start,
                             const Shape& shape, const Shape& steps) {
        return Data{stepped_box_within(data.source, element_size, whole_shape, start, shape, steps)};
      });

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_ro("format", &Checkpoint::format)
      .def_prop_ro("path", [](const Checkpoint& checkpoint) { return to_str(checkpoint.path); })
      .def_ro("step", &Checkpoint::step)
      .def_ro("state_was_removed", &Checkpoint::state_was_removed)
      .def_rw("metadata", &Checkpoint::metadata)
      .def("tensors", describe_tensors)
      .def("strings", strings_of)
      .def(
          "tree",
          [](const Checkpoint& checkpoint, const nb::callable& leaf, const nb::handle& build) {
            return to_python(checkpoint.structure(), leaf, build);
          },
          nb::arg(), nb::arg().none() = nb::none())
      .def("match", match)
      .def(
          "overwrite",
          [](const Checkpoint& checkpoint, const Wanted& wanted) {
            overwrite(checkpoint, requests_for(wanted), warning_context());
          },
          Unlocked())
      .def("report_problems", [](const Checkpoint& checkpoint, const std::vector<std::string>& problems, bool partial) {
        report_problems(checkpoint, problems, {.partial = partial}, warning_context());
      });

  module.def("open", [](const nb::bytes& path, const nb::dict& options) {
    return without_gil([path = to_string(path), edits = edits_from(from_python(options))] {
      return open_edited(path, edits, warning_context());
    });
  });
  module.def(
      "read", [](const Wanted& wanted) { read_in_parallel(requests_for(wanted), warning_context()); }, Unlocked());
  module.def("allocate", allocate);
  module.def("mapped", mapped);
  module.def("prove", prove);
  module.def("exported", exported);
}

}  // namespace tensorkeep::python
