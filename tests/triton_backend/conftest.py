import os

# Triton chooses between interpreting and compiling when it is first imported, for the whole process. So
# test_interpreted.py runs this folder in a process of its own.
collect_ignore = [] if os.environ.get("TRITON_INTERPRET") == "1" else ["interpreted"]
