# The config package and the CPack archive. The targets install themselves, in shardcheck_export.
include(CMakePackageConfigHelpers)

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/shardcheck")
string(REGEX MATCH "^[0-9]+\\.[0-9]+" libtorch_release "${LibTorch_VERSION}")
get_property(components GLOBAL PROPERTY SHARDCHECK_COMPONENTS)
list(JOIN components ", " components)

configure_package_config_file("${CMAKE_CURRENT_LIST_DIR}/shardcheckConfig.cmake.in"
  package/shardcheckConfig.cmake INSTALL_DESTINATION "${package_directory}" NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(package/shardcheckConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)

install(EXPORT shardcheckTargets NAMESPACE shardcheck:: DESTINATION "${package_directory}"
        COMPONENT development)
install(FILES
  "${PROJECT_BINARY_DIR}/package/shardcheckConfig.cmake"
  "${PROJECT_BINARY_DIR}/package/shardcheckConfigVersion.cmake"
  "${CMAKE_CURRENT_LIST_DIR}/FindLibTorch.cmake"
  "${CMAKE_CURRENT_LIST_DIR}/FindNCCLHeaders.cmake"
  "${CMAKE_CURRENT_LIST_DIR}/ShardcheckFetch.cmake"
  "${CMAKE_CURRENT_LIST_DIR}/ShardcheckMeshTests.cmake"
  "${CMAKE_CURRENT_LIST_DIR}/ShardcheckReports.cmake"
  DESTINATION "${package_directory}" COMPONENT development)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/docs" DESTINATION "${CMAKE_INSTALL_DOCDIR}"
        COMPONENT development)
install(FILES "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/CHANGELOG.md"
              "${PROJECT_SOURCE_DIR}/CONTRIBUTING.md"
        DESTINATION "${CMAKE_INSTALL_DOCDIR}" COMPONENT development)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
      "shardcheck-${PROJECT_VERSION}-torch${libtorch_release}-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_SOURCE_GENERATOR "")
  include(CPack)
endif()
