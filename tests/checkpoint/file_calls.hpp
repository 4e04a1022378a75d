// crash_test.cpp routes the library's file calls through these.
#pragma once

#include <functional>

// Given a letter for each call that changes the disk: write, sync, Folder sync, close of a written
// file, link, rename or unlink. It returns an errno to fail with, or 0.
inline std::function<int(char)> on_change;
// As a file system that takes the flag O_DIRECT, and then refuses to read.
inline bool refuses_direct_io = false;
