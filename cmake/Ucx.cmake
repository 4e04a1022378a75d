# Only the headers are needed: the library is opened at run time, by the first job that uses it.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h DOC "The folder that holds ucp/api/ucp.h")
if(NOT UCX_INCLUDE_DIR)
  sw_feature_missing(UCX "ucp/api/ucp.h was not found, which libucx-dev has")
  return()
endif()

file(STRINGS ${UCX_INCLUDE_DIR}/ucp/api/ucp_version.h ucx_version
     REGEX "^#define UCP_API_(MAJOR|MINOR) ")
list(TRANSFORM ucx_version REPLACE "[^0-9]" "")
list(JOIN ucx_version . ucx_version)
if(ucx_version VERSION_LESS 1.13)
  sw_feature_missing(UCX "UCX ${ucx_version} is older than 1.13")
  return()
endif()

file(GLOB ucx_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/comm/transports/ucx/*.cpp)
target_sources(shardwire_core PRIVATE ${ucx_sources})
sw_use_headers(ucx ${UCX_INCLUDE_DIR})
sw_feature_found(UCX "UCX ${ucx_version}")
