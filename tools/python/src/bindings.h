#pragma once

// C++ runs without the GIL, and acquires it only to call Python.

#include <shardcheck/serialization.h>

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <optional>
#include <utility>

namespace shardcheck::python {

namespace py = pybind11;
using namespace py::literals;

using WithoutGil = py::call_guard<py::gil_scoped_release>;
using OptionalTensor = std::optional<at::Tensor>;

/// A Python object that any thread may copy or destroy. Any other use requires the GIL.
using PyObjectPtr = std::shared_ptr<const py::object>;

inline PyObjectPtr share_object(py::object object) {
  return {new py::object(std::move(object)), [](const py::object* pointer) {
            const py::gil_scoped_acquire gil;
            delete pointer;
          }};
}

/// Converts `c` to a dict with every key.
inline py::object to_case_dict(const Case& c) {
  return py::module_::import("json").attr("loads")(to_full_json(c));
}

void bind_ranks(py::module_& module);
void bind_attention(py::module_& module);
void bind_equivalence(py::module_& module);
void bind_checks(py::module_& module);
void bind_reference(py::module_& module);
void bind_sharding(py::module_& module);

}  // namespace shardcheck::python
