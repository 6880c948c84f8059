#include "h5_worker/handle.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::h5 {
namespace {

std::size_t string_width(const Hdf5Array& array) {
  std::size_t width = 1;
  for (const std::string& string : array.strings) width = std::max(width, string.size());
  return width;
}

/// The type that h5py would give the array.
hid_t type_for(const Hdf5Array& array) {
  hid_t type = 0;
  switch (array.dtype) {
    case DType::kFloat64: return H5Tcopy(H5T_IEEE_F64LE);
    case DType::kFloat32: return H5Tcopy(H5T_IEEE_F32LE);
    case DType::kBFloat16: return H5Tcreate(H5T_OPAQUE, 2);
    case DType::kFloat16:
      type = H5Tcopy(H5T_IEEE_F32LE);
      check(H5Tset_fields(type, 15, 10, 5, 0, 10));
      check(H5Tset_size(type, 2));
      check(H5Tset_ebias(type, 15));
      return type;
    case DType::kBool:
      type = H5Tenum_create(H5T_STD_I8LE);
      for (const std::int8_t flag : {0, 1}) check(H5Tenum_insert(type, flag ? "TRUE" : "FALSE", &flag));
      return type;
    case DType::kString:
      type = H5Tcopy(H5T_C_S1);
      check(H5Tset_size(type, array.fixed_width ? string_width(array) : H5T_VARIABLE));
      check(array.fixed_width ? H5Tset_strpad(type, H5T_STR_NULLPAD) : H5Tset_cset(type, H5T_CSET_UTF8));
      return type;
    default:
      if (!is_integer(array.dtype)) fail("{}: HDF5 has no type for {}", quote(array.name), name_of(array.dtype));
      type = H5Tcopy(kind_of(array.dtype) == DTypeKind::kSigned ? H5T_STD_I8LE : H5T_STD_U8LE);
      check(H5Tset_size(type, size_of(array.dtype)));
      check(H5Tset_precision(type, std::size_t{8} * size_of(array.dtype)));
      return type;
  }
}

hid_t space_for(const Hdf5Array& array) {
  const std::vector<hsize_t> dimensions(array.shape.begin(), array.shape.end());
  return dimensions.empty() ? H5Screate(H5S_SCALAR)
                            : H5Screate_simple(static_cast<int>(dimensions.size()), dimensions.data(), nullptr);
}

/// The array's content as the library takes it. May point into `array`.
std::string content_of(const Hdf5Array& array) {
  std::string bytes = array.numbers;
  const std::size_t width = string_width(array);
  for (const std::string& string : array.strings) {
    if (array.fixed_width) {
      bytes.append(string).append(width - string.size(), '\0');
    } else {
      append(bytes, string.c_str());
    }
  }
  return bytes;
}

void write_attributes(hid_t object, const Hdf5Node& node) {
  for (const Hdf5Array& array : node.attributes) {
    const Handle type(type_for(array));
    const Handle attribute(
        H5Acreate2(object, array.name.c_str(), type, Handle(space_for(array)), H5P_DEFAULT, H5P_DEFAULT));
    if (const std::string content = content_of(array); !content.empty())
      check(H5Awrite(attribute, type, content.data()));
  }
}

}  // namespace

std::string create_skeleton(const std::string& path, const std::vector<Hdf5Node>& nodes) {
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  // The default driver would try to resolve the path, which names a file that has no name.
  check(H5Pset_fapl_stdio(access));
  const hid_t file = check(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access));
  const Handle with_parents(H5Pcreate(H5P_LINK_CREATE));
  check(H5Pset_create_intermediate_group(with_parents, 1));
  const Handle unfilled(H5Pcreate(H5P_DATASET_CREATE));
  check(H5Pset_alloc_time(unfilled, H5D_ALLOC_TIME_EARLY));
  check(H5Pset_fill_time(unfilled, H5D_FILL_TIME_NEVER));
  check(H5Pset_obj_track_times(unfilled, false));

  std::string offsets;
  for (const Hdf5Node& node : nodes) {
    if (!node.dataset) {
      write_attributes(
          Handle(node.path.empty() ? H5Gopen2(file, "/", H5P_DEFAULT)
                                   : H5Gcreate2(file, node.path.c_str(), with_parents, H5P_DEFAULT, H5P_DEFAULT)),
          node);
      continue;
    }
    const Hdf5Array& array = *node.dataset;
    const Handle type(type_for(array));
    const Handle dataset(H5Dcreate2(file, node.path.c_str(), type, Handle(space_for(array)), with_parents,
                                    array.dtype == DType::kString ? H5P_DEFAULT : hid_t{unfilled}, H5P_DEFAULT));
    if (!array.strings.empty()) check(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, content_of(array).data()));
    write_attributes(dataset, node);
    append<std::uint64_t>(offsets, H5Dget_offset(dataset));
  }
  check(H5Fclose(file));
  return offsets;
}

}  // namespace tensorkeep::h5
