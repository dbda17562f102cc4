"""The typed loop IR that schedules build, and its way through LLVM."""
