// UCX, opened at run time so that a job on one machine never loads it.
#pragma once

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include <string>
#include <string_view>

// clang-format off
#define SW_UCX_FUNCTIONS(X) \
  X(ucp_get_version_string) X(ucs_status_string) X(ucs_log_push_handler) \
  X(ucp_config_read) X(ucp_config_modify) X(ucp_config_release) \
  X(ucp_init_version) X(ucp_cleanup) \
  X(ucp_worker_create) X(ucp_worker_destroy) X(ucp_worker_query) \
  X(ucp_worker_release_address) X(ucp_worker_flush_nbx) \
  X(ucp_worker_progress) X(ucp_worker_get_efd) X(ucp_worker_arm) \
  X(ucp_ep_create) X(ucp_ep_close_nbx) \
  X(ucp_tag_send_nbx) X(ucp_tag_recv_nbx) \
  X(ucp_request_check_status) X(ucp_request_cancel) X(ucp_request_free)
// clang-format on

namespace sw::ucx {

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SW_DECLARE(name) decltype(&::name) name = nullptr;
  SW_UCX_FUNCTIONS(SW_DECLARE)
#undef SW_DECLARE
  std::string folder;  // The one that it was loaded from.
};

// Loads it on first use, for good. Signal handlers and the environment stay as they were.
const Library& library();

// Fails with "UCX could not <action>: <its reason>", and what it has logged.
void check(ucs_status_t status, std::string_view action);

}  // namespace sw::ucx
