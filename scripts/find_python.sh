#!/bin/sh
# Print the path of a Python with one of the given versions, the first that is installed.
# By default the newest from 3.12, which the kernels need, or else 3.11.
[ $# -gt 0 ] || set -- 3.14 3.13 3.12 3.15 3.11
for version in "$@"; do
  # pyenv's shims fail for versions that are not selected, so its folders are searched too.
  for python in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python python3; do
    "$python" -c "
import ensurepip, sys
assert '%d.%d' % sys.version_info[:2] == '$version'
print(sys.executable)" 2>/dev/null && exit
  done
done
exit 1
