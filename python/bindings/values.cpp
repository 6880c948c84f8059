#include "bindings.h"
#include "frontend/cli/command.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::python {
namespace {

using Kind = Value::Kind;

/// A pickle spells a lone surrogate, as in the name of a file that is not UTF-8, in three bytes. Other formats' text
/// may be any bytes.
nb::object saved_str(std::string_view bytes) {
  PyObject* pickled = PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "surrogatepass");
  if (pickled) return nb::steal(pickled);
  PyErr_Clear();
  return to_str(bytes);
}

class Converter {
 public:
  Converter(const nb::handle& leaf, const nb::handle& build) : leaf_(leaf), build_(build) {}

  nb::object convert(const Value& given) {
    // It is a tuple only where there is no PyTorch to build it.
    if (!build_.is_none() && given.instance() && given.class_name() == "torch.Size") return convert_object(given);
    const Value& value = given.plain();
    switch (value.kind()) {
      case Kind::kNull: return nb::none();
      case Kind::kBool: return nb::bool_(value.truthy());
      case Kind::kInt: return nb::int_(value.integer());
      case Kind::kFloat: return nb::float_(value.number());
      case Kind::kString: return leaf_.is_none() ? to_str(value.str()) : saved_str(value.str());
      case Kind::kBytes: return bytes_of(value);
      case Kind::kBigInt:
        return nb::int_(0).type().attr("from_bytes")(bytes_of(value), "little", nb::arg("signed") = true);
      case Kind::kClass: return built_from(opaque("OpaqueClass")(*to_str(value.str()).attr("split")("\n", 1)));
      case Kind::kBackReference: return open_.contains(value.integer()) ? open_[value.integer()] : nb::none();
      case Kind::kTensor:
        return leaf_.is_none() ? to_str(text("<tensor {}>", value.str()))
                               : leaf_(to_str(value.str()), value["numpy"].truthy());
      case Kind::kTuple: return nb::tuple(items_into(value, nb::list()));
      case Kind::kList: return items_into(value, nb::borrow<nb::list>(opened(value, nb::list())));
      case Kind::kMap: return entries_into(value, opened(value, nb::dict()));
      case Kind::kObject: break;
    }
    return convert_object(value);
  }

 private:
  static nb::object bytes_of(const Value& value) { return nb::bytes(value.str().data(), value.str().size()); }
  static nb::object opaque(const char* name) { return nb::module_::import_("tensorkeep._opaque").attr(name); }

  nb::object built_from(const nb::object& described) const { return build_.is_none() ? described : build_(described); }

  /// Remembers a container, for the back references inside it.
  nb::object opened(const Value& value, nb::object container) {
    if (value.node().identity != 0) open_[value.node().identity] = container;
    return container;
  }

  nb::list items_into(const Value& value, nb::list list) {
    for (const Value& item : value.items()) list.append(convert(item));
    return list;
  }

  nb::object entries_into(const Value& value, nb::object dict) {
    for (const auto& [key, child] : value.entries()) dict[convert(key)] = convert(child);
    return dict;
  }

  nb::object convert_object(const Value& value) {
    const Value::Instance& built = *value.instance();
    const nb::object object =
        opened(value, opaque("Opaque")(convert(built.type), convert(built.arguments), built.allocated));
    items_into(value, nb::borrow<nb::list>(object.attr("items")));
    entries_into(value, object.attr("entries"));
    object.attr("state") = convert(built.state);
    return built_from(opaque("simplified")(object));
  }

  nb::handle leaf_;
  nb::handle build_;
  std::map<std::int64_t, nb::object> open_;
};

Value plain_from(const nb::handle& given) {
  if (given.is_none()) return {};
  if (nb::isinstance<nb::bool_>(given)) return nb::cast<bool>(given);
  if (nb::isinstance<nb::int_>(given)) return nb::cast<std::int64_t>(given);
  if (nb::isinstance<nb::float_>(given)) return nb::cast<double>(given);
  if (nb::isinstance<nb::str>(given) || nb::isinstance<nb::bytes>(given) || nb::hasattr(given, "__fspath__"))
    return to_string(nb::cast<nb::bytes>(nb::module_::import_("os").attr("fsencode")(given)));
  // NumPy's and PyTorch's numbers and arrays.
  if (nb::hasattr(given, "tolist")) return plain_from(given.attr("tolist")());
  const bool is_map = nb::hasattr(given, "items");
  Value container = is_map ? Value::map() : Value::list();
  for (const nb::handle item : given) {
    if (is_map) {
      container.add(plain_from(item), plain_from(given[item]));
    } else {
      container.push_back(plain_from(item));
    }
  }
  return container;
}

/// Only a path's "~" is the home folder: to Haiku, "~/w" is the name of a tensor.
Value setting_from(const Value& name, const nb::handle& given) {
  Value value = plain_from(given);
  if (!value.str_or("").starts_with('~') || !cli::is_path_setting(name.str_or(""))) return value;
  return plain_from(nb::module_::import_("tensorkeep._paths").attr("expanded")(given));
}

}  // namespace

nb::object to_str(std::string_view utf8) {
  return nb::steal(PyUnicode_DecodeUTF8(utf8.data(), static_cast<Py_ssize_t>(utf8.size()), "surrogateescape"));
}

nb::object to_python(const Value& value, const nb::handle& leaf, const nb::handle& build) {
  return Converter(leaf, build).convert(value);
}

Value from_python(const nb::handle& given) {
  if (!nb::isinstance<nb::dict>(given)) return plain_from(given);
  Value settings = Value::map();
  for (const nb::handle key : given) {
    const Value name = plain_from(key);
    settings.add(name, setting_from(name, given[key]));
  }
  return settings;
}

}  // namespace tensorkeep::python
