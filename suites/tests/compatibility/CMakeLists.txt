shardcheck_add_tests(compatibility shardcheck::fixtures nlohmann_json::nlohmann_json)
target_compile_definitions(compatibility_test PRIVATE
  FORMAT_V1_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/format_v1")
shardcheck_add_reports(format_v1/edge_cases LABELS compatibility)

function(add_format_v1_test name)
  add_test(NAME compatibility.${name} COMMAND shardcheck::cli ${ARGN}
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/format_v1")
  set_tests_properties(compatibility.${name} PROPERTIES LABELS compatibility)
endfunction()

add_format_v1_test(per_rank_tensors
  compare seq_lens=5 mesh=2 heads=1 head_dim=4 dtype=fp32 mask.causal=true
  --inputs tensors/per_rank_inputs --outputs tensors/per_rank_outputs)
add_format_v1_test(global_tensors
  compare seq_lens=5 heads=2 head_dim=4 backward=true bias=random sinks=random
  --inputs tensors/global_inputs.safetensors --outputs tensors/reference.safetensors)
add_format_v1_test(sweep_cases run all-gather cases/sweep.json)
add_format_v1_test(reshape_case plan cases/reshape.json)
