#include <sys/mman.h>
#include <unistd.h>

#include "core/limits.h"
#include "h5_worker/handle.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::h5 {
namespace {

std::optional<DType> dtype_of(hid_t type) {
  const std::size_t bits = 8 * H5Tget_size(type);
  switch (H5Tget_class(type)) {
    case H5T_STRING: return DType::kString;
    case H5T_INTEGER: return find_dtype(text("{}int{}", H5Tget_sign(type) == H5T_SGN_NONE ? "u" : "", bits));
    case H5T_FLOAT:
      return bits == 16 && H5Tget_ebias(type) == 127 ? DType::kBFloat16 : find_dtype(text("float{}", bits));
    case H5T_ENUM: return bits == 8 ? std::optional(DType::kBool) : std::nullopt;
    // Keras stores bfloat16 so, and says so in an attribute, which is checked later.
    case H5T_OPAQUE: return bits == 16 ? std::optional(DType::kBFloat16) : std::nullopt;
    default: return std::nullopt;
  }
}

Shape shape_of(hid_t space) {
  if (H5Sget_simple_extent_type(space) == H5S_NULL) return {0};
  std::vector<hsize_t> dimensions(check(H5Sget_simple_extent_ndims(space)));
  check(H5Sget_simple_extent_dims(space, dimensions.data(), nullptr));
  return {dimensions.begin(), dimensions.end()};
}

using Read = std::function<herr_t(hid_t type, void* out)>;

class Lister {
 public:
  explicit Lister(std::uint64_t file_size) : file_size_(file_size) {}

  std::vector<Hdf5Node> nodes;

  void add(hid_t object, const std::string& path, int depth) {
    if (depth > limits::kNesting) fail("groups nest deeper than the limit of {}", limits::kNesting);
    if (nodes.size() > 4 * limits::kTensors || nodes.size() > file_size_ / 8)
      damaged("the HDF5 groups link to each other without end");
    nodes.push_back({.path = path});
    with_context(quote("/" + path), [&] {
      for (const std::string& name : attribute_names(object)) add_attribute(object, name);
      if (H5Iget_type(object) == H5I_DATASET) describe_dataset(object, nodes.back());
    });
    if (H5Iget_type(object) != H5I_GROUP) return;
    for (const auto& [name, type] : links(object)) {
      const std::string child = path.empty() ? name : text("{}/{}", path, name);
      if (type != H5L_TYPE_HARD) fail("{} is a link to somewhere else, which is not followed", quote(child));
      add(Handle(H5Oopen(object, name.c_str(), H5P_DEFAULT)), child, depth + 1);
    }
  }

 private:
  using Links = std::vector<std::pair<std::string, H5L_type_t>>;

  static Links links(hid_t group) {
    Links found;
    const auto collect = [](hid_t, const char* name, const H5L_info_t* link, void* out) {
      static_cast<Links*>(out)->emplace_back(name, link->type);
      return herr_t{0};
    };
    check(H5Literate(group, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &found));
    return found;
  }

  static std::vector<std::string> attribute_names(hid_t object) {
    std::vector<std::string> names;
    const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* out) {
      static_cast<std::vector<std::string>*>(out)->emplace_back(name);
      return herr_t{0};
    };
    check(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &names));
    return names;
  }

  void add_attribute(hid_t object, const std::string& name) {
    const Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT));
    const Handle type(H5Aget_type(attribute));
    const auto dtype = dtype_of(type);
    // No Keras writes other types, so none reads them.
    if (!dtype) return;
    Hdf5Array array{.name = name, .dtype = *dtype, .shape = shape_of(Handle(H5Aget_space(attribute)))};
    const Read read = [&](hid_t as, void* out) { return H5Aread(attribute, as, out); };
    if (*dtype == DType::kString) {
      read_strings(type, read, array);
    } else {
      array.numbers = read_fixed(Handle(H5Tget_native_type(type, H5T_DIR_ASCEND)), read, array);
    }
    nodes.back().attributes.push_back(std::move(array));
  }

  std::string read_fixed(hid_t type, const Read& read, const Hdf5Array& array) const {
    const std::uint64_t count = element_count(array.shape);
    if (count > file_size_ || H5Tget_size(type) * count > 8 * file_size_)
      damaged("{} is larger than the file", quote(array.name));
    std::string bytes(count * H5Tget_size(type), '\0');
    if (count > 0) check(read(type, bytes.data()));
    return bytes;
  }

  void read_strings(hid_t type, const Read& read, Hdf5Array& array) const {
    array.fixed_width = !check(H5Tis_variable_str(type));
    const std::string bytes = read_fixed(type, read, array);
    for (std::size_t at = 0, width = H5Tget_size(type); at < bytes.size(); at += width) {
      if (array.fixed_width) {
        array.strings.emplace_back(&bytes[at], strnlen(&bytes[at], width));
      } else {
        const char* string = nullptr;
        std::memcpy(static_cast<void*>(&string), &bytes[at], sizeof string);
        array.strings.emplace_back(string ? string : "");
      }
    }
  }

  void describe_dataset(hid_t dataset, Hdf5Node& node) const {
    const Handle type(H5Dget_type(dataset));
    const Handle properties(H5Dget_create_plist(dataset));
    const H5D_layout_t layout = H5Pget_layout(properties);
    if (layout == H5D_VIRTUAL || H5Pget_external_count(properties) > 0)
      fail("its data lies in another file, which is not followed");
    const auto dtype = dtype_of(type);
    if (!dtype || (H5Tget_class(type) == H5T_OPAQUE && node.text_of("dtype") != "bfloat16")) {
      fail("its HDF5 type (class {}, {} bytes) is not one that tensors have", static_cast<int>(H5Tget_class(type)),
           H5Tget_size(type));
    }
    Hdf5Array array{.name = node.path, .dtype = *dtype, .shape = shape_of(Handle(H5Dget_space(dataset)))};
    if (*dtype == DType::kString) {
      read_strings(
          type, [&](hid_t as, void* out) { return H5Dread(dataset, as, H5S_ALL, H5S_ALL, H5P_DEFAULT, out); }, array);
    } else if (const haddr_t offset = H5Dget_offset(dataset); layout == H5D_CONTIGUOUS && offset != HADDR_UNDEF) {
      if (offset > file_size_) damaged("its data lies outside the file");
      node.offset = offset;
    }
    node.big_endian = H5Tget_order(type) == H5T_ORDER_BE;
    node.dataset = std::move(array);
  }

  std::uint64_t file_size_;
};

}  // namespace

hid_t open_input(std::uint64_t offset, std::uint64_t size) {
  const std::uint64_t lead = offset % static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  void* mapping = mmap(nullptr, lead + size, PROT_READ, MAP_SHARED, STDIN_FILENO, static_cast<off_t>(offset - lead));
  if (mapping == MAP_FAILED) fail("the HDF5 worker cannot map the file: {}", std::strerror(errno));
  madvise(mapping, lead + size, MADV_RANDOM);
  void* image = static_cast<char*>(mapping) + lead;
  // These callbacks hand the library the mapping itself wherever it would make a copy.
  H5FD_file_image_callbacks_t in_place{
      .image_malloc = [](std::size_t, H5FD_file_image_op_t, void* mapped) { return mapped; },
      .image_memcpy = [](void* to, const void*, std::size_t, H5FD_file_image_op_t, void*) { return to; },
      .image_realloc = [](void*, std::size_t, H5FD_file_image_op_t, void*) -> void* { return nullptr; },
      .image_free = [](void*, H5FD_file_image_op_t, void*) { return herr_t{0}; },
      .udata_copy = [](void* mapped) { return mapped; },
      .udata_free = [](void*) { return herr_t{0}; },
      .udata = image};
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check(H5Pset_fapl_core(access, 1 << 16, false));
  check(H5Pset_file_image_callbacks(access, &in_place));
  check(H5Pset_file_image(access, image, size));
  return check(H5Fopen("/dev/null/no such file", H5F_ACC_RDONLY, access));
}

std::vector<Hdf5Node> list_nodes(hid_t file, std::uint64_t file_size) {
  Lister lister(file_size);
  lister.add(Handle(H5Oopen(file, "/", H5P_DEFAULT)), "", 0);
  return std::move(lister.nodes);
}

std::string read_dataset(hid_t file, const std::string& path) {
  const Handle dataset(H5Dopen2(file, path.c_str(), H5P_DEFAULT));
  const Handle type(H5Dget_type(dataset));
  std::string bytes(element_count(shape_of(Handle(H5Dget_space(dataset)))) * H5Tget_size(type), '\0');
  check(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, bytes.data()));
  return bytes;
}

}  // namespace tensorkeep::h5
