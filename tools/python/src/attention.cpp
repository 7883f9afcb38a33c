// Wraps a Python function as a sharded attention implementation.

#include <shardcheck/internal/check_target.h>

#include "bindings.h"

namespace shardcheck::python {
namespace {

/// `function` takes a Shard and returns [out, lse, dq, dk, dv], with None for missing tensors.
std::shared_ptr<CheckTarget> make_attention_target(std::string name, py::object function,
                                                   const std::string& contract) {
  AttentionFunction attention = [function = share_object(std::move(function))](const Shard& x) {
    const py::gil_scoped_acquire gil;
    const auto results = (*function)(x).cast<std::array<OptionalTensor, 5>>();
    const auto get_result = [&](size_t i) { return results[i].value_or(at::Tensor()); };
    return Output(get_result(0), get_result(1), get_result(2), get_result(3), get_result(4));
  };
  return std::const_pointer_cast<CheckTarget>(make_check_target(
      Implementation{std::move(name), std::move(attention), parse_contract(contract)}));
}

/// Returns the case as a dict, cached because an adapter may look up many keys.
py::object get_case_dict(const py::object& shard) {
  if (!py::hasattr(shard, "_case")) {
    shard.attr("_case") = to_case_dict(shard.cast<const Shard&>().case_);
  }
  return shard.attr("_case");
}

/// Calls `Shard::mask` or `Shard::bias`, converting None to an undefined tensor.
template <auto method>
at::Tensor call_with_columns(const Shard& x, const OptionalTensor& columns) {
  return (x.*method)(columns.value_or(at::Tensor()));
}

}  // namespace

void bind_attention(py::module_& module) {
  py::class_<Shard, Rank>(module, "Shard", py::dynamic_attr(),
                          "The argument of one rank's function: its local tensors, its process "
                          "groups and the global indices of its tokens.")
      .def_readonly("q", &Shard::q, "This rank's queries, in the case's layout and dtype.")
      .def_readonly("k", &Shard::k, "This rank's keys.")
      .def_readonly("v", &Shard::v, "This rank's values.")
      .def_readonly("dout", &Shard::dout, "With `backward`, the gradient of the output.")
      .def_property_readonly("case", &get_case_dict, "The case as a dict, with every key.")
      .def_readonly("q_index", &Shard::q_index,
                    "1-D int64: the global index of each local query, or -1 for shard padding.")
      .def_readonly("kv_index", &Shard::kv_index,
                    "1-D int64: the global index of each local key, or -1 for shard padding.")
      .def_readonly("request", &Shard::request,
                    "The index of this request in a case with `then`, equal on all ranks.")
      .def_property_readonly("scale", &Shard::scale, "The softmax scale.")
      .def_property_readonly("q_positions", &Shard::q_positions,
                             "RoPE positions of the local queries: int64 [batch, tokens, axes].")
      .def_property_readonly("kv_positions", &Shard::kv_positions,
                             "RoPE positions of the local keys: int64 [batch, tokens, axes].")
      .def_property_readonly("cu_seqlens_q", &Shard::cu_seqlens_q,
                             "Cumulative global query lengths without padding, int32.")
      .def_property_readonly("cu_seqlens_kv", &Shard::cu_seqlens_kv,
                             "Cumulative global key lengths without padding, int32.")
      .def_property_readonly("cu_seqlens_q_padded", &Shard::cu_seqlens_q_padded,
                             "Cumulative global query lengths with padding, int32.")
      .def_property_readonly("cu_seqlens_kv_padded", &Shard::cu_seqlens_kv_padded,
                             "Cumulative global key lengths with padding, int32.")
      .def_property_readonly("max_seqlen_q", &Shard::max_seqlen_q,
                             "The largest global query length.")
      .def_property_readonly("max_seqlen_kv", &Shard::max_seqlen_kv,
                             "The largest global key length.")
      .def_property_readonly(
          "key_mask", &Shard::key_mask,
          "bool [batch, local keys]: false on shard padding, sequence padding and masked keys.")
      .def(
          "mask", &call_with_columns<&Shard::mask>, "columns"_a = py::none(),
          "Returns the local queries' mask: bool [batch, heads or 1, queries, columns], true where "
          "a query attends to a key. "
          "`columns` holds global key indices, such as a rank's `kv_index`; by default all keys.")
      .def("bias", &call_with_columns<&Shard::bias>, "columns"_a = py::none(),
           "Returns `mask(columns)` as an fp64 additive term for the scores, including bias and "
           "ALiBi.");
  module.def("make_attention_target", &make_attention_target);
}

}  // namespace shardcheck::python
