#include "conventions/foreign_outputs.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

struct ForeignFormat {
  std::string_view extension;
  std::string_view what;
};

// ".tar" and ".pkl" are not here: many trainers give those to what torch.save writes.
constexpr ForeignFormat kForeignFormats[] = {
    {".pb", "a TensorFlow graph"},
    {".pbtxt", "a TensorFlow graph"},
    {".tflite", "a LiteRT model"},
    {".lite", "a LiteRT model"},
    {".litertlm", "a LiteRT model"},
    {".mlmodel", "a Core ML model"},
    {".mlmodelc", "a Core ML model"},
    {".mlpackage", "a Core ML model"},
    {".engine", "a TensorRT engine"},
    {".plan", "a TensorRT engine"},
    {".trt", "a TensorRT engine"},
    {".ort", "an ONNX Runtime model"},
    {".pte", "an ExecuTorch program"},
    {".pt2", "a torch.export archive"},
    {".mar", "a TorchServe archive"},
    {".xml", "an OpenVINO model"},
    {".pdparams", "a PaddlePaddle checkpoint"},
    {".pdmodel", "a PaddlePaddle model"},
    {".caffemodel", "a Caffe model"},
    {".mnn", "an MNN model"},
    {".rknn", "an RKNN model"},
    {".ggml", "a GGML model"},
    {".llamafile", "a llamafile"},
    {".joblib", "a joblib pickle"},
    {".zip", "an archive"},
    {".7z", "an archive"},
    {".tgz", "an archive"},
    {".gz", "a compressed file"},
    {".bz2", "a compressed file"},
    {".xz", "a compressed file"},
    {".zst", "a compressed file"},
};

}  // namespace

std::optional<std::string_view> foreign_format_of(std::string_view extension) {
  const std::string wanted = lower(extension);
  for (const ForeignFormat& row : kForeignFormats) {
    if (row.extension == wanted) return row.what;
  }
  return std::nullopt;
}

}  // namespace tensorkeep
