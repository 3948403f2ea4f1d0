// Python's way to build a model: memory, packed matrices and layers.
#include <algorithm>

#include "bindings.h"
#include "dispatch.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace gpt2 {
namespace {

using namespace py::literals;

constexpr int kLongestSide = 1 << 24;

Array<uint8_t> allocate(size_t bytes) {
  require(bytes < size_t{1} << 60, "too many bytes");
  auto* memory = new Memory(bytes);
  py::capsule owner(memory, [](void* p) { delete static_cast<Memory*>(p); });
  return Array<uint8_t>(bytes, memory->as<uint8_t>(), owner);
}

// glibc would keep the temporaries of packing, some 25 MB, in the arenas of threads that have ended.
void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

size_t matrix_bytes(const std::string& isa, Format format, int depth, int columns) {
  require(depth > 0 && depth <= kLongestSide && columns > 0 && columns <= kLongestSide, "bad matrix shape");
  const Kernels& kernels = kernels_named(isa);
  return padded(columns, kernels.panel) / kernels.panel * kernels.panel_bytes(format, depth);
}

OwnedMatrix make_matrix(const std::string& isa, Format format, int depth, int columns,
                        Array<uint8_t> memory) {
  require(size_t(memory.size()) >= matrix_bytes(isa, format, depth, columns),
          "too little memory for the matrix");
  const Kernels& kernels = kernels_named(isa);
  return {{format, depth, columns, kernels.panel_bytes(format, depth), (char*)memory.mutable_data()},
          &kernels,
          memory};
}

void require_columns(const OwnedMatrix& matrix, int64_t first, int64_t count) {
  require(first >= 0 && count > 0 && first + count <= matrix.columns, "columns outside the matrix");
  require(first % kPad == 0 && (count % kPad == 0 || first + count == matrix.columns),
          "columns must come in multiples of 64");
}

void write(const OwnedMatrix& matrix, int first, py::array_t<float, 0> source) {
  require(source.ndim() == 2 && source.shape(0) == matrix.depth, "weights must be [depth, columns]");
  require_columns(matrix, first, source.shape(1));
  const int count = source.shape(1), panel = matrix.kernels->panel;
  const char* data = static_cast<const char*>(source.py::array::data());
  const ptrdiff_t k_stride = source.strides(0), column_stride = source.strides(1);
  py::gil_scoped_release release;
  for (int done = 0; done < count; done += panel)
    matrix.kernels->pack(matrix, (first + done) / panel, data + done * column_stride, k_stride, column_stride,
                         std::min(panel, count - done));
}

py::object read(const OwnedMatrix& matrix, int first, int count) {
  require(matrix.format == Format::f32 || matrix.format == Format::i16, "a rotated matrix cannot be read");
  require_columns(matrix, first, count);
  const int panel = matrix.kernels->panel, stride = padded(count, panel);
  Array<float> out({matrix.depth, stride});
  float* data = out.mutable_data();
  {
    py::gil_scoped_release release;
    for (int done = 0; done < count; done += panel)
      matrix.kernels->unpack(matrix, (first + done) / panel, {data + done, size_t(stride)});
  }
  return out[py::make_tuple(py::ellipsis(), py::slice(0, count, 1))];
}

OwnedDense make_dense(const OwnedMatrix& matrix, Array<float> gain, Array<float> shift, Array<float> bias,
                      std::optional<Array<float>> level, std::optional<float> epsilon,
                      std::optional<Array<double>> moments) {
  OwnedDense dense{{matrix, nullptr, nullptr, nullptr, nullptr, epsilon.value_or(-1), nullptr},
                   matrix.kernels,
                   {matrix.memory}};
  auto padded_copy = [&](const Array<float>& vector, int size) {
    require(vector.ndim() == 1 && vector.size() == size, "a vector does not match its matrix");
    Array<float> copy(padded(size, kPad));
    std::fill(std::copy_n(vector.data(), size, copy.mutable_data()), copy.mutable_data() + copy.size(), 0.f);
    dense.parts.push_back(copy);
    return copy.data();
  };
  dense.gain = padded_copy(gain, matrix.depth);
  dense.shift = padded_copy(shift, matrix.depth);
  dense.bias = padded_copy(bias, matrix.columns);
  if (level) dense.level = padded_copy(*level, matrix.depth);
  if (moments) {
    require(moments->size() == 2 * padded(matrix.depth, kPad), "moments must be [2, depth rounded up to 64]");
    dense.moments = moments->mutable_data();
    dense.parts.push_back(*moments);
  }
  return dense;
}

OwnedModel make_model(const OwnedMatrix& embeddings, Array<float> positions,
                      const std::vector<OwnedDense>& body, const std::vector<float>& attention_scales,
                      Finish activation, const OwnedDense& head, const std::optional<OwnedDense>& screen) {
  require(!body.empty() && body.size() == 4 * attention_scales.size(), "each layer needs four matrices");
  const int width = embeddings.depth, inner = body[2].matrix.columns, vocab = embeddings.columns;
  require(embeddings.format == Format::f32 || embeddings.format == Format::i16,
          "embeddings must be readable");
  require(positions.ndim() == 2 && positions.shape(1) == width, "positions must be [window, width]");
  OwnedModel model{{activation, embeddings, positions.data(), {}, {}, {}},
                   embeddings.kernels,
                   int(positions.shape(0)),
                   {embeddings.memory, positions}};
  auto adopt = [&](const OwnedDense& dense, int depth, int columns) -> Dense {
    require(dense.kernels == model.kernels, "matrices are packed for different instruction sets");
    require(dense.matrix.depth == depth && dense.matrix.columns == columns, "a matrix has the wrong shape");
    model.parts.insert(model.parts.end(), dense.parts.begin(), dense.parts.end());
    return dense;
  };
  for (size_t i = 0; i < body.size(); i += 4)
    model.layers.push_back({adopt(body[i], width, 3 * width), adopt(body[i + 1], width, width),
                            adopt(body[i + 2], width, inner), adopt(body[i + 3], inner, width),
                            attention_scales[i / 4]});
  model.head = adopt(head, width, vocab);
  if (screen) {
    require(screen->matrix.format == Format::i4 && head.matrix.format == Format::i8,
            "a screen is an i4 copy of an i8 head");
    model.screen = adopt(*screen, width, vocab);
  }
  return model;
}

}  // namespace

void bind_weights(py::module_& module) {
  py::enum_<Format>(module, "Format")
      .value("f32", Format::f32)
      .value("i16", Format::i16)
      .value("i8", Format::i8)
      .value("i4", Format::i4);
  py::enum_<Finish>(module, "Activation")
      .value("none", Finish::store)
      .value("gelu_tanh", Finish::gelu_tanh)
      .value("gelu_erf", Finish::gelu_erf)
      .value("relu", Finish::relu);

  module.def("allocate", allocate, "size"_a);
  module.def("trim_heap", trim_heap);
  module.def("matrix_bytes", matrix_bytes, "isa"_a, "format"_a, "depth"_a, "columns"_a);
  py::class_<OwnedMatrix>(module, "Matrix")
      .def(py::init(&make_matrix), "isa"_a, "format"_a, "depth"_a, "columns"_a, "memory"_a.noconvert())
      .def("write", write, "first"_a, "weights"_a)
      .def("read", read, "first"_a, "count"_a);
  py::class_<OwnedDense>(module, "Dense")
      .def(py::init(&make_dense), "matrix"_a, "gain"_a, "shift"_a, "bias"_a, "level"_a = py::none(),
           "epsilon"_a = py::none(), "moments"_a.noconvert() = py::none());
  py::class_<OwnedModel>(module, "Model")
      .def(py::init(&make_model), "embeddings"_a, "positions"_a, "body"_a, "attention_scales"_a,
           "activation"_a, "head"_a, "screen"_a = py::none());
}

}  // namespace gpt2
