// What the two halves of the Python module share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "step.h"

namespace gpt2 {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// Everything that crosses the binding is checked there, so that the kernels need not.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Each of these keeps alive the memory that its plain counterpart points into.
struct OwnedMatrix : Matrix {
  const Kernels* kernels;
  py::object memory;
};

struct OwnedDense : Dense {
  const Kernels* kernels;
  std::vector<py::object> parts;
};

struct OwnedModel : Model {
  const Kernels* kernels;
  int window;
  std::vector<py::object> parts;
};

void bind_weights(py::module_&);
void bind_runner(py::module_&);

}  // namespace gpt2
