// Descriptors that a forked child, such as a data loader, must not keep: it would hold a
// connection, a lock or a removed file's space for as long as it lives.
#pragma once

namespace sw {

void close_in_children(int descriptor);
// Call it before closing the descriptor, whose number may then be reused.
void leave_open_in_children(int descriptor) noexcept;

}  // namespace sw
