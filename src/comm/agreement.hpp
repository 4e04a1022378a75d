#pragma once

#include <string>

#include "comm/communicator.hpp"

namespace sw {

// Collective. Unless every rank gives the same lines, all fail, quoting the first that differs.
void require_same_everywhere(Communicator& comm, const std::string& lines, const Label& label);

}  // namespace sw
