"""What tests ask of the operating system, or have it pretend."""

import errno
import os
import stat


def descriptors_and_threads():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def sync_files_only(descriptor):
    """In place of os.fsync, for a file system that can't sync a folder."""
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        raise OSError(errno.EINVAL, "Invalid argument")
