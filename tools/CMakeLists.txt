add_subdirectory(cli)
if(SHARDCHECK_BUILD_PYTHON)
  add_subdirectory(python)
endif()
