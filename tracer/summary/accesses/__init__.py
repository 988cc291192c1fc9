"""When each load and store happens, and which store each load reads."""
