#!/bin/sh
# install-image.sh PREFIX [EXTRAS]: installs the project in the current folder as the image holds it.
set -eu
prefix=$1
extras=${2:+[$2]}
python=$prefix/bin/python

python3 -m venv --without-pip "$prefix"
python3 -m pip --python "$python" install --no-cache-dir --no-compile --constraint constraints.txt ".$extras"
# py-rattler only fetches the demo's control plane, and is the largest package of all.
python3 -m pip --python "$python" uninstall --yes py-rattler
# Of the kubernetes package we use the kubeconfig loader. Its asyncio twin is a second copy of the whole client.
rm -r "$prefix"/lib/python*/site-packages/kubernetes/aio
# Unchecked, because copying between image layers need not keep the times of the sources. The generated classes of the
# Kubernetes API get no bytecode: they are loaded on first use, which never comes here.
"$python" -m compileall -q -f --invalidation-mode unchecked-hash \
    -x 'kubernetes/client/(api|models)/[^_]' "$prefix/lib"
