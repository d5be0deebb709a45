#!/usr/bin/env bash
# Usage: find_python.sh MAJOR.MINOR. Print the path of that Python, or how to install it.
set -u
version=$1
probe="import sys; assert '%d.%d' % sys.version_info[:2] == '$version'; print(sys.executable)"

while read -r candidate; do
    # A pyenv shim runs only the version that PYENV_VERSION selects.
    PYENV_VERSION=$version "$candidate" -c "$probe" 2>/dev/null && exit 0
done < <(type -ap "python$version" python3; uv python find --system "$version" 2>/dev/null)

cat >&2 <<MESSAGE
Python $version is required, but PATH has no working python$version. Install it in one of these ways:
    uv python install $version
    pyenv install $version
    conda create -n python$version -c conda-forge python=$version    (then activate it)
    the installer from https://www.python.org/downloads/
MESSAGE
exit 1
