// Wraps Python functions as an Equivalence. `spec` is an `_equivalence.Equivalence`.

#include <shardcheck/equivalence.h>
#include <shardcheck/placement_format.h>

#include "bindings.h"

#include <stdexcept>

namespace shardcheck::python {
namespace {

template <class T>
T get_field(const py::handle& object, const char* name) {
  return object.attr(name).cast<T>();
}

std::optional<Placement> get_placement(const py::handle& object, const char* name) {
  const auto text = get_field<std::optional<std::string>>(object, name);
  return text ? std::optional(parse_placement(*text)) : std::nullopt;
}

Size to_size(const py::handle& name, const py::handle& size) {
  return {.name = name.cast<std::string>(),
          .min = get_field<int64_t>(size, "min"),
          .max = get_field<int64_t>(size, "max"),
          .multiple = get_field<int64_t>(size, "multiple"),
          .divides_by = get_field<std::optional<std::string>>(size, "divides_by"),
          .usual = get_field<std::optional<int64_t>>(size, "usual")};
}

InputSpec to_input_spec(const py::handle& name, const py::handle& input) {
  return {.name = name.cast<std::string>(),
          .shape = get_field<std::vector<int64_t>>(input, "shape"),
          .placement = *get_placement(input, "placement"),
          .grad_placement = get_placement(input, "grad_placement"),
          .scale = get_field<double>(input, "scale"),
          .mean = get_field<double>(input, "mean"),
          .make = get_field<std::function<at::Tensor(uint64_t)>>(input, "make"),
          .keeps_dtype = get_field<bool>(input, "keeps_dtype"),
          .differentiable = get_field<bool>(input, "differentiable"),
          .exact_grad = get_field<bool>(input, "exact_grad"),
          .fill = get_field<double>(input, "fill")};
}

OutputSpec to_output_spec(const py::handle& name, const py::handle& output) {
  return {.name = name.cast<std::string>(),
          .placement = *get_placement(output, "placement"),
          .grad_placement = get_placement(output, "grad_placement"),
          .exact = get_field<bool>(output, "exact"),
          .judged = get_field<OptionalTensor>(output, "judged").value_or(at::Tensor())};
}

Signature get_signature(const py::object& spec, const Case& c) {
  const py::gil_scoped_acquire gil;
  try {
    const auto [inputs, outputs] =
        spec.attr("_resolve_signature")(to_case_dict(c)).cast<std::pair<py::dict, py::dict>>();
    Signature signature;
    for (const auto& [name, input] : inputs) {
      signature.inputs.push_back(to_input_spec(name, input));
    }
    for (const auto& [name, output] : outputs) {
      signature.outputs.push_back(to_output_spec(name, output));
    }
    return signature;
  } catch (const py::error_already_set& error) {
    if (error.matches(PyExc_ValueError) && error.trace() &&
        spec.attr("_is_case_rejection")(error.trace()).cast<bool>()) {
      throw std::invalid_argument(py::str(error.value()));
    }
    throw;
  }
}

template <class Call>
std::function<NamedTensors(const Call&)> wrap_implementation(const PyObjectPtr& spec,
                                                             const char* name) {
  return [spec, name](const Call& call) {
    const py::gil_scoped_acquire gil;
    return spec->attr("_call_function")(spec->attr(name), call).template cast<NamedTensors>();
  };
}

std::shared_ptr<CheckTarget> make_equivalence_target(std::string name, const py::object& spec,
                                                     const std::string& contract,
                                                     const std::vector<std::string>& mesh_cases) {
  const PyObjectPtr shared_spec = share_object(spec);
  Equivalence equivalence = {
      .name = std::move(name),
      .signature = [shared_spec](const Case& c) { return get_signature(*shared_spec, c); },
      .single = wrap_implementation<FunctionCall>(shared_spec, "single"),
      .sharded = wrap_implementation<RankCall>(shared_spec, "sharded"),
      .contract = parse_contract(contract),
      .takes_sequences = get_field<bool>(spec, "takes_sequences")};
  if (!spec.attr("truth").is_none()) {
    equivalence.truth = wrap_implementation<FunctionCall>(shared_spec, "truth");
  }
  for (const auto& [size_name, size] : py::dict(spec.attr("sizes"))) {
    equivalence.sizes.push_back(to_size(size_name, size));
  }
  for (const std::string& json : mesh_cases) {
    equivalence.meshes.push_back(parse_case(json).mesh);
  }
  return std::const_pointer_cast<CheckTarget>(make_check_target(std::move(equivalence)));
}

}  // namespace

void bind_equivalence(py::module_& module) {
  py::class_<FunctionCall>(module, "FunctionCall", "The argument of the unsharded function.")
      .def_property_readonly(
          "case", [](const FunctionCall& call) { return to_case_dict(call.case_); },
          "The case as a dict, with every key. Its dtype is that of this call.")
      .def_property_readonly(
          "dtype", [](const FunctionCall& call) { return call.case_.dtype; },
          "The dtype to compute in: the case's, or fp64 for the reference.")
      .def_readonly("inputs", &FunctionCall::inputs, "The inputs by name.")
      .def("__getitem__", &FunctionCall::operator[], "name"_a, "Returns the input `name`.")
      .def("size", &FunctionCall::size, "name"_a, "Returns the case's size `name`.")
      .def(
          "dout",
          [](const FunctionCall& call, const std::string& name, const at::Tensor& output) {
            return call.dout(name, output);
          },
          "name"_a, "output"_a,
          "Returns the gradient of the output `name`, for code that does not use autograd.");
  py::class_<RankCall, FunctionCall, Rank>(
      module, "RankCall", "The argument of the sharded function: one rank's shards and groups.")
      .def("index", &RankCall::index, "name"_a, "dim"_a,
           "Returns the global index along `dim` of each local slice of `name`, or -1 for shard "
           "padding, as 1-D int64.");
  module.def("make_equivalence_target", &make_equivalence_target);
}

}  // namespace shardcheck::python
